//! A resource's record: the ConfigMap in which its planner stores decisions, by compare-and-swap, before it acts.

use std::collections::BTreeMap;

use api::parts::Retention;
use api::{Object, Reason, names};
use jiff::Timestamp;
use protocol::packing;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::status::Stall;
use super::{Pass, Step, drift};
use crate::observe::ConfigMap;
use crate::render::{self, Owner, patch};

/// The key with the [`SpecVersion`] that the record was written for.
const SPEC_KEY: &str = "spec";

/// A resource's UID, creation time and generation.
type SpecVersion = (String, Timestamp, i64);

impl<'w> Pass<'w> {
    pub fn record_map(&mut self) -> Option<ConfigMap<'w>> {
        self.owned(&names::record(self.subject.kind.name(), &self.subject.name))
    }

    /// One key of the subject's record.
    pub fn recorded<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, Stall> {
        let Some(map) = self.record_map() else { return Ok(None) };
        map.decode(key).map_err(|error| {
            let name = map.name();
            let message = format!("ConfigMap {name} is damaged ({error}); restore it, or delete it to have it rebuilt");
            Stall::of(Reason::RecordUnreadable, message)
        })
    }

    /// Whether the record was written for a later spec than the cache has, or for a later resource of the same name.
    /// Planning from the older spec would take decisions back.
    pub fn is_behind_record(&mut self, subject: &Object) -> bool {
        let Ok(Some((uid, created, generation))) = self.recorded::<SpecVersion>(SPEC_KEY) else { return false };
        if uid == subject.uid() { generation > subject.generation() } else { created > subject.created() }
    }

    fn spec_version(&self) -> Option<String> {
        let subject = self.world.objects.get(&self.subject)?.as_ref()?;
        let version: SpecVersion = (subject.uid().into(), subject.created(), subject.generation());
        Some(protocol::json(&version).to_string())
    }

    /// Makes sure that the record names the present spec, even if that is paused or refused.
    pub fn note_spec_in_record(&mut self) {
        if let Some(record) = self.record_map()
            && self.plan().commit.is_none()
        {
            self.set_commit(drift::patch(&record, &patch::data(SPEC_KEY, self.spec_version())));
        }
    }

    /// Writes the subject's record ahead of every step. Call it last: if any step does more than show status, even an
    /// unchanged record is written, which fails if it was stale.
    pub fn commit(&mut self, owner: &Owner, retention: Retention, entries: &[(&str, Value)]) {
        let mut data: BTreeMap<_, _> =
            entries.iter().map(|(key, value)| (key.to_string(), packing::pack(value.to_string()))).collect();
        data.extend(self.spec_version().map(|version| (SPEC_KEY.into(), version)));
        let observed = self.record_map().map(|map| map.object);
        let mut commit = drift::create_or_patch(render::resources::record(owner, retention, data), observed);
        if commit.is_none() && !self.plan().steps.iter().all(Step::is_output) {
            commit = observed.map(drift::confirm);
        }
        self.set_commit(commit);
    }
}
