//! Checks `config`, and explains a refusal.

use std::collections::BTreeMap;

use super::{Description, listed};
use crate::validate::{Invalid, Path};

/// Reserved settings: a pattern, our value if it is always the same, and why it is ours.
pub type Reserved = (&'static str, Option<&'static str>, &'static str);

/// How an engine's settings are written.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dialect {
    /// Its words for false and true, unless it has those.
    pub booleans: Option<[&'static str; 2]>,
    pub reserved: &'static [Reserved],
    /// The setting that may be given more than once.
    pub repeatable: Option<&'static str>,
    /// The setting that sizes most of its memory, and how many bytes a number without a unit stands for.
    pub memory: Option<(&'static str, f64)>,
}

/// The setting that sizes most of the engine's memory, with what it comes to in bytes.
pub fn main_memory<'a>(dialect: &Dialect, config: &'a BTreeMap<String, String>) -> Option<(&'a String, f64)> {
    let (name, bare_unit) = dialect.memory?;
    let (name, value) = config.iter().find(|(setting, _)| setting.eq_ignore_ascii_case(name))?;
    let (number, unit) = value.split_at(value.find(char::is_alphabetic).unwrap_or(value.len()));
    let scale = match unit.to_lowercase().chars().next() {
        None => bare_unit,
        Some(letter) => 1024f64.powi("bkmgt".find(letter)? as i32),
    };
    Some((name, number.trim().parse::<f64>().ok()? * scale))
}

fn same(ours: &str, value: &str) -> bool {
    let spellings = [["on", "yes", "true", "1"], ["off", "no", "false", "0"]];
    let value = value.to_lowercase();
    ours == value || spellings.iter().any(|words| words.contains(&ours) && words.contains(&value.as_str()))
}

impl Description {
    pub fn is_reserved(&self, setting: &str) -> bool {
        listed(&self.reserved, setting)
    }

    /// Every problem of `config`.
    pub fn config_problems(&self, config: &BTreeMap<String, String>, path: &Path) -> Vec<Invalid> {
        let problem =
            |(setting, value): (&String, &String)| Some(path.field(setting).invalid(self.problem(setting, value)?));
        config.iter().filter_map(problem).collect()
    }

    fn problem(&self, setting: &str, value: &str) -> Option<String> {
        let plain = setting.starts_with(|c: char| c.is_ascii_alphabetic())
            && setting.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        if !plain {
            return Some("a setting's name has only letters, digits, '_', '.' and '-'".into());
        }
        if self.is_reserved(setting) {
            return match self.dialect.reserved.iter().find(|(pattern, ..)| listed(&[pattern], setting)) {
                Some((_, Some(ours), _)) if same(ours, value) => None,
                Some((_, Some(ours), why)) => {
                    Some(format!("Shardwright manages this setting, and keeps it at {ours}, since {why}; remove it"))
                }
                Some((_, None, why)) => Some(format!("Shardwright manages this setting, since {why}; remove it")),
                None => Some(
                    "Shardwright manages this setting, since the agent or replication depends on it; remove it".into(),
                ),
            };
        }
        // Each line of such a value is the setting once more.
        let repeats = self.dialect.repeatable == Some(setting);
        let broken = value.contains(|c: char| c.is_control() && !(repeats && c == '\n'));
        broken.then(|| "write the value on one line, without control characters, and not as a list".into())
    }
}
