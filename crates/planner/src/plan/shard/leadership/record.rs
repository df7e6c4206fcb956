//! The record while it is being planned. Anybody reads it, and only the leadership module writes the term, the leader,
//! the quorums and the data's identity.

use std::collections::BTreeMap;
use std::ops::Deref;

use jiff::Timestamp;
use protocol::backup::BackupConfig;
use protocol::{
    ConfigCheck, DisruptionLock, Fork, Leadership, Member, Parent, Quorum, ShardRecord, Sharding, SourceTablet, Split,
    Standby, TermHistory, Trim, Upgrade,
};

pub struct Record(pub(super) ShardRecord);

impl Deref for Record {
    type Target = ShardRecord;

    fn deref(&self) -> &ShardRecord {
        &self.0
    }
}

/// The fields of the record that other state machines write.
pub struct Fields<'r> {
    pub tablets: &'r mut BTreeMap<String, Member>,
    pub ordinals: &'r mut BTreeMap<String, u32>,
    pub lock: &'r mut Option<DisruptionLock>,
    pub freshness_check: &'r mut u64,
    pub hand_over_to: &'r mut Option<String>,
    pub config_check: &'r mut Option<ConfigCheck>,
    pub backups: &'r mut BackupConfig,
    pub imports: &'r mut bool,
    pub locale: &'r mut Option<String>,
    pub standby: &'r mut Option<Standby>,
    pub split: &'r mut Option<Box<Split>>,
    pub parent: &'r mut Option<Box<Parent>>,
    pub trim: &'r mut Option<Box<Trim>>,
    pub shrink: &'r mut Option<Box<Sharding>>,
    pub upgrade: &'r mut Option<Box<Upgrade>>,
}

/// Where the data of a new data set is.
pub enum NewData {
    /// Nowhere: every copy is lost. A consensus engine's terms then begin anew.
    Lost { is_consensus: bool },
    /// On this tablet's volume.
    Adopted(String),
    /// On this member of a consensus engine, whose other members are lost.
    Survivor(String),
    /// On an upgrade replica. Under the new identity, the old tablets leave their own data alone.
    Converted { identity: String, tablet: String, followers: Option<Quorum> },
    /// On the tablets that have followed a parent or an external server. If `acks` is the number of `holders`, each has
    /// every write; otherwise the one that is furthest ahead does.
    Replicated { holders: Vec<String>, acks: usize, cause: String },
    /// In the store, for new tablets to restore.
    Stored { identity: String },
    /// On the volumes of an earlier record.
    Retained(Box<ShardRecord>),
}

impl Record {
    pub fn new(record: ShardRecord) -> Self {
        Self(record)
    }

    pub fn edit(&mut self) -> Fields<'_> {
        let ShardRecord {
            tablets,
            ordinals,
            lock,
            freshness_check,
            hand_over_to,
            config_check,
            backups,
            imports,
            locale,
            standby,
            split,
            parent,
            trim,
            shrink,
            upgrade,
            ..
        } = &mut self.0;
        Fields {
            tablets,
            ordinals,
            lock,
            freshness_check,
            hand_over_to,
            config_check,
            backups,
            imports,
            locale,
            standby,
            split,
            parent,
            trim,
            shrink,
            upgrade,
        }
    }

    /// The record to store, which has a new serial if it differs from `before`.
    pub fn seal(&mut self, before: &ShardRecord) -> &ShardRecord {
        self.0.serial += u64::from(self.0 != *before);
        &self.0
    }

    /// The one way to begin a data set.
    pub fn begin(&mut self, data: NewData, now: Timestamp) {
        let (serial, record) = (self.serial + 1, &mut self.0);
        match data {
            NewData::Lost { is_consensus } => {
                bootstrap(record, None);
                record.refounded += 1;
                record.term = if is_consensus { 0 } else { record.term };
            }
            NewData::Adopted(tablet) => record.source = Some(SourceTablet { tablet, serial }),
            NewData::Survivor(tablet) => {
                let cause = format!("rebuilding from {tablet}");
                record.leadership = Leadership::Electing { previous: Some(tablet.clone()), cause, planned: None };
                (record.source, record.term) = (Some(SourceTablet { tablet, serial }), 0);
            }
            NewData::Converted { identity, tablet, followers } => {
                record.first_identity.get_or_insert(std::mem::replace(&mut record.identity, identity));
                bootstrap(record, Some(SourceTablet { tablet, serial }));
                record.quorums.extend(followers);
            }
            NewData::Replicated { holders, acks, cause } => {
                // A parent has fenced its term already. An external server has no terms, so a standby needs one.
                record.term += u64::from(record.standby.take().is_some());
                record.parent = None;
                record.quorums = vec![Quorum { epoch: 1, leader: None, members: holders, acks, sync: true }];
                record.leadership = Leadership::Electing { previous: None, cause, planned: Some(now) };
            }
            NewData::Stored { identity } => {
                *record = keep_shard_fields(record, ShardRecord { identity, ..ShardRecord::default() })
            }
            NewData::Retained(earlier) => *record = keep_shard_fields(record, *earlier),
        }
    }

    /// A child in a split is in its parent's term, so that its agents follow the parent's leader.
    pub fn mirror(&mut self, parent: &ShardRecord) {
        (self.0.term, self.0.term_history) = (parent.term, parent.term_history.clone());
    }

    /// Names the tablet that makes the first data.
    pub fn bootstrap_by(&mut self, tablet: Option<String>) {
        self.0.leadership = Leadership::Bootstrapping { bootstrap_member: tablet };
    }

    /// Records the external server as the leader of `term`. Its name is no tablet's, since those end in a number.
    pub fn follow_server(&mut self, term: u64) {
        self.0.term_history = TermHistory(vec![Fork { term, leader: "importFrom".into(), offset: 0 }]);
        (self.0.term, self.0.standby) = (term, Some(Standby::Following));
    }
}

fn bootstrap(record: &mut ShardRecord, source: Option<SourceTablet>) {
    (record.leadership, record.term_history, record.quorums) = Default::default();
    record.source = source;
}

/// The record `next`, with the fields of `old` that belong to the shard and not to its data.
fn keep_shard_fields(old: &ShardRecord, next: ShardRecord) -> ShardRecord {
    let mut record = ShardRecord {
        serial: old.serial,
        ordinals: old.ordinals.clone(),
        failover: old.failover,
        freshness_check: old.freshness_check,
        backups: old.backups.clone(),
        split: old.split.clone(),
        lock: None,
        hand_over_to: None,
        // Restored data gets a new name, but `first_identity` stays set: it also marks a shard that was upgraded.
        first_identity: next.first_identity.or(old.first_identity.as_ref().map(|_| next.identity.clone())),
        ..next
    };
    record.forget_addresses();
    record
}
