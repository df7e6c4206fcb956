//! The understudy's part in a major upgrade. [`Action::Initialize`] makes the new version's first data from its copy.

use protocol::{
    record::ShardRecord,
    upgrade::{Conversion, Stage, Upgrade},
};

use super::{Action, AgentState, Contents, Disk};

/// The conversion that this incarnation has begun.
#[derive(Clone, Debug)]
pub(super) struct Attempt {
    term: u64,
    result: Option<Result<String, String>>,
}

impl AgentState {
    pub(super) fn own_upgrade<'r>(&self, record: &'r ShardRecord) -> Option<&'r Upgrade> {
        record.upgrade.as_deref().filter(|upgrade| upgrade.tablet == self.me.name && upgrade.stage != Stage::Regrowing)
    }

    /// The other tablet whose conversion the shard's writes are waiting for.
    pub(super) fn awaited_converter<'r>(&self, record: &'r ShardRecord) -> Option<&'r String> {
        let upgrade = record.upgrade.as_deref().filter(|upgrade| upgrade.tablet != self.me.name)?;
        (record.is_cutting_over() && record.leader().is_none()).then_some(&upgrade.tablet)
    }

    fn attempt_in(&self, record: &ShardRecord) -> Option<&Attempt> {
        self.attempt.as_ref().filter(|attempt| attempt.term == record.term)
    }

    /// Every copy of a leader's data has that leader's history.
    fn is_converted(&self) -> bool {
        self.is_whole() && self.disk.lineage.is_empty()
    }

    /// Whether it has other things to do than following.
    pub(super) fn is_converting(&self, record: &ShardRecord) -> bool {
        match self.own_upgrade(record).map(|upgrade| &upgrade.stage) {
            Some(Stage::Rehearsing | Stage::Converting { .. }) => self.is_whole() || self.attempt_in(record).is_some(),
            Some(_) => self.is_converted(),
            None => false,
        }
    }

    pub(super) fn convert(&mut self, record: &ShardRecord) -> Option<Action> {
        // From here on a crash leaves nothing that could be taken for a copy.
        let scratch = self.save(Disk { contents: Contents::Scratch, ..self.disk.clone() });
        let (stage, attempt) = (&self.own_upgrade(record)?.stage, self.attempt_in(record));
        match (stage, attempt) {
            (Stage::Rehearsing | Stage::Converting { .. }, Some(Attempt { result: Some(_), .. })) => None,
            (Stage::Rehearsing | Stage::Converting { .. }, Some(_)) if !self.is_whole() => Some(Action::Initialize),
            // An earlier incarnation may have reported it, and then it is about to be the shard's only data.
            (Stage::Converting { .. }, _) if self.is_converted() => None,
            _ if self.is_converted() => scratch,
            _ => self.measure().or_else(|| {
                self.attempt = Some(Attempt { term: record.term, result: None });
                scratch
            }),
        }
    }

    pub(super) fn end_conversion(&mut self, error: Option<&String>) {
        if let Some(attempt) = &mut self.attempt {
            attempt.result = Some(error.map_or_else(|| Ok(self.findings.clone()), |error| Err(error.clone())));
            // With the old version's position, the operator would have it lead before it has taken its new identity.
            self.measured = None;
        }
    }

    pub(super) fn conversion_report(&self, record: &ShardRecord) -> Option<Conversion> {
        let Attempt { term, result } = self.own_upgrade(record).and(self.attempt_in(record))?.clone();
        Some(Conversion { term, result: result.filter(|_| self.to_save.is_none())? })
    }
}
