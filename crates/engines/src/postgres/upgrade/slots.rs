//! Users' replication slots. They are on the leader, so the copy that is converted has to be given them.
//!
//! The new version cannot decode the old one's log. A logical slot therefore goes on as a new slot of the same name,
//! which is the same to a consumer that has received everything. `pg_upgrade` does likewise, but sees only local slots.

use std::time::Duration;

use agent::volume::remove;
use agent::{During, Error, Result};
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use tokio::time::Instant;

use super::obstacles::{Obstacle, Obstacles};
use crate::postgres::Postgres;
use crate::postgres::slots::Slot;
use crate::postgres::sql::{self, Session};

/// While this file exists, the data has the converting tablet's slots, in case this tablet has to lead in its place.
pub const SPARE: &str = "data/shardwright.spare-slots";
const SLOTS: &str =
    "SELECT coalesce(json_agg(s ORDER BY slot_name), '[]') FROM pg_replication_slots s WHERE NOT temporary";
/// Earlier versions forget, when they shut down, how far a consumer has got.
const OLDEST_TO_KEEP_SLOTS: u32 = 17;
/// A leader that has stopped for the conversion answers again once it has restarted.
const RESTART_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Deserialize)]
struct Row {
    #[serde(flatten)]
    slot: Slot,
    plugin: Option<String>,
    database: Option<String>,
    two_phase: bool,
    invalidation_reason: Option<String>,
}

pub struct LogicalSlot {
    name: String,
    database: String,
    plugin: String,
    two_phase: bool,
    failover: bool,
}

impl Postgres {
    /// Whether the leader, once it has stopped for the conversion, acts on nothing and can be asked about its slots.
    pub(super) fn leader_isolates(&self) -> bool {
        self.upstream.as_ref().is_none_or(|it| it.isolation)
    }

    /// The leader's slots that can go on. The others are obstacles.
    pub(super) async fn slots_to_keep(&self, obstacles: &mut Obstacles) -> Result<Vec<LogicalSlot>> {
        let (is_final, mut kept) = (self.context.driver_inputs.is_cutting_over, Vec::new());
        if is_final && !self.leader_isolates() {
            // The rehearsal has found none.
            return Ok(kept);
        }
        let rows: Vec<Row> = self.last_leader("postgres").await?.json(SLOTS).await?;
        for Row { slot, plugin, database, two_phase, invalidation_reason } in rows {
            let can_go_on = self.major() >= OLDEST_TO_KEEP_SLOTS && invalidation_reason.is_none();
            match plugin.zip(database).filter(|_| can_go_on) {
                _ if slot.is_ours() => {}
                None => obstacles.add(Obstacle::Slot, slot.name),
                Some(_) if !self.leader_isolates() => {
                    obstacles.add(Obstacle::OlderAgent, format!("slot {}", slot.name))
                }
                // A consumer that is connected gets the rest when the leader shuts down.
                Some((_, database)) if (is_final || !slot.active) && self.has_changes(&slot, &database).await? => {
                    obstacles.add(Obstacle::SlotBehind, slot.name)
                }
                Some((plugin, database)) => {
                    kept.push(LogicalSlot { name: slot.name, database, plugin, two_phase, failover: slot.failover })
                }
            }
        }
        Ok(kept)
    }

    /// Decodes a temporary copy of the slot, with a plugin that needs no options.
    async fn has_changes(&self, slot: &Slot, database: &str) -> Result<bool> {
        let (session, name) = (self.last_leader(database).await?, escape_literal(&slot.name));
        let peek = async {
            session
                .row(&format!(
                    "SELECT pg_copy_logical_replication_slot({name}, 'shardwright_peek', true, 'test_decoding')"
                ))
                .await?;
            let first = "SELECT 1 FROM pg_logical_slot_peek_binary_changes('shardwright_peek', NULL, 1, 'skip-empty-xacts', 'on')";
            let has_changes = !session.row(first).await?.is_empty();
            session.row("SELECT pg_drop_replication_slot('shardwright_peek')").await.map(|_| has_changes)
        };
        peek.await.during(&format!("reading replication slot {}", slot.name))
    }

    async fn last_leader(&self, database: &str) -> Result<Session> {
        let address = self
            .context
            .driver_inputs
            .last_leader
            .as_ref()
            .ok_or_else(|| Error::Failed("no leader is known".into()))?;
        let (account, tls, began) = (self.remote_account(), self.context.tls.for_dialing(), Instant::now());
        loop {
            let open = Session::open_peer(address, database, self.major(), &account, tls.as_deref());
            match tokio::time::timeout(RESTART_TIMEOUT, open).await.during("asking the leader about its slots")? {
                Err(_) if began.elapsed() < RESTART_TIMEOUT => tokio::time::sleep(Duration::from_millis(50)).await,
                opened => return opened.map_err(sql::explain).during("asking the leader about its slots"),
            }
        }
    }

    pub(in crate::postgres) fn has_spare_slots(&self) -> bool {
        self.context.volume.root().join(SPARE).exists()
    }

    /// On a follower, which no consumer reads from, spare slots would keep log for good.
    pub(in crate::postgres) fn drop_spare_slots(&self) -> Result {
        if self.has_spare_slots() {
            let slots = self.context.volume.data().join("pg_replslot");
            remove(&slots).and_then(|()| std::fs::create_dir(slots)).during("removing spare slots")?;
        }
        self.keep_spare_slots()
    }

    pub(in crate::postgres) fn keep_spare_slots(&self) -> Result {
        remove(&self.context.volume.root().join(SPARE)).during(SPARE)
    }

    pub(super) async fn create_slots(&self, slots: &[LogicalSlot]) -> Result {
        for LogicalSlot { name, database, plugin, two_phase, failover } in slots {
            let session = Session::open_database(&self.context.inputs.accounts.admin, database).await;
            let (slot, plugin) = (escape_literal(name), escape_literal(plugin));
            let create =
                format!("SELECT pg_create_logical_replication_slot({slot}, {plugin}, false, {two_phase}, {failover})");
            session.map_err(sql::explain)?.row(&create).await.during(&format!("creating replication slot {name}"))?;
        }
        Ok(())
    }
}
