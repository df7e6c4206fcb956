//! A shard's record. The operator writes it by compare-and-swap, and the agents watch it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::backup::BackupConfig;
use crate::import::Standby;
use crate::is_default;
use crate::leadership::{Failover, Leadership, Quorum, TermHistory};
use crate::lock::DisruptionLock;
use crate::member::{Member, PoolType};
use crate::split::{MaintenanceTask, Parent, Split, SplitOrder, SplitStage, TargetTablet, Trim};
use crate::transfer::{self, Phase, Transfer, TransferKind};
use crate::upgrade::{self, Upgrade};

/// The ConfigMap key that holds the ConfigMap's own UID. If the two differ, the record is a copy.
pub const ORIGIN_KEY: &str = "origin";
/// The ConfigMap key that holds a record.
pub const RECORD_KEY: &str = "record";

/// The durable truth about a shard. It outlives the Shard.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ShardRecord {
    /// Rises with every write.
    pub serial: u64,
    /// Names the data set. A volume that holds another is never touched.
    pub identity: String,
    /// How often every copy of the data was lost and the shard began again empty.
    pub refounded: u32,
    pub term: u64,
    pub leadership: Leadership,
    /// The leader's term history.
    #[serde(rename = "lineage")]
    pub term_history: TermHistory,
    /// Oldest first. The engine uses the last; an election must satisfy them all.
    pub quorums: Vec<Quorum>,
    pub tablets: BTreeMap<String, Member>,
    /// The next ordinal of each pool. None is used twice, so no new tablet finds an old volume.
    pub ordinals: BTreeMap<String, u32>,
    pub failover: Failover,
    /// Counts freshness checks. Agents echo it, which shows that a report is newer than the check.
    #[serde(rename = "rollCall")]
    pub freshness_check: u64,
    /// The disruption lock, which allows one voluntary disruption at a time.
    #[serde(rename = "turn", skip_serializing_if = "is_default")]
    pub lock: Option<DisruptionLock>,
    /// Asks the leader to stop once this tablet has caught up.
    #[serde(skip_serializing_if = "is_default")]
    pub hand_over_to: Option<String>,
    #[serde(rename = "trial", skip_serializing_if = "is_default")]
    pub config_check: Option<ConfigCheck>,
    #[serde(skip_serializing_if = "is_default")]
    pub source: Option<SourceTablet>,
    #[serde(skip_serializing_if = "is_default")]
    pub backups: Box<BackupConfig>,
    /// Whether the first data is to come, or came, from the server in `importFrom`.
    #[serde(skip_serializing_if = "is_default")]
    pub imports: bool,
    /// The spec's locale, until the first data has been created.
    #[serde(skip_serializing_if = "is_default")]
    pub locale: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub split: Option<Box<Split>>,
    #[serde(skip_serializing_if = "is_default")]
    pub parent: Option<Box<Parent>>,
    #[serde(skip_serializing_if = "is_default")]
    pub trim: Option<Box<Trim>>,
    /// From the end of a trim until its tables have shrunk.
    #[serde(skip_serializing_if = "is_default")]
    pub shrink: Option<Box<crate::Sharding>>,
    #[serde(skip_serializing_if = "is_default")]
    pub standby: Option<Standby>,
    #[serde(skip_serializing_if = "is_default")]
    pub upgrade: Option<Box<Upgrade>>,
    /// The identity that the data had before its first major upgrade.
    #[serde(skip_serializing_if = "is_default")]
    pub first_identity: Option<String>,
    /// How long the leader waits for poolers and routers to pause before a planned stop. Unset if it does not wait.
    #[serde(skip_serializing_if = "is_default")]
    pub drain_timeout: Option<super::values::Duration>,
    /// Whether a router may prepare transactions here, to commit them with other shards.
    #[serde(skip_serializing_if = "is_default")]
    pub prepares: bool,
}

impl ShardRecord {
    /// For a copied record, whose addresses are those of the original's pods.
    pub fn forget_addresses(&mut self) {
        self.tablets.values_mut().for_each(|member| member.address = None);
        self.split.iter_mut().flat_map(|split| split.targets.values_mut()).for_each(|target| target.address = None);
        self.parent.iter_mut().for_each(|parent| parent.address = None);
    }

    /// The data set's name, once the shard has data.
    pub fn data_set(&self) -> Option<String> {
        (!self.is_bootstrapping()).then(|| self.name_of_data())
    }

    /// The data set's name, even while the shard is bootstrapping.
    pub fn name_of_data(&self) -> String {
        super::digest(&(self.first_identity.as_ref().unwrap_or(&self.identity), self.refounded))
    }

    /// The tablet whose volume was adopted, while the shard has yet to start from it.
    pub fn adopted(&self) -> Option<&str> {
        let source = self.source.as_ref()?;
        self.is_bootstrapping().then_some(&source.tablet)
    }

    pub fn leader(&self) -> Option<&str> {
        match &self.leadership {
            Leadership::Led { leader, .. } => Some(leader),
            Leadership::Bootstrapping { .. } | Leadership::Electing { .. } => None,
        }
    }

    /// The tablet that leads, or led last.
    pub fn last_leader(&self) -> Option<&str> {
        match &self.leadership {
            Leadership::Led { leader, .. } => Some(leader),
            Leadership::Electing { previous, .. } => previous.as_deref(),
            Leadership::Bootstrapping { .. } => None,
        }
    }

    pub fn is_bootstrapping(&self) -> bool {
        matches!(self.leadership, Leadership::Bootstrapping { .. })
    }

    pub fn follows_server(&self) -> bool {
        matches!(self.standby, Some(Standby::Following | Standby::CuttingOver))
    }

    pub fn split_stage(&self) -> Option<&SplitStage> {
        self.split.as_ref().map(|split| &split.stage)
    }

    pub fn was_split(&self) -> bool {
        self.split_stage() == Some(&SplitStage::Done)
    }

    pub fn is_stopping_for_split(&self) -> bool {
        matches!(self.split_stage(), Some(SplitStage::Stopping(_)))
    }

    pub fn targets(&self) -> impl Iterator<Item = (&String, &TargetTablet)> {
        self.split.iter().flat_map(|split| &split.targets)
    }

    /// The tablets that must have caught up before the leader hands over.
    pub fn successors(&self) -> Vec<&String> {
        if self.is_stopping_for_split() {
            self.targets().filter(|(_, target)| target.may_lead).map(|(name, _)| name).collect()
        } else if let Some(upgrade) = self.upgrade.as_ref().filter(|_| self.is_stopping_for_cut_over()) {
            upgrade.replicas().collect()
        } else {
            self.hand_over_to.iter().collect()
        }
    }

    /// The identity that a peer must present. In a split, the parent's differs from its children's.
    pub fn identity_of(&self, peer: &str) -> &str {
        let parent = self.parent.as_ref().filter(|parent| parent.leader.as_deref() == Some(peer));
        let target = self.split.as_ref().and_then(|split| split.targets.get(peer));
        parent.map(|parent| &parent.identity).or(target.map(|target| &target.identity)).unwrap_or(&self.identity)
    }

    pub fn maintenance(&self) -> Option<MaintenanceTask> {
        if let Some(trim) = &self.trim {
            return Some(MaintenanceTask::Trim(trim.as_ref().clone()));
        }
        if self.upgrade_stage() == Some(&upgrade::UpgradeStage::Recloning) {
            return Some(MaintenanceTask::Analyze);
        }
        let is_checked = |split: &&Split| matches!(split.stage, SplitStage::Checking | SplitStage::Held(_));
        let Some(split) = self.split.as_deref().filter(is_checked) else {
            // A transfer's copies would have to replay all that it writes.
            return self.shrink.as_deref().filter(|_| self.transfer().is_none()).cloned().map(MaintenanceTask::Shrink);
        };
        let SplitOrder { sharding, range, children, .. } = split.order.clone();
        Some(MaintenanceTask::Check {
            sharding,
            range,
            children: children.into_values().collect(),
            serial: split.checked_for,
        })
    }

    /// The record as agents act on it: a split's child follows its parent's leader, and answers the parent's fences.
    pub fn through_parent(mut self) -> Self {
        let Some(parent) = &self.parent else { return self };
        self.leadership = match parent.leader.clone() {
            Some(leader) => {
                let member = Member { kind: PoolType::ReadOnly, address: parent.address.clone(), ..Member::default() };
                self.tablets.insert(leader.clone(), member);
                Leadership::Led { leader, incarnation: String::new() }
            }
            None => Leadership::Electing { previous: None, cause: String::new(), planned: None },
        };
        self
    }

    pub fn upgrade_stage(&self) -> Option<&upgrade::UpgradeStage> {
        self.upgrade.as_ref().map(|upgrade| &upgrade.stage)
    }

    /// Whether the leader stops, or has stopped, for a split or an upgrade. No election follows, unless that fails.
    pub fn is_cutting_over(&self) -> bool {
        !self.is_bootstrapping() && self.transfer().is_some_and(|transfer| transfer.phase == Phase::Fence)
    }

    /// Whether the leader is asked to stop for a cut-over, or has stopped and the successors have yet to answer.
    pub fn is_stopping_for_cut_over(&self) -> bool {
        self.is_stopping_for_split() || self.upgrade_stage() == Some(&upgrade::UpgradeStage::Stopping)
    }

    /// Whether the tablets follow a parent or an external server, or children have taken over. No election is held.
    pub fn is_led_from_outside(&self) -> bool {
        self.follows_server() || self.parent.is_some() || self.was_split()
    }

    /// The transfer that is under way. A Restore shows here only once its new tablets bootstrap.
    pub fn transfer(&self) -> Option<Transfer> {
        let split = self.split_stage().and_then(SplitStage::phase);
        let (kind, source, phase) = match (split, self.upgrade_stage()) {
            (Some(Phase::Retire), _) => (TransferKind::Split, transfer::Source::Own, Phase::Retire),
            (_, Some(stage)) => (TransferKind::Upgrade, transfer::Source::Own, stage.phase(self.is_bootstrapping())),
            _ if self.is_bootstrapping() => {
                let (source, phase) = self.first_data();
                (TransferKind::Bootstrap, source, phase)
            }
            _ if self.trim.is_some() => (TransferKind::Split, transfer::Source::Own, Phase::Finalize),
            (phase, None) => (TransferKind::Split, transfer::Source::Own, phase?),
        };
        Some(Transfer::new(kind, source, phase))
    }

    /// The source and phase of a bootstrap. The shard's own backups, if it finds any, take precedence over the source.
    pub fn first_data(&self) -> (transfer::Source, Phase) {
        use transfer::Source::{Backup, Dump, Empty, Shard, Stream, Volume};
        match (&self.parent, self.adopted(), self.standby) {
            (Some(parent), ..) => (Shard(parent.shard.clone()), Phase::CatchUp),
            (_, Some(tablet), _) => (Volume(tablet.into()), Phase::Committed),
            (.., Some(Standby::Copying)) => (Stream, Phase::Copy),
            (.., Some(Standby::Following)) => (Stream, Phase::CatchUp),
            (.., Some(Standby::CuttingOver)) => (Stream, Phase::Fence),
            _ if self.backups.origin.as_ref().is_some_and(|origin| origin.must_have_data()) => (Backup, Phase::Copy),
            _ => (if self.imports { Dump } else { Empty }, Phase::Copy),
        }
    }
}

/// Settings for a tablet to check while its engine keeps running, before it is restarted with them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConfigCheck {
    pub tablet: String,
    pub config: BTreeMap<String, String>,
}

/// The one tablet whose data a shard starts from: an adopted volume, or the survivor of a lost majority.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceTablet {
    pub tablet: String,
    /// Differs each time that a source is chosen, even if the tablet is the same.
    pub serial: u64,
}
