//! What a held update would change, in a few words.

use std::collections::BTreeSet;

use api::entries;
use serde_json::Value;

use super::ClusterState;
use super::release::{Content, Release};

const SHOWN: usize = 3;
/// A longer value, such as a script, is only named.
const LONGEST_VALUE: usize = 60;

impl ClusterState<'_, '_> {
    /// Such as `db (image: postgres:18.1 -> postgres:18.2), web (restart)`.
    pub fn describe_changes(&self, parts: &[&str]) -> String {
        let describe = |name: &&str| {
            let mut changes = differences(self.record.released.get(*name)?, self.targets.get(name)?);
            if changes.len() > SHOWN {
                let others = changes.split_off(SHOWN).len();
                changes.push(format!("and {others} more"));
            }
            Some(format!("{name} ({})", changes.join(", ")))
        };
        parts.iter().filter_map(describe).collect::<Vec<_>>().join(", ")
    }
}

fn differences(old: &Release, new: &Release) -> Vec<String> {
    let fields = |release: &Release| match &release.content {
        Content::Shards(spec) => protocol::json(spec),
        Content::Pods(template) => template.clone(),
    };
    let mut changes = Vec::new();
    compare("", &fields(old), &fields(new), &mut changes);
    compare("version", &protocol::json(&old.version), &protocol::json(&new.version), &mut changes);
    if old.restart != new.restart {
        changes.push("a restart, by request or for restartOn".into());
    }
    changes
}

fn compare(path: &str, old: &Value, new: &Value, changes: &mut Vec<String>) {
    if old == new {
        return;
    }
    if let Some((old, new)) = spell(old).zip(spell(new)) {
        return changes.push(format!("{path}: {old} -> {new}"));
    }
    let keys: BTreeSet<&str> = members(old).chain(members(new)).map(|(key, _)| key).collect();
    let before = changes.len();
    for key in keys {
        let path = if path.is_empty() { key.into() } else { format!("{path}.{key}") };
        compare(&path, member(old, key), member(new, key), changes);
    }
    if changes.len() == before {
        changes.push(path.into());
    }
}

/// The fields of an object, or the items of a list by their names.
fn members(value: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let named = value.as_array().into_iter().flatten().filter_map(|item| Some((item.get("name")?.as_str()?, item)));
    entries(value).map(|(key, value)| (key.as_str(), value)).chain(named)
}

fn member<'v>(value: &'v Value, key: &str) -> &'v Value {
    members(value).find(|(other, _)| *other == key).map_or(&Value::Null, |(_, value)| value)
}

fn spell(value: &Value) -> Option<String> {
    match value {
        Value::Null => Some("unset".into()),
        Value::String(text) => Some(text.clone()).filter(|text| text.len() <= LONGEST_VALUE && !text.contains('\n')),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        Value::Array(_) | Value::Object(_) => None,
    }
}
