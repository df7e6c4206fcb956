//! A Rebalance's steps, which Shards carry out. A move is asked for by an annotation, a switchover by a Switchover.

use std::collections::BTreeMap;
use std::time::Duration;

use api::rebalance::BalanceStep;
use api::{Phase, keys, names};
use protocol::digest;

use super::rebalance::RebalanceRun;
use crate::observe::{Shard, Switchover};
use crate::plan::Step;
use crate::render::{self, Owner, patch};

const DEFAULT_CONCURRENCY: u16 = 2;
/// How long after its switchover a shard is waited for, before it counts as unhealthy.
const RECOVERY: Duration = Duration::from_secs(60);

impl RebalanceRun<'_, '_> {
    /// Starts the next few steps, one to a shard, and returns how many. Every move comes before any switchover.
    pub(super) fn start_steps(&mut self, moves: &[BalanceStep], switchovers: &[BalanceStep]) -> usize {
        let limit = self.spec.concurrency.unwrap_or(DEFAULT_CONCURRENCY).into();
        let mut started = Vec::new();
        for step in if moves.is_empty() { switchovers } else { moves } {
            if started.len() >= limit || started.contains(&&step.shard) {
                continue;
            }
            let Some(shard) = self.shards.iter().find(|shard| shard.name() == step.shard) else { continue };
            if moves.is_empty() {
                self.start_switchover(shard, step);
            } else {
                let request = format!("{}/{}/{}", step.tablet, step.to, self.request.uid());
                self.pass.patch(shard, patch::annotation(keys::MOVE, Some(&request)));
            }
            started.push(&step.shard);
        }
        started.len()
    }

    fn start_switchover(&mut self, shard: &Shard, step: &BalanceStep) {
        // One name for each term, so that a stale cache cannot ask twice.
        let term = Some(shard.status.term).filter(|term| *term > 0);
        let name =
            names::run(&self.request.name().replace('.', "-"), &digest(&(self.request.uid(), &step.shard, term)));
        let (owner, leader) = (Owner::of(&self.request), shard.status.leader.as_deref());
        let mut request = render::resources::switchover(&owner, &name, &step.shard, leader, Some(&step.tablet));
        render::annotate(&mut request, keys::STEP, Some(&protocol::json(step).to_string()));
        self.pass.push(Step::Create(request));
    }

    /// The shard's `move` annotation, if this Rebalance set it.
    pub(super) fn own_move<'s>(&self, shard: &'s Shard) -> Option<&'s str> {
        shard.annotation(keys::MOVE).filter(|request| request.ends_with(self.request.uid()))
    }

    /// What the shard says of this Rebalance's move, once it has taken it up.
    fn reported_move(&self, shard: &Shard) -> Option<BalanceStep> {
        let report = shard.status.last_move.clone().filter(|last| self.own_move(shard) == Some(&last.request))?;
        Some(BalanceStep {
            shard: shard.name().into(),
            tablet: report.tablet,
            from: report.from,
            to: report.to,
            phase: report.phase,
            message: report.message,
        })
    }

    /// Copies the shards' reports of moves into the status. Returns a shard that is not done.
    pub(super) fn track_moves(&mut self) -> Option<String> {
        for step in &mut self.status.moves {
            if step.phase == Phase::Running && self.shards.iter().all(|shard| shard.name() != step.shard) {
                step.phase = Phase::Failed;
                step.message = "the Shard is gone".into();
            }
        }
        for shard in self.shards {
            let Some(step) = self.reported_move(shard) else { continue };
            match self.status.moves.iter_mut().find(|known| known.shard == step.shard && known.tablet == step.tablet) {
                Some(known) => *known = step,
                None => self.status.moves.push(step),
            }
        }
        self.shards.iter().rfind(|shard| self.own_move(shard).is_some()).map(|shard| shard.name().into())
    }

    /// Removes the annotation of each move whose result is in the stored status.
    pub(super) fn clear_finished_moves(&mut self) {
        let stored = self.request.status().moves;
        for shard in self.shards {
            if self.reported_move(shard).is_some_and(|step| step.phase.is_finished() && stored.contains(&step)) {
                self.pass.patch(shard, patch::annotation(keys::MOVE, None));
            }
        }
    }

    pub(super) fn withdraw_moves(&mut self) {
        for step in self.status.moves.iter_mut().filter(|step| step.phase == Phase::Running) {
            step.phase = Phase::Failed;
            step.message = "withdrawn at the timeout".into();
        }
        for shard in self.shards {
            if self.own_move(shard).is_some() {
                self.pass.patch(shard, patch::annotation(keys::MOVE, None));
            }
        }
    }

    /// Copies the Switchovers' results into the status. Returns a shard that is not done.
    pub(super) fn track_switchovers(&mut self, skipped: &BTreeMap<String, String>) -> Option<String> {
        let mut requests: Vec<Switchover> = self.pass.related();
        requests.sort_by_key(|request| request.created());
        let (mut steps, mut busy) = (Vec::new(), None);
        for request in requests {
            let step = request.annotation(keys::STEP).and_then(|step| serde_json::from_str::<BalanceStep>(step).ok());
            let Some(mut step) = step else { continue };
            let is_busy = match request.phase {
                Phase::Pending | Phase::Running => {
                    step.phase = Phase::Running;
                    true
                }
                Phase::Succeeded => {
                    step.phase = Phase::Succeeded;
                    !self.has_recovered(&step.shard, &request, skipped)
                        && !self.pass.elapsed(request.finished_at.unwrap_or_default(), RECOVERY)
                }
                Phase::Failed => {
                    step.phase = Phase::Failed;
                    step.message = request.message.unwrap_or_default().into();
                    false
                }
            };
            if is_busy {
                busy = Some(step.shard.clone());
            }
            steps.push(step);
        }
        let planned = &mut self.status.switchovers;
        planned
            .retain(|planned| planned.phase == Phase::Pending && steps.iter().all(|step| step.shard != planned.shard));
        planned.splice(0..0, steps);
        busy
    }

    /// The next batch has to be planned with the new leader, on a shard that is healthy again.
    fn has_recovered(&self, name: &str, request: &Switchover, skipped: &BTreeMap<String, String>) -> bool {
        let shows_new_leader =
            |shard: &Shard| shard.is_healthy && shard.status.leader.as_deref() != request.annotation(keys::FROM);
        // Under a cool-down, every shard that has just switched is skipped.
        let is_unsettled = self.spec.cool_down.is_none() && skipped.contains_key(name);
        !is_unsettled && self.shards.iter().any(|shard| shard.name() == name && shows_new_leader(shard))
    }
}
