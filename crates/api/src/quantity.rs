//! Resource quantities, as Kubernetes writes them.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

/// A resource quantity such as `10Gi`, `500m` or `2`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Quantity(String);

impl Quantity {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn amount(&self) -> f64 {
        amount(&self.0).unwrap_or_default()
    }

    /// Rounded up, and from a gibibyte on to whole ones, in which most clouds sell volumes.
    pub fn at_least(bytes: u64) -> Self {
        if bytes < 1 << 30 {
            Self::mebibytes(bytes.div_ceil(1 << 20))
        } else {
            Self(format!("{}Gi", bytes.div_ceil(1 << 30)))
        }
    }

    pub fn mebibytes(count: u64) -> Self {
        Self(format!("{count}Mi"))
    }

    pub fn parse(text: &str) -> Option<Self> {
        amount(text).map(|_| Self(text.into()))
    }
}

/// The number that a quantity stands for.
pub fn amount(text: &str) -> Option<f64> {
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let position = |units: [&str; 6]| units.iter().position(|unit| *unit == suffix).map(|index| index as i32 + 1);
    let scale = match suffix {
        "" => 1.0,
        "m" => 1e-3,
        _ => position(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"])
            .map(|power| 1024f64.powi(power))
            .or_else(|| position(["k", "M", "G", "T", "P", "E"]).map(|power| 1000f64.powi(power)))
            .or_else(|| Some(10f64.powi(suffix.strip_prefix(['e', 'E'])?.parse().ok()?)))?,
    };
    Some((number.parse::<f64>().ok()? * scale * 1000.0).round() / 1000.0)
}

/// A number as it would be quoted. kubectl sends `1.0` as `1`, and a file read here has to mean the same.
pub fn spell(number: &serde_json::Number) -> String {
    match number.as_f64() {
        Some(float) if number.is_f64() => float.to_string(),
        _ => number.to_string(),
    }
}

fn advice(text: &str) -> String {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    match unit.to_uppercase().chars().next().filter(|letter| "KMGTP".contains(*letter)) {
        Some(letter) if number.trim().parse::<f64>().is_ok() => format!("use {}{letter}i", number.trim()),
        _ => "write it like 10Gi or 500m".into(),
    }
}

/// Wide enough to let a wrong unit through to a message that says which is meant. A CEL rule could say so at once, but
/// the server finds any on an int-or-string too costly.
const QUANTITY_PATTERN: &str = r"^[0-9.]+ ?[a-zA-Z]{0,3}[0-9]{0,2}$";

/// Only a schema without a type takes `0.5` as well as text.
pub fn quantities(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "additionalProperties": {"x-kubernetes-preserve-unknown-fields": true, "pattern": QUANTITY_PATTERN}})
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match Value::deserialize(deserializer)? {
            Value::String(text) => text,
            Value::Number(number) => spell(&number),
            other => other.to_string(),
        };
        match amount(&text) {
            Some(_) => Ok(Self(text)),
            None => Err(D::Error::custom(format!("{text:?} is not a quantity; {}", advice(&text)))),
        }
    }
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "pattern": QUANTITY_PATTERN,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_quantities_compare_equal_however_spelt() {
        for (a, b) in [("1Gi", "1024Mi"), ("0.5", "500m"), ("1e3", "1k"), ("1.5Gi", "1536Mi"), ("0.7", "700m")] {
            assert_eq!(amount(a).unwrap(), amount(b).unwrap());
        }
        assert_eq!(["10GB", "Gi", "", "-1"].map(amount), [None; 4]);
    }
}
