//! Keeps a session's layout up with splits, and with the followers that are fit.

use std::sync::Arc;

use super::Session;
use super::connections::{Held, Pin};
use crate::postgres::error::Result;
use crate::postgres::server::lost;
use crate::postgres::{Layout, Shard};

impl Session {
    pub(super) fn refresh_layout(&mut self) -> Result {
        self.layout = self.router.layout()?;
        if self.identity.reads_followers {
            self.layout =
                self.keeping_held(self.router.followers.layout(&self.layout, self.registration.key.1 as usize));
        }
        self.planning.reset();
        Ok(())
    }

    /// A transaction stays on the servers on which it has begun, also when other followers would be chosen now.
    fn keeping_held(&self, layout: Arc<Layout>) -> Arc<Layout> {
        if self.held.is_empty() {
            return layout;
        }
        let own = |shard: &Shard| self.held.iter().map(|held| &held.lease.shard).find(|it| it.name == shard.name);
        let kept = Layout::new(layout.shards.iter().map(|shard| own(shard).unwrap_or(shard).clone()).collect());
        kept.outdate();
        kept
    }

    /// After a statement has found a shard split, or a follower unfit. A transaction that has nothing there but its
    /// settings goes on elsewhere.
    pub(super) fn follow_move(&mut self) -> Result {
        let is_unfit = |held: &Held| held.lease.shard.leader.is_some() && !held.lease.shard.gate.is_open();
        while let Some(place) = self.held.iter().position(is_unfit) {
            let held = self.held.remove(place);
            let has_portal =
                self.extended.shards().chain(self.cursors.values().flatten()).any(|shard| held.is_on(shard));
            if self.transaction.has_snapshot || has_portal || held.pin != Pin::default() || held.lease.owes_replies() {
                return Err(lost(&held.lease.backend.shard));
            }
            self.current = self.current.filter(|it| *it != place).map(|it| it - usize::from(it > place));
        }
        self.refresh_layout()
    }
}
