//! Checks a value against a CRD's schema, as the API server would.

use api::{Invalid, Path, entries, items, text};
use protocol::DURATION_PATTERN;
use serde_json::Value;

const DURATION: &str = "a duration; write it like 500ms, 30s or 1h30m";

/// Also removes nulls, which the server takes for unset fields.
pub fn check(value: &mut Value, schema: &Value, path: &Path) -> Result<(), Invalid> {
    let is_duration = text(&schema["pattern"]).contains(DURATION_PATTERN);
    let (fits, wanted) = match text(&schema["type"]) {
        "object" => (value.is_object(), "a mapping"),
        "array" => (value.is_array(), "a list"),
        "string" if is_duration => (value.is_string(), DURATION),
        "string" => (value.is_string(), "text; put it in quotes"),
        "integer" => (value.is_i64(), "a whole number"),
        "boolean" => (value.is_boolean(), "true or false"),
        _ if schema["x-kubernetes-preserve-unknown-fields"] == true => (!value.is_object(), "a value, not a mapping"),
        _ => (value.is_string() || value.is_i64(), "text or a whole number; put it in quotes"),
    };
    path.require(fits, format!("must be {wanted}"))?;
    let choices: Vec<&str> = items(&schema["enum"]).iter().map(text).collect();
    path.require(
        choices.is_empty() || choices.contains(&text(value)),
        format!("must be one of {}", choices.join(", ")),
    )?;

    let within = |size: f64, low: &str, high: &str, unit: &str| {
        schema[low]
            .as_f64()
            .iter()
            .try_for_each(|low| path.require(size >= *low, format!("must be at least {low}{unit}")))?;
        schema[high]
            .as_f64()
            .iter()
            .try_for_each(|high| path.require(size <= *high, format!("must be at most {high}{unit}")))
    };
    match value {
        Value::Number(number) => within(number.as_f64().unwrap_or_default(), "minimum", "maximum", ""),
        Value::String(string) => {
            within(string.chars().count() as f64, "minLength", "maxLength", " characters long")?;
            let pattern = schema["pattern"].as_str().and_then(|pattern| regex_automata::meta::Regex::new(pattern).ok());
            let fix = if is_duration {
                format!("{string:?} must be {DURATION}")
            } else {
                format!("{string:?} must match {}", text(&schema["pattern"]))
            };
            path.require(pattern.is_none_or(|pattern| pattern.is_match(string.as_str())), fix)
        }
        Value::Array(_) if schema["items"].is_null() => Ok(()),
        Value::Array(list) => {
            within(list.len() as f64, "minItems", "maxItems", " items long")?;
            list.iter_mut().enumerate().try_for_each(|(index, item)| check(item, &schema["items"], &path.index(index)))
        }
        Value::Object(_) if schema["x-kubernetes-preserve-unknown-fields"] == true => Ok(()),
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for (name, field) in fields.iter_mut() {
                let Some(schema) = schema["properties"].get(name).or(schema.get("additionalProperties")) else {
                    let known: Vec<&str> = entries(&schema["properties"]).map(|(name, _)| name.as_str()).collect();
                    return Err(path.field(name).invalid(format!("unknown field; choose from {}", known.join(", "))));
                };
                check(field, schema, &path.field(name))?;
            }
            items(&schema["required"])
                .iter()
                .map(text)
                .try_for_each(|name| path.field(name).require(fields.contains_key(name), "is required; add it"))
        }
        Value::Null | Value::Bool(_) => Ok(()),
    }
}
