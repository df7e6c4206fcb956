//! Replication slots. Every tablet that may lead keeps one for each of the others, so that whoever leads next still has
//! the log that a follower which is away will need.

use std::collections::BTreeMap;

use agent::tablet::DriverInputs;
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;

const PREFIX: &str = "shardwright_";
/// Keeps the log until it is in the backup store. No tablet has this name, since theirs end in a number.
const ARCHIVE: &str = "archive";
const NAME_LIMIT: usize = 63;

/// A row of `pg_replication_slots`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Slot {
    #[serde(rename = "slot_name")]
    pub name: String,
    pub active: bool,
    pub temporary: bool,
    pub wal_status: Option<String>,
    /// The position from which the slot keeps log.
    pub position: Option<u64>,
    /// The oldest transaction whose rows it keeps from being vacuumed.
    pub xmin: Option<String>,
    pub catalog_xmin: Option<String>,
    /// From PostgreSQL 17: whether the slot is to survive a failover, and whether it is a synced copy of the leader's.
    pub failover: bool,
    pub synced: bool,
}

impl Slot {
    pub fn is_ours(&self) -> bool {
        self.name.starts_with(PREFIX)
    }

    pub fn is_lost(&self) -> bool {
        self.wal_status.as_deref() == Some("lost")
    }
}

/// The end of a tablet's name is what tells it from its peers.
pub fn name(tablet: &str) -> String {
    let tail: String = tablet.chars().skip(tablet.len().saturating_sub(NAME_LIMIT - PREFIX.len())).collect();
    format!("{PREFIX}{}", tail.replace('-', "_"))
}

/// What a slot should keep.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Keep {
    /// Whatever the slot keeps now: its follower advances it, or no better position is known.
    AsItIs,
    Nothing,
    From(u64),
}

#[derive(Debug, PartialEq)]
pub enum Change {
    /// A slot that is not reserved keeps nothing until a follower uses it.
    Create {
        name: String,
        reserved: bool,
    },
    Advance {
        name: String,
        to: u64,
    },
    Drop {
        name: String,
    },
}

impl Change {
    pub fn sql(&self) -> String {
        match self {
            Self::Create { name, reserved } => {
                format!("SELECT pg_create_physical_replication_slot({}, {reserved})", escape_literal(name))
            }
            Self::Advance { name, to } => {
                format!("SELECT pg_replication_slot_advance({}, '0/0'::pg_lsn + {to})", escape_literal(name))
            }
            Self::Drop { name } => format!("SELECT pg_drop_replication_slot({})", escape_literal(name)),
        }
    }
}

/// `redo` is where the tablet's last checkpoint began: it keeps the log from there anyway, and a rewind starts there.
pub fn plan(slots: &[Slot], driver_inputs: &DriverInputs, leading: bool, redo: u64) -> Vec<Change> {
    let upstream = if leading { None } else { driver_inputs.leader.as_ref() };
    let wanted = |peer: &String| match upstream {
        None => Keep::AsItIs,
        Some((leader, Some(replication_info))) if leader != peer => replication_info
            .slots
            .get(peer)
            .copied()
            .flatten()
            .map_or(Keep::Nothing, |position| Keep::From(position.min(redo))),
        Some(_) => Keep::From(redo),
    };
    let peers = if leading || driver_inputs.may_lead { &driver_inputs.peers[..] } else { &[] };
    let mut wanted: BTreeMap<String, Keep> = peers.iter().map(|peer| (name(peer), wanted(peer))).collect();
    if let Some(position) = driver_inputs.unarchived_from.filter(|_| leading || driver_inputs.may_lead) {
        wanted.insert(name(ARCHIVE), Keep::From(position));
    }
    // Writes matter more than sparing a follower a fresh copy.
    let crowds = |position: u64| {
        driver_inputs
            .space
            .is_some_and(|space| space.is_filling() && redo.saturating_sub(position) > space.capacity / 10)
    };

    let mut changes = Vec::new();
    for slot in slots {
        let (name, keep) = (slot.name.clone(), wanted.get(&slot.name).copied());
        let stays = match (keep, slot.position) {
            _ if slot.active => true,
            // Drop a failover slot left from when this tablet led: it blocks syncing the new leader's slot.
            _ if !slot.is_ours() => leading || driver_inputs.leader.is_none() || !slot.failover || slot.synced,
            (None, _) => false,
            _ if slot.is_lost() => false,
            // Left from when this tablet led. Nothing would advance its xmin, so the new leader could never vacuum.
            (Some(Keep::From(_)), _) if slot.xmin.is_some() || slot.catalog_xmin.is_some() => false,
            (Some(Keep::From(to)), Some(position)) if to > position => {
                changes.push(Change::Advance { name: name.clone(), to });
                true
            }
            (Some(Keep::AsItIs | Keep::From(_)), Some(position)) => !crowds(position),
            (Some(Keep::Nothing), Some(_)) | (Some(Keep::From(_)), None) => false,
            (Some(Keep::AsItIs | Keep::Nothing), None) => true,
        };
        if stays {
            wanted.remove(&name);
        } else {
            changes.push(Change::Drop { name });
        }
    }
    let missing =
        wanted.into_iter().map(|(name, keep)| Change::Create { name, reserved: matches!(keep, Keep::From(_)) });
    changes.into_iter().chain(missing).collect()
}

#[cfg(test)]
mod tests {
    use agent::tablet::Space;
    use protocol::ReplicationInfo;

    use super::*;

    fn slot(tablet: &str, position: u64) -> Slot {
        Slot { name: name(tablet), position: Some(position), ..Slot::default() }
    }

    fn beside(peers: &[&str]) -> DriverInputs {
        DriverInputs {
            may_lead: true,
            peers: peers.iter().map(ToString::to_string).collect(),
            ..DriverInputs::default()
        }
    }

    #[test]
    fn a_leader_keeps_log_for_a_follower_that_is_away_and_none_for_one_that_has_left() {
        assert_eq!(
            plan(&[slot("away", 10), slot("left", 10)], &beside(&["away", "new"]), true, 900),
            [Change::Drop { name: name("left") }, Change::Create { name: name("new"), reserved: false }]
        );
    }

    #[test]
    fn a_follower_keeps_what_the_leader_keeps_and_what_a_rewind_of_the_leader_would_need() {
        let replication_info =
            ReplicationInfo { slots: [("away".into(), Some(40))].into(), ..ReplicationInfo::default() };
        let driver_inputs =
            DriverInputs { leader: Some(("leader".into(), Some(replication_info))), ..beside(&["away", "leader"]) };
        assert_eq!(
            plan(&[slot("away", 10), slot("leader", 10)], &driver_inputs, false, 900),
            [Change::Advance { name: name("away"), to: 40 }, Change::Advance { name: name("leader"), to: 900 }]
        );
    }

    #[test]
    fn a_dead_followers_slot_gives_way_before_it_fills_the_disk() {
        let with = |free| DriverInputs { space: Some(Space { capacity: 1000, free }), ..beside(&["dead"]) };
        assert_eq!(plan(&[slot("dead", 10)], &with(500), true, 400), []);
        assert_eq!(plan(&[slot("dead", 390)], &with(100), true, 400), []);
        assert_eq!(plan(&[slot("dead", 10)], &with(100), true, 400)[0], Change::Drop { name: name("dead") });
    }

    #[test]
    fn whoever_may_lead_keeps_the_log_that_the_store_lacks_unless_that_would_fill_the_disk() {
        let space = |free| Some(Space { capacity: 1000, free });
        let with = |free| DriverInputs { unarchived_from: Some(40), space: space(free), ..beside(&[]) };
        for leading in [true, false] {
            assert_eq!(plan(&[], &with(500), leading, 900), [Change::Create { name: name(ARCHIVE), reserved: true }]);
            let advance = Change::Advance { name: name(ARCHIVE), to: 40 };
            assert_eq!(plan(&[slot(ARCHIVE, 10)], &with(500), leading, 900), [advance]);
            assert_eq!(plan(&[slot(ARCHIVE, 40)], &with(100), leading, 900)[0], Change::Drop { name: name(ARCHIVE) });
        }
    }

    #[test]
    fn an_old_leaders_slots_do_not_hold_back_vacuum() {
        let driver_inputs = DriverInputs { leader: Some(("leader".into(), None)), ..beside(&["leader"]) };
        assert_eq!(
            plan(&[Slot { xmin: Some("7".into()), ..slot("leader", 10) }], &driver_inputs, false, 900),
            [Change::Drop { name: name("leader") }, Change::Create { name: name("leader"), reserved: true }]
        );
    }

    #[test]
    fn the_longest_names_fit_and_stay_distinct() {
        let [a, b] = [1, 2].map(|ordinal| name(&format!("{}-{ordinal}", "a".repeat(61))));
        assert!(a != b && a.len() == NAME_LIMIT);
    }
}
