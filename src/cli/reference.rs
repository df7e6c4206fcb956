//! The API reference, from the CRDs' own descriptions.

use std::fmt::Write;

use api::{crds, entries, items, text};
use serde_json::Value;

pub fn markdown() -> String {
    let mut page = "# API reference\n\nGenerated from the types by `make generate`. Every kind is namespaced, in `shardwright.io/v1alpha1`.\nFields marked * are required.\n".to_owned();
    let mut seen = Vec::new();
    let mut all = crds::all();
    // The larger kinds repeat the smaller ones' fields.
    all.sort_by_key(|crd| crd["spec"]["names"]["kind"] == "Cluster");
    for crd in &all {
        let (kind, schema) =
            (text(&crd["spec"]["names"]["kind"]), &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]);
        let _ = write!(
            page,
            "\n## {kind}\n\n{}\n\n| Field | Type | Meaning |\n|---|---|---|\n",
            text(&schema["description"])
        );
        for root in ["spec", "status"] {
            rows(&mut page, &mut seen, kind, root, &schema["properties"][root]);
        }
    }
    page
}

/// Objects that have this many fields in common share a type, which serde has flattened into both.
const SHARED_FIELDS: usize = 3;

/// The fields of the objects that were spelt out already, each with where.
type Seen<'a> = Vec<(&'a Value, String)>;

fn rows<'a>(page: &mut String, seen: &mut Seen<'a>, kind: &str, path: &str, object: &'a Value) {
    let fields = &object["properties"];
    let shared_with = |other: &Value| entries(fields).filter(|(name, field)| other[name.as_str()] == **field).count();
    let earlier = seen.iter().rev().max_by_key(|(other, _)| shared_with(other)).cloned();
    let earlier = earlier.filter(|(other, _)| shared_with(other) >= SHARED_FIELDS);
    seen.push((fields, format!("{kind}'s `{path}`")));

    let is_shared = |name: &str, field: &Value| earlier.as_ref().is_some_and(|(other, _)| other[name] == *field);
    if let Some((_, place)) = &earlier {
        let names = entries(fields).filter(|(name, field)| is_shared(name, field)).map(|(name, _)| format!("`{name}`"));
        let _ = writeln!(page, "| `{path}.…` | | As in {place}: {} |", names.collect::<Vec<_>>().join(", "));
    }
    for (name, field) in entries(fields).filter(|(name, field)| !is_shared(name, field)) {
        let (path, inner) =
            field.get("items").map_or((format!("{path}.{name}"), field), |item| (format!("{path}.{name}[]"), item));
        let kind_of_value = match text(&inner["type"]) {
            "" => "string or integer",
            "object" if inner.get("additionalProperties").is_some() => "map",
            other => other,
        };
        let required = if items(&object["required"]).iter().any(|other| other == name) { "*" } else { "" };
        let default = field.get("default").map(|default| format!(" Default: `{default}`.")).unwrap_or_default();
        let same = seen.iter().find(|(fields, _)| inner.get("properties") == Some(fields));
        let same = same.map(|(_, place)| format!(" Fields as in {place}."));
        let meaning = text(&field["description"]).replace('\n', " ");
        let _ = writeln!(
            page,
            "| `{path}`{required} | {kind_of_value} | {meaning}{default}{} |",
            same.as_deref().unwrap_or_default()
        );
        if same.is_none() && inner.get("properties").is_some() {
            rows(page, seen, kind, &path, inner);
        }
    }
}
