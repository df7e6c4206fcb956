//! The archive update state machine: brings the schema of a scheduler's operations archive up to date.
//!
//! The migration itself is an init job, which runs again when its template or `version` changes. In a Cluster, the
//! update in `cluster::update` decides when a new version reaches the Scheduler.

use api::ConditionType::{ArchiveMigrated, ArchivePrepared, ArchiveRecorded};
use api::{Component, Condition, Object, State};

use crate::observe::Activity;
use crate::plan::Pass;
use crate::plan::jobs::{self, History, JobState};
use crate::plan::status::PartStatus;

#[derive(Clone, Copy)]
pub enum ArchiveState {
    /// The migration waits for the parts that it depends on, or for the old scheduler's pods to stop.
    Preparing,
    /// Its Job is being made, or runs.
    Migrating,
    /// It ran and failed. Whatever depends on the archive stays at the old version, or stopped.
    Failed,
    /// It succeeded for the present version, and the record says so.
    Recorded,
}

impl ArchiveState {
    fn observe(job: &JobState, history: &History) -> Self {
        match job {
            // A recorded attempt stays `Migrating`, even if it is blocked now.
            JobState::Blocked if history.running().is_none() => Self::Preparing,
            JobState::Blocked | JobState::Due | JobState::Running { .. } | JobState::Deleted { .. } => Self::Migrating,
            JobState::Failed(_) => Self::Failed,
            JobState::Completed => Self::Recorded,
        }
    }

    /// As a Cluster sees it, from the archive's component.
    pub fn reported(component: &Component, activity: Activity) -> Self {
        match (component.state, activity) {
            (State::Ready, _) => Self::Recorded,
            (State::Failed, _) => Self::Failed,
            (_, Activity::RunningJob) => Self::Migrating,
            _ => Self::Preparing,
        }
    }

    pub fn conditions(self, component: &Component) -> Vec<Condition> {
        let reached: &[_] = match self {
            Self::Preparing => &[],
            Self::Migrating | Self::Failed => &[ArchivePrepared],
            // The Job's outcome and the record are written together.
            Self::Recorded => &[ArchivePrepared, ArchiveMigrated, ArchiveRecorded],
        };
        let stages = [ArchivePrepared, ArchiveMigrated, ArchiveRecorded];
        stages.map(|stage| Condition::explained(stage, reached.contains(&stage), component.explanation())).into()
    }
}

pub fn update(
    pass: &mut Pass,
    subject: &Object,
    history: &mut History,
    migration: jobs::Wanted,
) -> (PartStatus, Vec<Condition>) {
    let job = JobState::observe(pass, subject, history, &migration);
    let state = ArchiveState::observe(&job, history);
    let status = job.act(pass, subject, history, migration);
    let conditions = state.conditions(&status.component);
    (status, conditions)
}
