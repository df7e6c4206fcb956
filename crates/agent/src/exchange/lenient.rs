//! How an agent reads its shard's record, which a later operator may have written.

use protocol::{Leadership, PoolType, ShardRecord, packing};
use serde_json::{Value, json};
use serde_path_to_error::Segment;

/// The fields that hold requests to an agent. Ignoring one is safe: it only keeps the operator waiting.
const REQUESTS: [&str; 5] = ["turn", "trial", "split", "trim", "upgrade"];

/// The record, and the paths of the values in it that this version does not know.
pub fn read_record(entry: &str) -> Result<(ShardRecord, Vec<String>), String> {
    let (mut json, mut unknown) = (packing::unpack::<Value>(entry).map_err(|error| error.to_string())?, Vec::new());
    loop {
        let error = match serde_path_to_error::deserialize::<_, ShardRecord>(&json) {
            // The first data must come from exactly where the record says.
            Ok(record) if record.is_bootstrapping() && !unknown.is_empty() => {
                return Err(format!("{} is unknown", unknown.join(", ")));
            }
            Ok(record) => return Ok((record, unknown)),
            Err(error) => error,
        };
        let keys = error.path().iter().map_while(|segment| match segment {
            Segment::Map { key } => Some(key.as_str()),
            _ => None,
        });
        substitute(&mut json, &keys.collect::<Vec<_>>()).ok_or_else(|| error.to_string())?;
        unknown.push(error.path().to_string());
    }
}

/// Puts the most cautious value in place of the one at `path`, if there is such a value.
fn substitute(record: &mut Value, path: &[&str]) -> Option<()> {
    match path {
        ["leadership", ..] => {
            let cause = "the record is newer than this agent".into();
            record["leadership"] = protocol::json(&Leadership::Electing { previous: None, cause, planned: None });
        }
        ["tablets", name, "kind"] => record["tablets"][name]["kind"] = json!(PoolType::ReadOnly),
        ["tablets", name, "standing"] => drop(record["tablets"][name].as_object_mut()?.remove("standing")?),
        // A request is dropped as a whole: a trim without one of its tables would delete the wrong rows.
        [field, ..] if REQUESTS.contains(field) => drop(record.as_object_mut()?.remove(*field)?),
        ["backups", order @ ("take" | "check" | "origin"), ..] => {
            record["backups"].as_object_mut()?.remove(*order)?;
        }
        _ => return None,
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use api::merge;

    use super::*;

    fn read(change: Value) -> Result<(ShardRecord, Vec<String>), String> {
        let mut record = json!({
            "term": 7,
            "leadership": {"state": "Led", "leader": "db-1", "incarnation": "a"},
            "tablets": {"db-0": {"pool": "main"}, "db-1": {"pool": "main"}},
            "backups": {"location": {"url": "s3://backups"}},
        });
        merge(&mut record, &change);
        read_record(&record.to_string())
    }

    #[test]
    fn an_unknown_variant_hides_no_election_and_stops_no_archive() {
        let now = "2027-01-01T00:00:00Z";
        let source = json!({"location": {}, "namespace": "", "shard": "", "branches": [], "target": {"Lsn": 1}});
        for (change, path) in [
            (json!({"turn": {"purpose": {"kind": "Vacuum"}, "since": now, "begun": true}}), "turn.purpose.kind"),
            (
                json!({"upgrade": {"tablet": "", "major": 19, "image": "", "stage": "New", "since": now}}),
                "upgrade.stage",
            ),
            (
                json!({"backups": {"check": {"tablet": "", "request": "", "source": source}}}),
                "backups.check.source.target",
            ),
            (
                json!({"trim": {"sharding": {"tables": {"t": ["a", "b"]}}, "keep": "-80", "within": "-"}}),
                "trim.sharding.tables.t",
            ),
            (json!({"tablets": {"db-0": {"standing": "Resting"}}}), "tablets.db-0.standing"),
        ] {
            let (record, unknown) = read(change).unwrap();
            assert_eq!((record, unknown), (read(json!({})).unwrap().0, vec![path.to_owned()]));
        }
    }

    #[test]
    fn what_is_unknown_lets_nobody_lead() {
        let (record, _) = read(json!({"tablets": {"db-0": {"kind": "Witness"}}})).unwrap();
        assert!(!record.tablets["db-0"].may_lead());
        let (record, _) = read(json!({"leadership": {"state": "Shared"}})).unwrap();
        assert!(matches!(record.leadership, Leadership::Electing { .. }));
    }

    #[test]
    fn a_record_is_refused_by_field_where_a_guess_could_cost_data() {
        let founding = json!({"state": "Founding", "founder": "db-0"});
        for (change, path) in [
            (json!({"term": "seven"}), "term"),
            (json!({"standby": "Cascading"}), "standby"),
            (json!({"leadership": founding, "backups": {"origin": {"requested": "Elsewhere"}}}), "backups.origin"),
        ] {
            assert!(read(change).unwrap_err().starts_with(path));
        }
        assert!(read_record("{").is_err());
    }
}
