//! What a Cluster remembers. It outlives the Cluster, so that applying the manifest again reruns nothing.

use std::collections::{BTreeMap, BTreeSet};

use api::cluster::{Parts, UpdatePhase};
use api::{Kind, Object, names};
use jiff::Timestamp;
use protocol::backup::RestoredJob;
use protocol::{KeyRange, RECORD_KEY, SplitOrder, is_default};
use serde::{Deserialize, Serialize};

use super::per_shard::ShardJob;
use super::release::Release;
use super::secret_backup::SecretBackup;
use crate::plan::Pass;
use crate::plan::jobs::History;
use crate::plan::status::Stall;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ClusterRecord {
    uid: String,
    /// What each started part runs.
    pub released: BTreeMap<String, Release>,
    /// `Recreate` parts that an update has stopped.
    pub stopped: BTreeSet<String>,
    pub update: Option<Update>,
    /// How many updates have begun; jobs that run around an update run once for each.
    pub updates: u64,
    /// How often each part was stopped or given a new release. Removed parts stay, since they may come back.
    #[serde(rename = "moves")]
    release_counts: BTreeMap<String, u64>,
    /// The last `restart` annotation. Removing the annotation restarts nothing.
    pub restart: Option<String>,
    pub approved: Option<Pin>,
    /// What ran when nothing was last pending. Going back to it needs no approval.
    pub settled: Option<Pin>,
    pub jobs: BTreeMap<String, History>,
    /// Each group's shards, oldest first.
    pub ranges: BTreeMap<String, Vec<KeyRange>>,
    /// The data sets that each job's completion holds for, by shard.
    pub prepared: BTreeMap<String, BTreeMap<String, String>>,
    /// How often data that the Scheduler's jobs had prepared was lost.
    pub data_losses: u32,
    /// The keys of declared secrets that have had a value, each with the `retry` annotation when it was last seen.
    pub secrets: BTreeMap<String, Option<String>>,
    /// Old shards that were retired before their successors existed, so that no rows can have been copied.
    #[serde(skip_serializing_if = "is_default")]
    pub retired_early: BTreeSet<String>,
    /// For each `Once` job, the shards that came after it had run.
    #[serde(skip_serializing_if = "is_default")]
    pub missed: BTreeMap<String, BTreeSet<String>>,
    /// The Secrets whose passwords long-running pods hold in variables.
    #[serde(skip_serializing_if = "is_default")]
    pub logins: BTreeMap<String, Login>,
    /// For each group, a digest of `restoreFrom` and the shards that it is for.
    #[serde(skip_serializing_if = "is_default")]
    pub to_restore: BTreeMap<String, (String, Vec<KeyRange>)>,
    /// For each group, the ranges whose shards never had data, because the backups have other ranges.
    #[serde(skip_serializing_if = "is_default")]
    pub unstarted: BTreeMap<String, Vec<KeyRange>>,
    /// The UID of the Restore that has begun to stop parts.
    #[serde(skip_serializing_if = "is_default")]
    pub restore: Option<String>,
    /// The parts that a Restore or `spec.stopped` has stopped.
    #[serde(skip_serializing_if = "is_default")]
    pub halted: BTreeSet<String>,
    /// When each halted part was allowed to start again. The entry stays until the part is healthy.
    #[serde(skip_serializing_if = "is_default")]
    pub starting: BTreeMap<String, Timestamp>,
    /// For each of the Scheduler's jobs, the run that the restored data includes.
    #[serde(skip_serializing_if = "is_default")]
    pub restored_jobs: BTreeMap<String, RestoredJob>,
    #[serde(skip_serializing_if = "is_default")]
    pub secret_backup: SecretBackup,
    /// By the name of the shard that is split.
    #[serde(skip_serializing_if = "is_default")]
    pub splits: BTreeMap<String, Split>,
    /// For each `perShard` job, by shard.
    #[serde(skip_serializing_if = "is_default")]
    pub shard_jobs: BTreeMap<String, BTreeMap<String, ShardJob>>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub digest: String,
    /// How often the login has changed since it was first seen.
    pub changes: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Update {
    pub phase: UpdatePhase,
    /// The parts that the update has changed. It ends only when they are ready.
    pub touched: BTreeSet<String>,
}

/// A revision of the spec together with the outside inputs that it had.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pin {
    pub revision: String,
    pub inputs: String,
}

impl ClusterRecord {
    pub fn load(pass: &mut Pass, subject: &Object, parts: &Parts) -> Result<Self, Stall> {
        let mut record: Self = pass.recorded(RECORD_KEY)?.unwrap_or_default();
        if record.uid != subject.uid() {
            record = record.inherit(pass, subject);
        }
        record.released.retain(|name, release| parts.get(name).is_some_and(|part| release.suits(part)));
        record.stopped.retain(|name| record.released.contains_key(name));
        record.halted.retain(|name| record.released.contains_key(name));
        Ok(record)
    }

    /// For a Cluster that was deleted and created again: parts start in order, and only facts about the data are kept.
    fn inherit(mut self, pass: &mut Pass, subject: &Object) -> Self {
        for (group, ranges) in &mut self.ranges {
            ranges.retain(|range| {
                let shard = names::shard(subject.name(), group, range);
                pass.exists(Kind::ConfigMap, &names::record(Kind::Shard.name(), &shard))
            });
        }
        let data_was_removed = !self.ranges.is_empty() && self.ranges.values().all(Vec::is_empty);
        if data_was_removed {
            self.secrets.clear();
        }
        self.splits.retain(|parent, _| pass.exists(Kind::ConfigMap, &names::record(Kind::Shard.name(), parent)));
        Self {
            splits: self.splits,
            uid: subject.uid().into(),
            jobs: self.jobs,
            shard_jobs: self.shard_jobs,
            prepared: self.prepared,
            data_losses: self.data_losses,
            updates: self.updates,
            ranges: self.ranges,
            secrets: self.secrets,
            retired_early: self.retired_early,
            missed: self.missed,
            unstarted: self.unstarted,
            restored_jobs: self.restored_jobs,
            ..Self::default()
        }
    }

    /// Whether an update, a Restore or `spec.stopped` wants the part to have no pods.
    pub fn is_stopped(&self, part: &str) -> bool {
        self.stopped.contains(part) || self.halted.contains(part)
    }

    /// Raises the part's count, so that a stale copy of its object cannot pass for the result of this change.
    pub fn count_release(&mut self, part: &str) {
        *self.release_counts.entry(part.into()).or_default() += 1;
    }

    /// The [`RELEASE`](api::keys::RELEASE) annotation of an object that runs `parts`.
    pub fn release_count(&self, parts: &[&str]) -> Option<String> {
        let counts = parts.iter().filter_map(|part| self.release_counts.get(*part)).copied();
        counts.reduce(u64::saturating_add).map(|count| count.to_string())
    }
}

/// In the Cluster's record, under the name of the parent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Split {
    pub group: String,
    pub order: SplitOrder,
    /// When a cut-over was last aborted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failed_at: Option<Timestamp>,
}
