//! An upgrade replica's part in a major upgrade: the first converts its copy, and the others take its new catalog.

use protocol::{Conversion, ShardRecord, TermHistory, Upgrade, UpgradeStage};

use super::{Action, AgentState, Contents, Disk, Outcome};

/// The conversion that this incarnation has begun.
#[derive(Clone, Debug)]
pub(super) struct Attempt {
    term: u64,
    result: Option<Result<String, String>>,
}

impl AgentState {
    fn upgrade_as_replica<'r>(&self, record: &'r ShardRecord) -> Option<&'r Upgrade> {
        record.upgrade.as_deref().filter(|upgrade| upgrade.replicas().any(|name| *name == self.me.name))
    }

    /// The upgrade in which this tablet is an upgrade replica, until that upgrade is committed.
    pub(super) fn own_upgrade<'r>(&self, record: &'r ShardRecord) -> Option<&'r Upgrade> {
        self.upgrade_as_replica(record).filter(|upgrade| upgrade.stage != UpgradeStage::Recloning)
    }

    /// Whether the shard's writes are waiting for this other tablet's conversion.
    pub(super) fn awaits_conversion_by(&self, record: &ShardRecord, tablet: &str) -> bool {
        let converts = record.upgrade.iter().flat_map(|upgrade| upgrade.replicas()).any(|name| name == tablet);
        converts && record.is_cutting_over() && record.leader().is_none()
    }

    fn attempt_in(&self, record: &ShardRecord) -> Option<&Attempt> {
        self.attempt.as_ref().filter(|attempt| attempt.term == record.term)
    }

    /// A copy of a leader's data has that leader's history, and converted data has none.
    fn is_converted(&self) -> bool {
        self.is_consistent() && self.disk.term_history.is_empty()
    }

    fn has_committed_conversion(&self, record: &ShardRecord) -> bool {
        self.is_converted()
            && self.upgrade_as_replica(record).is_some_and(|upgrade| upgrade.stage == UpgradeStage::Recloning)
    }

    /// Whether its converted data has become the shard's, and has yet to be marked with the new identity.
    pub(super) fn has_unadopted_conversion(&self, record: &ShardRecord) -> bool {
        self.has_committed_conversion(record) && self.disk.identity != record.identity
    }

    /// Every upgrade replica has the same converted data, so each has the beginning of the first leader's history.
    pub(super) fn history_of_conversion(&self, record: &ShardRecord) -> Option<TermHistory> {
        let first = record.term_history.0.first().filter(|_| self.has_committed_conversion(record))?;
        record.upgrade.as_ref()?.replicas().any(|name| *name == first.leader).then(|| TermHistory(vec![first.clone()]))
    }

    /// What this tablet has to do to its copy in the present stage.
    fn due_conversion(&self, record: &ShardRecord) -> Option<Action> {
        let upgrade = self.own_upgrade(record)?;
        match upgrade.stage {
            UpgradeStage::Rehearsing | UpgradeStage::Converting { .. } if upgrade.tablet == self.me.name => {
                Some(Action::Convert { major: upgrade.major })
            }
            UpgradeStage::Converting { .. } if upgrade.is_converted => {
                Some(Action::Link { address: record.tablets.get(&upgrade.tablet)?.address.clone()?, term: record.term })
            }
            _ => None,
        }
    }

    /// Whether this tablet is converting its copy or has done so, and therefore must not follow the leader.
    pub(super) fn is_converting(&self, record: &ShardRecord) -> bool {
        match self.due_conversion(record) {
            Some(_) => self.is_consistent() || self.attempt_in(record).is_some(),
            None => self.own_upgrade(record).is_some() && self.is_converted(),
        }
    }

    pub(super) fn convert(&mut self, record: &ShardRecord) -> Option<Action> {
        // Marked disposable first, so that a crash leaves nothing that could be taken for a good copy.
        let give_up_data = self.save(Disk { contents: Contents::Disposable, ..self.disk.clone() });
        match (self.due_conversion(record), self.attempt_in(record)) {
            (Some(_), Some(Attempt { result: Some(_), .. })) => None,
            (Some(action), Some(_)) if !self.is_consistent() => Some(action),
            // An earlier agent process may have reported the conversion, which may soon become the shard's data.
            _ if self.is_converted() && matches!(record.upgrade_stage(), Some(UpgradeStage::Converting { .. })) => None,
            _ if self.is_converted() => give_up_data,
            _ => self.read_final_position().or_else(|| {
                self.attempt = Some(Attempt { term: record.term, result: None });
                give_up_data
            }),
        }
    }

    pub(super) fn end_conversion(&mut self, result: &Result<Outcome, String>) {
        if let Some(attempt) = &mut self.attempt {
            attempt.result = Some(match result {
                Ok(Outcome::Converted(findings)) => Ok(findings.clone()),
                other => other.clone().map(|_| String::new()),
            });
            // With the old version's position, the tablet could be elected before it has taken its new identity.
            self.final_position = None;
        }
    }

    pub fn conversion(&self) -> Option<Conversion> {
        let record = self.record.as_ref()?;
        let is_final = matches!(self.own_upgrade(record)?.stage, UpgradeStage::Converting { .. });
        let result = match self.attempt_in(record) {
            Some(attempt) => attempt.result.clone().filter(|_| self.to_save.is_none())?,
            // An earlier process has begun the conversion. Writes must not wait for the operator's timeout.
            None if is_final && (!self.is_consistent() || self.is_converted()) => {
                Err(format!("{} has restarted", self.me.name))
            }
            None => return None,
        };
        Some(Conversion { term: record.term, result })
    }
}
