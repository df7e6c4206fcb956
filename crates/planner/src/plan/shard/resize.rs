//! New pods for volumes whose file system grows only when it is mounted again.
//!
//! A volume that grows online says `FileSystemResizePending` too, until the kubelet next looks at its pod. So only a
//! wait that lasts calls for a restart, and in a Cluster that restart is an update.

use std::time::Duration;

use jiff::Timestamp;
use protocol::{Cause, Time};

use super::ShardState;
use super::tablets::Tablet;
use crate::plan::Pass;

/// The kubelet looks at each pod about once a minute.
const ONLINE_RESIZE: Duration = Duration::from_secs(300);

impl Tablet<'_> {
    /// Since when the volume has waited for a remount, unless the pod was created later.
    fn awaits_resize(&self) -> Option<Timestamp> {
        self.claim?
            .resize_pending
            .filter(|since| self.is_desired() && self.pod.is_some_and(|pod| *since > pod.created()))
    }
}

impl ShardState<'_, '_> {
    fn has_lasted(&self, since: Timestamp) -> bool {
        self.now.duration_since(since).try_into().is_ok_and(|wait: Duration| wait >= ONLINE_RESIZE)
    }

    /// Once any wait has lasted, the time that a Cluster has to allow. It is the latest wait, so one update covers all.
    pub fn wanted_resize_restart(&self) -> Option<Time> {
        let waits = || self.tablets.iter().filter_map(Tablet::awaits_resize);
        waits().max().filter(|_| waits().any(|since| self.has_lasted(since))).map(Time)
    }

    /// A tablet whose volume is full serves nobody, so it restarts without waiting.
    pub fn restarts_for_resize(&self, tablet: &Tablet) -> bool {
        let Some(since) = tablet.awaits_resize() else { return false };
        let is_full = tablet.fault().is_some_and(|fault| fault.cause == Cause::DiskFull);
        let is_allowed = self.subject.owner().is_none() || self.spec.resize_restart >= Some(Time(since));
        is_full || (is_allowed && self.has_lasted(since))
    }
}

pub fn wake_for_resizes(shard: &ShardState, pass: &mut Pass) {
    for since in shard.tablets.iter().filter_map(Tablet::awaits_resize) {
        pass.elapsed(since, ONLINE_RESIZE);
    }
}
