//! The health check of a running server: slots, room on the volume, accounts, and whatever stops writes.

use std::collections::BTreeMap;

use agent::Result;
use agent::tablet::HealthCheck;
use protocol::{AgentStatus, Cause, Problem, ReplicationInfo, bytes};
use serde::Deserialize;

use super::Postgres;
use super::config::{AGENT, REPLICATOR, ServerRole, Setting};
use super::slots::{self, Slot};
use super::sql::{self, Session};

const STATE: &str = "SELECT json_build_object(
    'slots', (SELECT coalesce(jsonb_agg(to_jsonb(s) || jsonb_build_object('position', restart_lsn - '0/0')), '[]') FROM pg_replication_slots s),
    'redo', (SELECT redo_lsn - '0/0' FROM pg_control_checkpoint()),
    'end', CASE WHEN pg_is_in_recovery() THEN 0 ELSE pg_current_wal_lsn() - '0/0' END,
    'paused', CASE WHEN pg_is_in_recovery() THEN pg_is_wal_replay_paused() ELSE false END,
    'acknowledging', (SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'quorum' AND state = 'streaming'),
    'age', (SELECT max(age(datfrozenxid)) FROM pg_database),
    'databases', (SELECT json_agg(datname) FROM pg_database WHERE datallowconn AND NOT datistemplate),
    'logins', (SELECT json_object_agg(rolname, md5(a::text)) FROM pg_authid a WHERE rolname IN ($logins)))";

/// Whether a table that no extension has made takes any room.
const HAS_ROWS: &str = "SELECT (EXISTS (SELECT FROM pg_class c WHERE oid >= 16384 AND relkind IN ('r', 'm')
    AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e'))
    AND pg_relation_size(oid) > 0))::int";

/// The server hands out no transaction id within three million of wrapping around.
const WRAPAROUND: u64 = (1 << 31) - 3_000_001;

#[derive(Deserialize)]
pub(super) struct State {
    slots: Vec<Slot>,
    redo: u64,
    end: u64,
    paused: bool,
    acknowledging: usize,
    age: u64,
    databases: Vec<String>,
    /// A digest of each of our accounts.
    pub logins: BTreeMap<String, String>,
}

impl Postgres {
    /// A second session for slow work, which must never hold up the session that observes.
    pub(super) async fn upkeep(&mut self) -> Result<&Session> {
        Session::reuse(&mut self.upkeep, &self.context.inputs.accounts.admin).await
    }

    pub(super) async fn state(&mut self) -> Result<State> {
        let accounts = &self.context.inputs.accounts;
        let logins = [&accounts.admin.username, &accounts.app.username, REPLICATOR, AGENT]
            .map(postgres_protocol::escape::escape_literal);
        self.upkeep().await?.json(&STATE.replace("$logins", &logins.join(", "))).await
    }

    pub(super) async fn check_health(&mut self) -> Result<HealthCheck> {
        let leading = matches!(self.role, ServerRole::Leading { .. });
        self.note_leader();
        let (state, mut warnings) = self.keep_slots(leading).await?;
        let to_follow = match (&self.upstream, leading) {
            (_, true) => state
                .slots
                .iter()
                .filter(|slot| slot.failover && !slot.is_lost())
                .map(|slot| slot.name.clone())
                .collect(),
            (upstream, false) => upstream.iter().flat_map(|it| it.failover_slots.clone()).collect::<Vec<_>>(),
        };
        self.slot_settings = self.settings_for(&to_follow, &state.slots);
        self.databases = state.databases.iter().cloned().collect();
        self.guard_free_space();
        self.refresh()?;

        let mut restart_for = self.pending_restart().await?;
        if !leading && (state.paused || !self.floors.is_empty()) {
            let floors = self.read_floors().await?;
            let names = floors.keys().chain(self.floors.keys());
            restart_for
                .extend(names.filter(|name| floors.get(*name) != self.floors.get(*name)).map(ToString::to_string));
            warnings.extend(self.floors.iter().map(|(name, floor)| {
                Cause::SettingNotInForce
                    .because(format!("{name} is {floor} here, since a follower cannot have less than its leader"))
            }));
        }
        let is_copied =
            |name: &&String| state.slots.iter().any(|slot| slot.name == **name && slot.synced && !slot.temporary);
        let unfit = to_follow.iter().find(|name| !leading && !is_copied(name)).map(|name| {
            format!("it has no copy of replication slot {name} yet; let the slot's consumer advance, or drop the slot")
        });
        if self.context.driver_inputs.may_lead {
            warnings.extend(unfit.iter().map(|why| Cause::ReplicationSlot.because(why)));
        }
        let standby = if matches!(self.role, ServerRole::Standby) {
            self.standby_status().await?
        } else {
            AgentStatus::default()
        };
        if leading {
            warnings.extend(self.import_warning().await);
        }
        let slot_of = |peer: &String| {
            Some((peer.clone(), state.slots.iter().find(|slot| slot.name == slots::name(peer))?.position))
        };
        Ok(HealthCheck {
            replication_info: ReplicationInfo {
                account: state.logins.contains_key(REPLICATOR),
                agent_account: state.logins.contains_key(AGENT),
                isolation: true,
                slots: self.context.driver_inputs.peers.iter().filter_map(slot_of).collect(),
                failover_slots: to_follow,
                ..ReplicationInfo::default()
            },
            accounts_drifted: leading && state.logins != self.logins,
            status: AgentStatus {
                refusal: self.refusal(&state),
                // A table that is locked for a moment must not hide all the rest.
                written: if leading { self.is_written(&state).await.ok() } else { None },
                warnings,
                restart_for,
                unfit,
                ..standby
            },
            activity: None,
        })
    }

    async fn keep_slots(&mut self, leading: bool) -> Result<(State, Vec<Problem>)> {
        let mut state = self.state().await?;
        let (changes, mut warnings) =
            (slots::plan(&state.slots, &self.context.driver_inputs, leading, state.redo), Vec::new());
        for change in &changes {
            if let (Err(error), slots::Change::Create { name, .. }) =
                (self.upkeep().await?.row(&change.sql()).await, change)
            {
                warnings.push(Cause::ReplicationSlot.because(format!("no log is kept for {name}: {error}")));
            }
        }
        if !changes.is_empty() {
            state = self.state().await?;
        }
        for Slot { name, .. } in state.slots.iter().filter(|slot| !slot.is_ours() && slot.is_lost()) {
            let message =
                format!("replication slot {name} fell behind max_slot_wal_keep_size, and is of no more use; drop it");
            warnings.push(Cause::ReplicationSlot.because(message));
        }
        // Warn only on a follower: a stopped leader may lead again, or pass its slots on in an upgrade.
        let follows = self.context.driver_inputs.leader.is_some() || self.context.driver_inputs.standby.is_some();
        let is_left = |slot: &&Slot| follows && !slot.is_ours() && !slot.active && !slot.failover && !slot.is_lost();
        for Slot { name, .. } in state.slots.iter().filter(is_left) {
            let message = format!("replication slot {name} is unused on this follower, and keeps its log; drop it");
            warnings.push(Cause::ReplicationSlot.because(message));
        }
        Ok((state, warnings))
    }

    /// The settings that sync users' failover slots to followers. Off without such slots, since syncing delays vacuum.
    fn settings_for(&self, to_follow: &[String], slots: &[Slot]) -> Vec<Setting> {
        match &self.role {
            // Only slot sync drops a synced slot whose original is gone, so it stays on while one exists.
            _ if to_follow.is_empty() && !slots.iter().any(|slot| slot.synced) => Vec::new(),
            ServerRole::Leading { quorum, .. } => {
                // A consumer that ran ahead of the next leader would skip what that leader writes.
                let members: Vec<String> = quorum.members.iter().map(|member| slots::name(member)).collect();
                let is_active = |name: &String| slots.iter().any(|slot| slot.name == *name && slot.active);
                let active: Vec<String> = members.iter().filter(|name| is_active(name)).cloned().collect();
                vec![(
                    "synchronized_standby_slots",
                    if active.len() >= quorum.acks { active } else { members }.join(","),
                )]
            }
            _ => vec![("hot_standby_feedback", "on".into()), ("sync_replication_slots", "on".into())],
        }
    }

    /// The server crashes on a full disk, so the leader turns read-only a little before.
    pub(super) fn guard_free_space(&mut self) {
        if let Some(space) = self.context.driver_inputs.space {
            let margin = if self.short_of_room { space.reserve() / 2 } else { 0 };
            self.short_of_room = space.free < space.reserve() + margin;
        }
    }

    fn refusal(&self, state: &State) -> Option<Problem> {
        let ServerRole::Leading { quorum, .. } = &self.role else { return None };
        if self.short_of_room
            && let Some(space) = self.context.driver_inputs.space
        {
            let capacity = bytes(space.capacity);
            return Some(Cause::DiskFull.because(format!(
                "the disk of {capacity} is all but full, so sessions are read-only; raise storage.size"
            )));
        }
        if state.age >= WRAPAROUND {
            return Some(
                Cause::EngineRefuses.because("transaction ids are about to wrap around; vacuum every database"),
            );
        }
        (quorum.sync && state.acknowledging < quorum.acks).then(|| {
            Cause::NoQuorum.because(format!(
                "commits wait for {} of {}, and too few receive",
                quorum.acks,
                quorum.members.join(", ")
            ))
        })
    }

    /// Which of the settings that were reloaded the server has not taken.
    async fn pending_restart(&mut self) -> Result<Vec<String>> {
        if self.reloaded.is_empty() {
            return Ok(Vec::new());
        }
        let sql = "SELECT coalesce(json_agg(lower(name)), '[]') FROM pg_settings WHERE pending_restart";
        let mut pending: Vec<String> = self.upkeep().await?.json(sql).await?;
        pending.retain(|name| self.reloaded.contains(name));
        Ok(pending)
    }

    /// Whether any user table has rows. It asks only until one has, and only when the log has grown.
    async fn is_written(&mut self, state: &State) -> Result<bool> {
        if self.written || self.looked_at == state.end {
            return Ok(self.written);
        }
        for database in &state.databases {
            let session = Session::open_database(&self.context.inputs.accounts.admin, database).await;
            self.written |= session.map_err(sql::explain)?.numbers(HAS_ROWS).await? == [1];
        }
        self.looked_at = state.end;
        Ok(self.written)
    }
}
