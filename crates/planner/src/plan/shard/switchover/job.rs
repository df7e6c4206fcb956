//! The Job that takes part in a switchover. It runs once: nobody knows what a second run of it would do.

use api::parts::{SwitchoverJob, SwitchoverJobs};
use api::{Explanation, Object, Reason, names};
use protocol::access::TlsMode;
use protocol::{Handover, digest};

use super::{Request, ShardState, open_requests};
use crate::observe::{Job, Switchover};
use crate::plan::{Pass, jobs};
use crate::render::job::{JobTablet, Login, TlsLogin};
use crate::render::{self, rehearsal};

pub enum JobStage {
    AwaitingFence,
    Due(Object),
    Running(String),
    Failed(Explanation),
    /// It has succeeded, or the shard has none.
    Done,
}

fn job_name(request: &Switchover) -> String {
    names::run(&request.name().replace('.', "-"), &digest(&request.uid()))
}

impl<'a> ShardState<'a, '_> {
    pub fn jobs(&self) -> &'a SwitchoverJobs {
        let own = self.spec.tablets.switchover.as_ref().filter(|jobs| **jobs != SwitchoverJobs::default());
        own.unwrap_or(&self.engine.switchover)
    }

    /// Whether one of the two tablets has still not stopped, although every lease has run out.
    pub fn is_abandoned(&self, handover: &Handover) -> bool {
        !are_fenced(self, handover) && self.reports().any(|(_, report)| report.waited)
    }
}

/// The Job for a request, and whether it is given a candidate.
fn action<'a>(shard: &ShardState<'a, '_>, request: &Switchover) -> Option<(&'a SwitchoverJob, bool)> {
    let SwitchoverJobs { with_candidate, without_candidate } = shard.jobs();
    match (request.candidate, without_candidate) {
        (None, Some(job)) => Some((job, false)),
        _ => with_candidate.as_ref().map(|job| (job, true)),
    }
}

/// How the request's Job ended, if it has. A request that needs no Job counts as a success.
pub fn job_outcome(
    shard: &ShardState,
    pass: &mut Pass,
    request: &Switchover,
    handover: &Handover,
) -> Option<Result<(), String>> {
    if action(shard, request).is_none() {
        return Some(Ok(()));
    }
    let name = job_name(request);
    match pass.owned::<Job>(&name) {
        Some(job) => jobs::outcome(pass, &job).map(|outcome| outcome.map_err(|failure| failure.message)),
        None => handover.job_seen.then(|| Err(format!("Job {name} was deleted before it ended"))),
    }
}

pub fn job_stage(shard: &ShardState, pass: &mut Pass, request: &Request, handover: &Handover) -> JobStage {
    match job_outcome(shard, pass, &request.view, handover) {
        Some(Ok(())) => return JobStage::Done,
        Some(Err(message)) => return JobStage::Failed(Reason::JobFailed.because(message)),
        None => {}
    }
    let name = job_name(&request.view);
    if let Some(job) = pass.owned::<Job>(&name) {
        // The shard may have no leader until the Job ends, so one that cannot start fails at once.
        return match jobs::problem(pass, &job) {
            Some(problem) if problem.why.reason == Reason::Refused => JobStage::Failed(problem.why),
            _ => JobStage::Running(name),
        };
    }
    // A replication engine's Job runs in the fenced term, once both tablets have stopped and reported their positions.
    let is_due = if shard.is_consensus() { shard.record.term == handover.term } else { are_fenced(shard, handover) };
    if is_due && let Some(job) = render_job(shard, pass, &name, request, handover) {
        JobStage::Due(job)
    } else if shard.record.leader().is_some() && shard.record.term > handover.term {
        JobStage::Failed(Reason::Superseded.because("an election came before the Job could start"))
    } else {
        JobStage::AwaitingFence
    }
}

/// Why the API server would refuse the Job or its pod. The dry run happens while the leader still takes writes.
pub fn dry_run_job(shard: &ShardState, pass: &mut Pass, request: &Request, handover: &Handover) -> Option<Explanation> {
    let job = render_job(shard, pass, &job_name(&request.view), request, handover)?;
    let why = pass.dry_run([rehearsal::children(&job), vec![job]].concat())?;
    Some(Reason::Refused.because(format!("its Job would be refused: {why}")))
}

/// `None` while one of the two tablets has no pod or no report.
fn render_job(shard: &ShardState, pass: &Pass, name: &str, request: &Request, handover: &Handover) -> Option<Object> {
    let job_tablet = |name: &str| {
        let tablet = shard.tablet(name)?;
        let report = tablet.report.as_ref()?;
        let member_id = report.member_id.as_deref().unwrap_or_default();
        Some(JobTablet { pod: tablet.pod?.object, address: &report.address, member_id })
    };
    let (leader, candidate) = (job_tablet(&handover.from)?, job_tablet(&handover.to)?);
    let (action, takes_candidate) = action(shard, &request.view)?;
    let secret =
        request.credentials.connection_secret.clone().unwrap_or_else(|| names::credentials(shard.owner.name()));
    let candidate = takes_candidate.then_some(&candidate);
    let tls = TlsLogin { group: shard.group(), port: shard.engine.tls_port() };
    let has_tls = shard.access.client_mode(shard.wanted_tls()) != TlsMode::Off;
    let login = Login { secret: &secret, tls: has_tls.then_some(tls) };
    let mut template =
        render::job::switchover_with_login(&shard.owner, action, &leader, candidate, &shard.spec.pod_defaults, &login);
    if let Some(engine) = &shard.engine.definition {
        render::job::add_scripts(&mut template, &engine.scripts);
    }
    Some(pass.platform().fit(render::job::job(&shard.owner, name, &template, request.spec.timeout, 0)))
}

fn are_fenced(shard: &ShardState, handover: &Handover) -> bool {
    [&handover.from, &handover.to].into_iter().all(|name| {
        let report = shard.tablet(name).and_then(|tablet| tablet.report.as_ref());
        report.is_some_and(|report| report.term == shard.record.term && report.position.is_some())
    })
}

/// Stops Jobs whose request has ended or gone, and leaves finished ones to their TTL.
pub fn clean_up_switchover_jobs(pass: &mut Pass) {
    let awaited: Vec<String> = open_requests(pass).iter().map(job_name).collect();
    jobs::clean_up_except(pass, |name| awaited.iter().any(|awaited| awaited == name));
}
