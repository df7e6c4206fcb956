//! Takes a tablet group as people type it: unquoted settings, and values that are legal but hardly meant.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::Tablets;
use crate::engine::{built_in, settings};
use crate::object::text;
use crate::parts::{Resources, Storage};
use crate::quantity::Quantity;
use crate::validate::{Invalid, Path};

/// No volume or memory limit is meant to be smaller.
const SMALLEST: f64 = 1e6;

/// Reads settings as the text that quoting them would have given, so that both forms have one revision.
pub fn tablets<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Tablets, D::Error> {
    let mut group = Value::deserialize(deserializer)?;
    let booleans = built_in(text(&group["engine"])).dialect.booleans.unwrap_or(["false", "true"]);
    quote_config(&mut group, booleans);
    for pool in group.get_mut("pools").and_then(Value::as_array_mut).into_iter().flatten() {
        quote_config(pool, booleans);
    }
    if let Some(pooler) = group.get_mut("pooler") {
        quote_config(pooler, ["0", "1"]);
    }
    serde_path_to_error::deserialize(group).map_err(|error| match error.path().iter().next() {
        Some(_) => D::Error::custom(format!(".{}: {}", error.path(), error.inner())),
        None => D::Error::custom(error.inner()),
    })
}

fn quote_config(holder: &mut Value, booleans: [&str; 2]) {
    let Some(config) = holder.get_mut("config").and_then(Value::as_object_mut) else { return };
    for value in config.values_mut() {
        if let Some(text) = quoted(value, booleans) {
            *value = text.into();
        }
    }
}

/// A list becomes lines. YAML has made booleans of `on`, `off`, `yes` and `no`.
fn quoted(value: &Value, booleans: [&str; 2]) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(crate::quantity::spell(number)),
        Value::Bool(value) => Some(booleans[usize::from(*value)].into()),
        Value::Array(items) => {
            Some(items.iter().map(|item| quoted(item, booleans)).collect::<Option<Vec<_>>>()?.join("\n"))
        }
        Value::Null | Value::Object(_) => None,
    }
}

fn too_small(quantity: Option<&Quantity>, path: Path, unit: &str) -> Option<Invalid> {
    let quantity = quantity.filter(|quantity| quantity.amount() > 0.0 && quantity.amount() < SMALLEST)?;
    let number = quantity.as_str().trim_end_matches(char::is_alphabetic);
    Some(path.invalid(format!("{} means {} bytes; use {number}{unit}", quantity.as_str(), quantity.amount())))
}

impl Storage {
    pub fn doubt(&self, path: &Path) -> Option<Invalid> {
        too_small(self.size.as_ref(), path.field("storage.size"), "Gi")
    }
}

impl Resources {
    fn doubts(&self, path: &Path) -> impl Iterator<Item = Invalid> {
        let memory = |(field, amounts): (&str, &std::collections::BTreeMap<String, Quantity>)| {
            too_small(amounts.get("memory"), path.field(format!("resources.{field}.memory")), "Mi")
        };
        [("requests", &self.requests), ("limits", &self.limits)].map(memory).into_iter().flatten()
    }
}

impl Tablets {
    /// What is accepted, but is unlikely to be what was meant.
    pub fn doubts(&self, path: &Path) -> Vec<Invalid> {
        let mut doubts: Vec<Invalid> =
            self.storage.doubt(path).into_iter().chain(self.resources.doubts(path)).collect();
        let mut paths = vec![path.clone()];
        for (index, pool) in self.pools.iter().enumerate() {
            let path = path.field("pools").index(index);
            doubts.extend(pool.storage.as_ref().and_then(|storage| storage.doubt(&path)));
            doubts.extend(pool.resources.iter().flat_map(|resources| resources.doubts(&path)));
            paths.push(path);
        }
        for (pool, path) in self.all_pools().iter().zip(paths) {
            if let Some(limit) = pool.resources.limits.get("memory").filter(|limit| limit.amount() >= SMALLEST)
                && let Some((setting, size)) = settings::main_memory(&built_in(&self.engine).dialect, &pool.config)
                && size >= limit.amount()
            {
                let fix = format!(
                    "does not fit in the memory limit of {}, so the engine would be killed under load; lower it, or raise the limit",
                    limit.as_str()
                );
                doubts.push(path.field("config").field(setting).invalid(fix));
            }
        }
        doubts
    }
}
