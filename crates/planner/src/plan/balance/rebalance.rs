//! The rebalance state machine: runs a Rebalance a few steps at a time, and plans each batch from the live layout.

use api::rebalance::{BalanceStep, RebalanceSpec, RebalanceStatus};
use api::{Explanation, Phase, Reason};
use protocol::Duration;

use super::survey::survey_in;
use super::{Layout, Shift, Survey, plan_leaders, plan_replicas};
use crate::observe::{self, Cluster, Rebalance, Shard};
use crate::plan::{Pass, requests, status};

const DEFAULT_TIMEOUT: Duration = Duration::seconds(3600);

enum RebalanceState {
    /// Past its timeout, while this shard still has our `move` annotation.
    Undoing {
        shard: String,
    },
    TimedOut,
    UnknownCluster(String),
    /// An earlier Rebalance may change the same shards.
    Queued {
        behind: String,
    },
    /// The last batch is not done on this shard.
    Waiting {
        shard: String,
    },
    /// No step is under way. The next batch begins, or the request ends if there is none.
    Planning(Survey),
}

pub(super) struct RebalanceRun<'a, 'w> {
    pub pass: &'a mut Pass<'w>,
    pub request: Rebalance<'w>,
    pub spec: RebalanceSpec,
    pub status: RebalanceStatus,
    pub shards: &'a [Shard<'w>],
}

pub fn plan<'w>(pass: &mut Pass<'w>, request: Rebalance<'w>) {
    if !request.is_open() {
        return requests::remember_end(pass, &request, request.phase);
    }
    let ((phase, why), mut status) = match observe::spec(&request) {
        Ok(spec) => {
            let shards = &pass.all();
            let mut run = RebalanceRun { pass, request, spec, status: request.status(), shards };
            (run.advance(), run.status)
        }
        Err(invalid) => ((Phase::Failed, Reason::InvalidSpec.because(invalid.to_string())), request.status()),
    };
    let steps = || status.moves.iter().chain(&status.switchovers);
    status.progress = format!("{}/{}", steps().filter(|step| step.phase.is_finished()).count(), steps().count());
    let finished_at = phase.is_finished().then(|| crate::render::status::stamp(pass.now));
    let status = RebalanceStatus { phase, message: why.message.clone(), finished_at, ..status };
    status::publish_request(pass, &request, phase, &why, &status);
}

impl RebalanceRun<'_, '_> {
    /// Also copies the progress of the steps into the status.
    fn state(&mut self) -> RebalanceState {
        if self.pass.elapsed(self.request.created(), self.timeout().0) {
            let moving = self.shards.iter().find(|shard| self.own_move(shard).is_some());
            return moving
                .map_or(RebalanceState::TimedOut, |shard| RebalanceState::Undoing { shard: shard.name().into() });
        }
        if let Some(cluster) = self.request.cluster.filter(|name| self.pass.get::<Cluster>(name).is_none()) {
            return RebalanceState::UnknownCluster(cluster.into());
        }
        if let Some(behind) = self.earlier_request() {
            return RebalanceState::Queued { behind };
        }
        let survey = survey_in(self.pass, &self.spec, self.shards.iter());
        if self.status.before.is_empty() {
            self.status.before = survey.layout.counts();
        }
        let (moving, switching) = (self.track_moves(), self.track_switchovers(&survey.skipped));
        match moving.or(switching) {
            Some(shard) => RebalanceState::Waiting { shard },
            None => RebalanceState::Planning(survey),
        }
    }

    fn advance(&mut self) -> (Phase, Explanation) {
        match self.state() {
            RebalanceState::Undoing { shard } => {
                self.withdraw_moves();
                let message = format!("past its timeout; waiting for {shard} to take in that its move is withdrawn");
                (Phase::Running, Reason::Undoing.because(message))
            }
            RebalanceState::TimedOut => {
                self.withdraw_moves();
                let message = format!("not done within {}; moves that were under way are undone", self.timeout());
                (Phase::Failed, Reason::TimedOut.because(message))
            }
            RebalanceState::UnknownCluster(name) => (
                Phase::Failed,
                Reason::UnknownCluster.because(format!("spec.cluster: there is no Cluster named {name}")),
            ),
            RebalanceState::Queued { behind } => {
                (Phase::Pending, Reason::Queued.because(format!("waiting for Rebalance {behind}")))
            }
            RebalanceState::Waiting { shard } => {
                self.clear_finished_moves();
                (Phase::Running, Reason::Balancing.because(format!("waiting for {shard}")))
            }
            RebalanceState::Planning(survey) => match self.start_batch(survey) {
                0 => self.result(),
                started => (Phase::Running, Reason::Balancing.because(format!("changing {started} shards"))),
            },
        }
    }

    fn timeout(&self) -> Duration {
        self.spec.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    /// Running requests come first, then the oldest.
    fn earlier_request(&mut self) -> Option<String> {
        if self.spec.dry_run {
            return None;
        }
        let rank =
            |request: &Rebalance| (request.phase != Phase::Running, request.created(), request.name().to_owned());
        let overlaps =
            |other: &Rebalance| other.cluster.zip(self.request.cluster).is_none_or(|(theirs, ours)| theirs == ours);
        let all = self.pass.all::<Rebalance>();
        let others = all.iter().filter(|other| other.is_open() && !other.is_dry_run && overlaps(other));
        others.map(rank).filter(|other| *other < rank(&self.request)).min().map(|(.., name)| name)
    }

    fn failed_steps(&self) -> impl Iterator<Item = &BalanceStep> {
        self.status.moves.iter().chain(&self.status.switchovers).filter(|step| step.phase == Phase::Failed)
    }

    /// Plans all that is left, and starts the first few steps. Returns how many.
    fn start_batch(&mut self, Survey { mut layout, skipped, .. }: Survey) -> usize {
        self.avoid_failures(&mut layout);
        let moves = if self.spec.move_replicas { plan_replicas(&layout) } else { Vec::new() };
        layout.relocate(&moves);
        let switchovers = plan_leaders(&layout);
        layout.switch(&switchovers);
        self.status.after = layout.counts();
        self.status.skipped = skipped;

        let (moves, switchovers) = (describe(&layout, &moves), describe(&layout, &switchovers));
        let started = if self.spec.dry_run { 0 } else { self.start_steps(&moves, &switchovers) };
        for (steps, planned) in [(&mut self.status.moves, moves), (&mut self.status.switchovers, switchovers)] {
            steps.retain(|step| step.phase != Phase::Pending);
            steps.extend(planned);
        }
        started
    }

    /// A shard is left alone after one failure, so every request ends. A node is avoided after two.
    fn avoid_failures(&self, layout: &mut Layout) {
        let failures_on =
            |node: &str| self.status.moves.iter().filter(|step| step.phase == Phase::Failed && step.to == node).count();
        let bad_nodes: Vec<usize> =
            (0..layout.nodes.len()).filter(|node| failures_on(&layout.nodes[*node].name) > 1).collect();
        for shard in &mut layout.shards {
            shard.fixed |= self.failed_steps().any(|step| step.shard == shard.name);
            for tablet in &mut shard.tablets {
                tablet.barred.extend(&bad_nodes);
            }
        }
    }

    fn result(&self) -> (Phase, Explanation) {
        if let Some(step) = self.failed_steps().next() {
            let message = format!("{} steps failed; {}: {}", self.failed_steps().count(), step.shard, step.message);
            return (Phase::Failed, Reason::StepFailed.because(message));
        }
        let mut total = format!("{} moves and {} switchovers", self.status.moves.len(), self.status.switchovers.len());
        if let Some(first) = self.status.skipped.keys().next() {
            total += &format!("; {} shards were skipped, such as {first}", self.status.skipped.len());
        }
        if self.spec.dry_run {
            (Phase::Succeeded, Reason::Planned.because(format!("it would take {total}")))
        } else {
            (Phase::Succeeded, Reason::Balanced.because(format!("balanced after {total}")))
        }
    }
}

fn describe(layout: &Layout, shifts: &[Shift]) -> Vec<BalanceStep> {
    let step = |shift: &Shift| {
        let (shard, [from, to]) =
            (&layout.shards[shift.shard], [shift.from, shift.to].map(|node| layout.nodes[node].name.clone()));
        BalanceStep {
            shard: shard.name.clone(),
            tablet: shard.tablets[shift.tablet].name.clone(),
            from,
            to,
            ..BalanceStep::default()
        }
    };
    shifts.iter().map(step).collect()
}
