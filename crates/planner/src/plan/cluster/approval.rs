//! Whether a user has approved what an update would do, and whether its window is open.

use api::keys;
use api::parts::Policy;
use jiff::Timestamp;

use super::record::Pin;
use super::{ClusterState, release};
use crate::plan::Pass;

pub struct Approval {
    /// What would be applied. It is recorded once approved, so that removing the approval does not stop the update.
    pub pin: Pin,
    /// What an approval has to name.
    pub revision: String,
    pub is_given: bool,
}

impl ClusterState<'_, '_> {
    /// An approval covers outside inputs, such as `restartOn` Secrets, as they stood when it was used. If they change
    /// later, the revision gains a suffix and needs approval again.
    pub fn approval(&self) -> Approval {
        let pin = Pin { revision: release::revision(self.spec, self.parts), inputs: self.target_inputs() };
        let earlier = || self.record.approved.iter().chain(&self.record.settled);
        let is_known = earlier().any(|other| *other == pin);
        let inputs_changed = !is_known && earlier().any(|other| other.revision == pin.revision);
        let revision = if inputs_changed { format!("{}-{}", pin.revision, pin.inputs) } else { pin.revision.clone() };
        let is_given = self.spec.update.policy == Policy::Automatic || is_known || self.is_named(&revision);
        Approval { pin, revision, is_given }
    }

    /// For a split's cut-over, which changes no release: `approval` would count its revision as approved at once.
    pub fn is_approved_by_name(&self) -> bool {
        let Approval { pin, revision, .. } = self.approval();
        self.is_named(&pin.revision) || self.is_named(&revision)
    }

    fn is_named(&self, revision: &str) -> bool {
        [self.spec.update.approved_revision.as_deref(), self.subject.annotation(keys::APPROVE)]
            .contains(&Some(revision))
    }
}

/// When `update.window` next opens. `None` while it is open, or if there is no window.
pub fn window_opens_at(cluster: &ClusterState, pass: &mut Pass) -> Option<Timestamp> {
    let time = cluster.spec.update.window.as_ref()?.closed_until(pass.now)?;
    pass.wake_by(time);
    Some(time)
}
