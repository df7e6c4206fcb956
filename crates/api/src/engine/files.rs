//! An Engine's templated files. A value is only ever printed, on one line, and never read as a template.

use std::collections::BTreeMap;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, UndefinedBehavior};
use serde_json::Value;

use crate::object::entries;
use crate::validate::{Invalid, Path};

/// Ends a template that loops for ever.
const FUEL: u64 = 200_000;

fn environment<'s>() -> Environment<'s> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).keep_trailing_newline(true).build();
    environment.set_syntax(syntax.unwrap_or_default());
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment
        .add_filter("quote", |value: String| format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"")));
    environment
}

pub(super) fn check_name(name: &str, path: &Path) -> Result<(), Invalid> {
    let plain = name.len() <= 48
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.ends_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    path.field(name).require(plain, "name it with up to 48 letters and digits, and '_', '.' or '-' between them")
}

pub(super) fn check(files: &BTreeMap<String, String>, path: &Path) -> Result<(), Invalid> {
    let environment = environment();
    files.iter().try_for_each(|(name, source)| {
        check_name(name, path)?;
        let parsed = environment.template_from_named_str(name, source);
        parsed.map(drop).map_err(|error| path.field(name).invalid(error.to_string()))
    })
}

/// The name of a value that would not stay on its line.
fn multiline(values: &Value) -> Option<&String> {
    entries(values).find_map(|(name, value)| match value {
        Value::String(text) => text.contains(char::is_control).then_some(name),
        nested => multiline(nested),
    })
}

pub fn render(name: &str, source: &str, values: &Value) -> Result<String, String> {
    if let Some(value) = multiline(values) {
        return Err(format!("files.{name}: {value} has a line break or another control character; remove it"));
    }
    environment().render_named_str(name, source, Serde(values)).map_err(|error| format!("files.{name}: {error}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_adds_no_line_and_is_no_template() {
        let file = |value: &str| render("a.html", "x = {{ config.x | quote }}\n", &json!({"config": {"x": value}}));
        assert_eq!(file(r#"{{ 1 + 1 }} <" \"#).unwrap(), "x = \"{{ 1 + 1 }} <\\\" \\\\\"\n");
        assert!(file("1\ny = 2").unwrap_err().contains("x has a line break"));
    }

    #[test]
    fn a_misspelt_name_and_an_endless_loop_are_errors() {
        let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        assert!(["{{ prot }}", endless].iter().all(|source| render("a", source, &json!({"port": 1})).is_err()));
    }
}
