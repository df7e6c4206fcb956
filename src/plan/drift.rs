//! Tells whether an object needs applying, without knowing what the API server defaults.

use serde_json::Value;

use crate::api::{
    digest_json,
    object::{Kind, Object, entries, items},
    values::amount,
};

/// Changes when a field is dropped from `desired`, which comparing cannot notice.
pub fn fingerprint(desired: &Object) -> String {
    if desired.kind != Kind::StatefulSet {
        return digest_json(&desired.body);
    }
    let mut body = desired.body.clone();
    // An autoscaler may own this; following it must not cause a write.
    body["spec"]["replicas"] = Value::Null;
    digest_json(&body)
}

/// Whether `observed` has everything that `desired` sets.
pub fn satisfied(desired: &Value, observed: &Value) -> bool {
    match (desired, observed) {
        (Value::Object(_), _) => entries(desired).all(|(name, value)| match name.as_str() {
            // An added entry breaks these as surely as a changed one.
            "selector" | "nodeSelector" if entries(value).count() != entries(&observed[name]).count() => false,
            _ => satisfied(value, &observed[name]),
        }),
        // Others, such as admission webhooks, may add to lists of named things.
        (Value::Array(wanted), _)
            if wanted.iter().all(|item| item.get("name").is_some() && item.get("kind").is_none()) =>
        {
            wanted.iter().all(|item| items(observed).iter().any(|other| satisfied(item, other)))
        }
        (Value::Array(wanted), _) => {
            wanted.len() == items(observed).len()
                && wanted.iter().zip(items(observed)).all(|(item, other)| satisfied(item, other))
        }
        (Value::Null, _) => true,
        // The server leaves out zero values and respells quantities.
        (_, Value::Null) => *desired == false || *desired == 0 || *desired == "",
        (_, Value::String(text)) if desired != observed => {
            let wanted = desired.as_f64().or_else(|| amount(desired.as_str()?));
            wanted.is_some() && wanted == amount(text)
        }
        _ => desired == observed,
    }
}

/// The merge patch that removes the fields of `observed` which `desired` lacks.
pub fn additions(desired: &Value, observed: &Value) -> Option<Value> {
    let removal = |(name, value): (&String, &Value)| {
        Some((name.clone(), desired.get(name).map_or(Some(Value::Null), |wanted| additions(wanted, value))?))
    };
    Some(entries(observed).filter_map(removal).collect::<serde_json::Map<_, _>>())
        .filter(|patch| !patch.is_empty())
        .map(Value::Object)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_the_server_adds_or_respells_is_no_drift() {
        let desired = json!({"env": [{"name": "A", "value": ""}], "cpu": 0.5, "memory": "1024Mi", "args": []});
        let observed =
            json!({"env": [{"name": "INJECTED"}, {"name": "A"}], "cpu": "500m", "memory": "1Gi", "dnsPolicy": "x"});
        assert!(satisfied(&desired, &observed));
    }

    #[test]
    fn edits_are_drift() {
        for (desired, observed) in [
            (json!({"selector": {"a": "1"}}), json!({"selector": {"a": "1", "b": "2"}})),
            (json!({"verbs": ["get"]}), json!({"verbs": ["get", "delete"]})),
            (json!({"env": [{"name": "A", "value": "x"}]}), json!({"env": [{"name": "A", "value": "y"}]})),
            (json!({"replicas": 3}), json!({})),
            (
                json!({"subjects": [{"kind": "A", "name": "a"}]}),
                json!({"subjects": [{"kind": "A", "name": "a"}, {"kind": "A", "name": "b"}]}),
            ),
        ] {
            assert!(!satisfied(&desired, &observed), "{desired}");
        }
    }
}
