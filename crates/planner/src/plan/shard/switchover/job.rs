//! The Job that takes part in a switchover. It runs once: nobody knows what a second run of it would do.

use api::{
    names,
    object::Object,
    parts::{SwitchoverJob, SwitchoverJobs},
    reason::{Explanation, Reason},
};
use protocol::{access::TlsMode, digest, lock::Transfer};

use super::{Planner, Request, requests};
use crate::{
    observe::{Job, Switchover},
    plan::jobs,
    render::{
        self,
        job::{Login, Party, TlsLogin},
        rehearsal,
    },
};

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

impl<'a> Planner<'a, '_> {
    pub fn jobs(&self) -> &'a SwitchoverJobs {
        let own = self.spec.tablets.switchover.as_ref().filter(|jobs| **jobs != SwitchoverJobs::default());
        own.unwrap_or(&self.engine.switchover)
    }

    /// The Job for a request, and whether it is given a candidate.
    fn action(&self, request: &Switchover) -> Option<(&'a SwitchoverJob, bool)> {
        let SwitchoverJobs { with_candidate, without_candidate } = self.jobs();
        match (request.candidate, without_candidate) {
            (None, Some(job)) => Some((job, false)),
            _ => with_candidate.as_ref().map(|job| (job, true)),
        }
    }

    /// How the request's Job ended, if it has. A request that needs none has succeeded at it.
    pub fn job_outcome(&mut self, request: &Switchover, transfer: &Transfer) -> Option<Result<(), String>> {
        if self.action(request).is_none() {
            return Some(Ok(()));
        }
        let name = job_name(request);
        match self.pass.owned::<Job>(&name) {
            Some(job) => jobs::outcome(self.pass, &job).map(|outcome| outcome.map_err(|failure| failure.message)),
            None => transfer.job_seen.then(|| Err(format!("Job {name} was deleted before it ended"))),
        }
    }

    pub fn job_stage(&mut self, request: &Request, transfer: &Transfer) -> JobStage {
        match self.job_outcome(&request.view, transfer) {
            Some(Ok(())) => return JobStage::Done,
            Some(Err(message)) => return JobStage::Failed(Reason::JobFailed.because(message)),
            None => {}
        }
        let name = job_name(&request.view);
        if let Some(job) = self.pass.owned::<Job>(&name) {
            // The shard may have no leader until the Job ends, so one that cannot start fails at once.
            return match jobs::trouble(self.pass, &job) {
                Some(trouble) if trouble.why.reason == Reason::Refused => JobStage::Failed(trouble.why),
                _ => JobStage::Running(name),
            };
        }
        // A replication engine's Job runs in the fenced term, once both tablets have stopped and measured their logs.
        let is_due = if self.is_consensus() { self.record.term == transfer.term } else { self.are_fenced(transfer) };
        if is_due && let Some(job) = self.render_job(&name, request, transfer) {
            JobStage::Due(job)
        } else if self.record.leader().is_some() && self.record.term > transfer.term {
            JobStage::Failed(Reason::Superseded.because("an election came before the Job could start"))
        } else {
            JobStage::AwaitingFence
        }
    }

    /// What the API server would say against the Job or its pod, asked while the leader still takes writes.
    pub fn rehearse_job(&mut self, request: &Request, transfer: &Transfer) -> Option<Explanation> {
        let job = self.render_job(&job_name(&request.view), request, transfer)?;
        let why = self.pass.rehearse([rehearsal::children(&job), vec![job]].concat())?;
        Some(Reason::Refused.because(format!("its Job would be refused: {why}")))
    }

    /// Nothing while one of the two tablets has no pod or no report.
    fn render_job(&self, name: &str, request: &Request, transfer: &Transfer) -> Option<Object> {
        let party = |name: &str| {
            let tablet = self.tablet(name)?;
            let report = tablet.report.as_ref()?;
            let member_id = report.member_id.as_deref().unwrap_or_default();
            Some(Party { pod: tablet.pod?.object, address: &report.address, member_id })
        };
        let (leader, candidate) = (party(&transfer.from)?, party(&transfer.to)?);
        let (action, takes_candidate) = self.action(&request.view)?;
        let secret =
            request.credentials.connection_secret.clone().unwrap_or_else(|| names::credentials(self.owner.name()));
        let candidate = takes_candidate.then_some(&candidate);
        let tls = TlsLogin { group: self.group(), port: self.engine.tls_port() };
        let has_tls = self.access.client_mode(self.wanted_tls()) != TlsMode::Off;
        let login = Login { secret: &secret, tls: has_tls.then_some(tls) };
        let mut template = render::job::switchover_with_login(
            &self.owner,
            action,
            &leader,
            candidate,
            &self.spec.pod_defaults,
            &login,
        );
        if let Some(engine) = &self.engine.definition {
            render::job::add_scripts(&mut template, &engine.scripts);
        }
        Some(self.pass.platform().fit(render::job::job(&self.owner, name, &template, request.spec.timeout, 0)))
    }

    fn are_fenced(&self, transfer: &Transfer) -> bool {
        [&transfer.from, &transfer.to].into_iter().all(|name| {
            let report = self.tablet(name).and_then(|tablet| tablet.report.as_ref());
            report.is_some_and(|report| report.term == self.record.term && report.position.is_some())
        })
    }

    /// Whether one of the two tablets has still not stopped, although every lease has run out.
    pub fn is_abandoned(&self, transfer: &Transfer) -> bool {
        !self.are_fenced(transfer) && self.reports().any(|(_, report)| report.waited)
    }

    /// Stops Jobs whose request has ended or gone, and leaves finished ones to their TTL.
    pub fn clean_up_switchover_jobs(&mut self) {
        let awaited: Vec<String> = requests::open(self.pass).iter().map(job_name).collect();
        jobs::clean_up_except(self.pass, |name| awaited.iter().any(|awaited| awaited == name));
    }
}
