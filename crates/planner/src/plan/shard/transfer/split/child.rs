//! A split's child: it follows its parent, takes over once the parent's record says `Done`, and trims its data.

use api::backup::Period;
use api::cluster::ClusterSpec;
use api::engine::Feature;
use api::{Component, Reason, State, keys};
use jiff::Timestamp;
use protocol::backup::Target;
use protocol::{
    Ancestor, Branch, Inheritance, KeyRange, Leadership, MaintenanceTask, Parent, ShardRecord, Sharding, Split,
    SplitStage, Time, Trim, digest, is_default,
};
use serde::{Deserialize, Serialize};

use crate::observe;
use crate::plan::Pass;
use crate::plan::shard::backups::{PENDING_TRIM, begin_branch};
use crate::plan::shard::leadership::NewData;
use crate::plan::shard::{ShardState, record_of, state_of};

const TRIM: &str = "trim";

/// Where a shard's data was before it was its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SplitHistory {
    /// Oldest first.
    pub ancestors: Vec<Ancestor>,
    sharding: Sharding,
    /// Data from before this time has rows of other shards.
    #[serde(skip_serializing_if = "is_default")]
    pub trimmed_at: Option<Timestamp>,
}

impl SplitHistory {
    pub fn parent(&self) -> Option<&String> {
        self.ancestors.last().map(|parent| &parent.shard)
    }

    /// The shards whose backups may have `target`, in the order in which to try them. `None` is the shard itself.
    pub fn holders_of(&self, target: &Target) -> Vec<Option<&Ancestor>> {
        match target {
            Target::Latest => vec![None],
            Target::Time(time) => vec![self.ancestors.iter().find(|ancestor| *time <= ancestor.until)],
            // The name of a Backup says nothing of its age.
            Target::Backup(_) => [None].into_iter().chain(self.ancestors.iter().rev().map(Some)).collect(),
        }
    }

    /// What the ancestors' backups can restore, oldest first. Those that ended before `cutoff` have expired.
    pub fn restorable(&self, cutoff: Timestamp) -> Vec<Period> {
        let period = |it: &Ancestor| Some(Period { from: Time(it.restorable_from?), until: Time(it.until) });
        self.ancestors.iter().filter(|it| it.until >= cutoff).filter_map(period).collect()
    }
}

pub fn has_taken_over(pass: &mut Pass, child: &str, parent: &str) -> bool {
    state_of(pass, child).is_some_and(|state| state.split_history.parent().is_some_and(|it| it == parent))
}

pub fn comes_from_split(pass: &mut Pass, shard: &str) -> bool {
    state_of(pass, shard).is_some_and(|state| state.split_history.parent().is_some())
}

/// Copies the parent's term and leader into the record, and takes over once the parent is done.
pub fn follow_parent(shard: &mut ShardState, pass: &mut Pass) {
    let named = shard.subject.annotation(keys::PARENT).filter(|_| shard.stored.split_history.parent().is_none());
    if let (None, Some(parent_name)) = (&shard.record.parent, named) {
        *shard.record.edit().parent = Some(Box::new(Parent { shard: parent_name.into(), ..Parent::default() }));
        // A record that was rebuilt would hold an election.
        shard.record.bootstrap_by(None);
    }
    let Some(known) = shard.record.parent.clone() else { return };
    let Some(parent) = record_of(pass, &known.shard).filter(|parent| parent.serial >= known.serial) else {
        return;
    };
    let is_wanted =
        |split: &&Split| split.stage != SplitStage::Withdrawn && split.order.children.contains_key(shard.owner.name());
    let is_same_data = known.identity.is_empty() || known.identity == parent.identity;
    let Some(split) = parent.split.as_deref().filter(is_wanted).filter(|_| is_same_data) else { return };

    let state = state_of(pass, &known.shard).unwrap_or_default();
    shard.stored.tls.is_default = state.tls.is_default;
    // Without the version, a major upgrade asked for at the cut-over would be rolled out as a mere change of image.
    shard.stored.version = state.version;
    shard.record.mirror(&parent);
    *shard.record.edit().parent = Some(Box::new(Parent {
        identity: parent.identity.clone(),
        serial: parent.serial,
        leader: parent.leader().map(Into::into),
        address: parent.leader().and_then(|leader| parent.tablets.get(leader)?.address.clone()),
        shard: known.shard.clone(),
    }));
    if split.stage == SplitStage::Done {
        shard.stored.split_history = state.split_history;
        take_over(shard, known.shard, &parent, split, state.backups.restorable_from());
    }
}

fn take_over(
    shard: &mut ShardState,
    parent_name: String,
    parent: &ShardRecord,
    split: &Split,
    restorable_from: Option<Timestamp>,
) {
    let holders = split.targets.iter().filter(|(_, target)| target.may_lead && target.shard == shard.owner.name());
    let holders: Vec<String> = holders.map(|(name, _)| name.clone()).collect();
    let (acks, cause) = (holders.len(), format!("{parent_name} was split"));
    shard.record.begin(NewData::Replicated { holders, acks, cause }, shard.now);

    let (sharding, range) = (split.order.sharding.clone(), split.order.range.clone());
    let branch = parent.backups.branch.as_ref().map(|branch| branch.name.clone());
    let until = match parent.leadership {
        Leadership::Electing { planned: Some(stopped), .. } => stopped,
        _ => shard.now,
    };
    let inherited = restorable_from.and(branch.clone()).map(|branch| (parent_name.clone(), branch));
    let split_history = &mut shard.stored.split_history;
    split_history.ancestors.push(Ancestor { shard: parent_name, branch, range: range.clone(), until, restorable_from });
    split_history.sharding = sharding;
    order_trim(shard, range);
    if shard.policy().is_some() {
        // The child may have a retired shard's name, whose backups this branch supersedes.
        begin_branch(shard, Branch { starts_over: true, ..Branch::default() });
        inherited.into_iter().for_each(|(name, branch)| inherit(shard, name, branch, parent, until));
    }
}

/// The child's branch continues its parent's from `since` on.
fn inherit(shard: &mut ShardState, name: String, branch: String, parent: &ShardRecord, since: Timestamp) {
    let mut completed = parent.backups.completed.clone();
    completed.insert(PENDING_TRIM.into(), protocol::json(&shard.record.trim).to_string());
    if let Some(own) = &mut shard.record.edit().backups.branch {
        (own.created_at, own.inherits) = (since, Some(Box::new(Inheritance { shard: name, branch, completed })));
    }
}

fn order_trim(shard: &mut ShardState, within: KeyRange) {
    let sharding = shard.stored.split_history.sharding.clone();
    *shard.record.edit().trim = Some(Box::new(Trim { sharding, keep: shard.spec.key_range.clone(), within }));
    shard.stored.split_history.trimmed_at = None;
}

/// Orders a trim if data that was restored to `time` may have rows of other shards.
pub fn trim_if_from_before(shard: &mut ShardState, time: Timestamp) {
    let split_history = &shard.stored.split_history;
    // Any ancestor may still have been trimming at that time.
    let ancestor = split_history.ancestors.first();
    if let Some(ancestor) = ancestor.filter(|_| split_history.trimmed_at.is_none_or(|trimmed| time < trimmed)) {
        order_trim(shard, ancestor.range.clone());
    }
}

/// Takes the Cluster's present `sharding`, which may fix a failed trim. Only PostgreSQL can verify that no key changed.
fn trim_by_present_sharding(shard: &mut ShardState, pass: &mut Pass) -> Option<()> {
    let cluster = shard.cluster().filter(|_| shard.engine.has(Feature::SplitByColumn))?;
    let spec: ClusterSpec = observe::spec(pass.look_up(&cluster)?).ok()?;
    shard.stored.split_history.sharding = spec.sharding(shard.group())?.clone();
    shard.record.edit().trim.as_mut()?.sharding = shard.stored.split_history.sharding.clone();
    Some(())
}

/// Ends the trim once the leader says so. Returns its component until then.
pub fn advance_trim(shard: &mut ShardState, pass: &mut Pass) -> Option<Component> {
    let task = shard.record.maintenance()?;
    let maintenance = digest(&task);
    let report = shard.known_leader().and_then(|leader| leader.report.as_ref());
    let result =
        report.and_then(|report| report.status.maintenance.as_ref()).filter(|it| it.maintenance == maintenance);
    let MaintenanceTask::Trim(trim) = task else {
        if matches!(task, MaintenanceTask::Shrink(_)) && result.is_some_and(|it| it.result.is_ok()) {
            *shard.record.edit().shrink = None;
        }
        return None;
    };
    let consequence = "until that is done, scans that bypass the router see duplicates";
    let component = match result.map(|it| &it.result) {
        Some(Ok(_)) => {
            (*shard.record.edit().trim, shard.stored.split_history.trimmed_at) = (None, Some(pass.now));
            *shard.record.edit().shrink = shard.engine.has(Feature::SplitByColumn).then(|| trim.sharding.into());
            return None;
        }
        Some(Err(why)) => {
            let message = format!("cannot delete the rows of other shards, and {consequence}: {why}");
            trim_by_present_sharding(shard, pass);
            Component::of(TRIM, State::Failed, Reason::TrimFailed, message)
        }
        None => {
            let doing = report.and_then(|it| it.activity.as_deref()).unwrap_or("deleting the rows of other shards");
            Component::of(TRIM, State::Pending, Reason::Trimming, format!("{doing}; {consequence}"))
        }
    };
    Some(component.healthy(true))
}
