//! Plans for a Cluster.
//!
//! A part runs the [`Release`] that the record holds for it, which is not always what the spec says. Each pass first
//! keeps every part in line with its release. Then [`gate`] decides which parts may start, and [`update`] which may
//! move on to the spec. Those decisions are recorded before they are acted on, so the operator may die at any point.

mod access;
mod account;
mod approval;
mod backups;
mod changes;
mod completions;
mod conditions;
mod data_sets;
mod gate;
mod groups;
mod logins;
mod per_shard;
mod ranges;
mod record;
mod release;
mod repair;
mod resharding;
mod restore;
mod scheduling;
mod secret_backup;
mod secrets;
mod split;
mod stop;
mod stored_ranges;
mod update;

use std::collections::BTreeMap;

use api::{
    cluster::{ClusterSpec, ClusterStatus, Part, Parts, Run, Size},
    keys, names,
    object::{Kind, Object},
    parts::{Policy, Process, Retention, Task},
    reason::{Explanation, Reason},
    status::{Component, State},
};
use protocol::{digest, record::RECORD_KEY};
use serde_json::Value;

pub use self::release::revision;
use self::{
    groups::Shards,
    record::ClusterRecord,
    release::{Content, Release},
    scheduling::SchedulerReport,
};
use super::{
    Pass, balance, jobs, process,
    requests::{self, Standing},
    status::{self, PartStatus, Stall, Summary, root_cause},
};
use crate::{
    observe::{self, Activity, Secret},
    render::{Owner, patch},
};

struct Planner<'a, 'w> {
    pass: &'a mut Pass<'w>,
    subject: &'w Object,
    owner: Owner,
    spec: &'a ClusterSpec,
    parts: &'a Parts<'a>,
    shards: &'a Shards<'w>,
    record: ClusterRecord,
    /// What each part would run if nothing held it back.
    targets: BTreeMap<&'a str, Release>,
    /// Declared secrets, then the parts planned so far.
    components: Vec<Component>,
    activities: BTreeMap<&'a str, Activity>,
    /// Why some of the groups' users have no Secret.
    user_problems: Vec<Explanation>,
    /// The version of each group's shard map, if that is up to date.
    published: BTreeMap<String, String>,
    /// The groups whose ranges in the spec get no shards, and why.
    refused_ranges: BTreeMap<&'a str, Stall>,
}

pub(super) fn plan<'w>(pass: &mut Pass<'w>, subject: &'w Object) -> Result<Summary, Stall> {
    let spec: ClusterSpec = observe::spec_with_policy(subject, pass.platform().network_policy)?;
    if spec.paused {
        for child in pass.related_of_kind(Kind::Shard).chain(pass.related_of_kind(Kind::Scheduler)) {
            pass.patch(child, patch::paused(true));
        }
        requests::answer_all(pass, &Standing::pending(status::paused()));
        return Ok(Summary::paused(subject));
    }
    let parts = spec.validate(&mut |name, path| pass.engine(name, path))?;
    pass.platform().memory.iter().try_for_each(|memory| Size::of(&parts)?.check_against(*memory))?;
    let planner = Planner {
        record: ClusterRecord::load(pass, subject, &parts)?,
        shards: &Shards::of(pass),
        pass,
        subject,
        owner: Owner::of(subject),
        spec: &spec,
        parts: &parts,
        targets: BTreeMap::new(),
        components: Vec::new(),
        activities: BTreeMap::new(),
        user_problems: Vec::new(),
        published: BTreeMap::new(),
        refused_ranges: BTreeMap::new(),
    };
    Ok(planner.run())
}

impl<'a> Planner<'a, '_> {
    fn run(mut self) -> Summary {
        match self.recover_secrets() {
            Some(waiting) => self.components.push(waiting),
            None => self.ensure_secrets(),
        }
        self.ensure_authority();
        self.ensure_store_account();
        let held_cut_overs = self.track_ranges();
        self.note_shards_to_restore();
        self.find_targets();
        self.note_logins();
        self.run_parts();
        let mut retained_shards = self.superseded_shards();
        let mut update = self.advance_update();
        let unapproved = self.advance_splits();
        update.status = update.status.or(unapproved);

        self.pass_on_completions();
        self.store_secrets();
        self.serve_backups();
        let restore = self.serve_restores();
        let stop = self.advance_stop();
        self.resume_halted_parts();

        self.remove_leftovers();
        self.remove_unstarted_shards();
        retained_shards.extend(self.delete_retired_shards());
        retained_shards.extend(self.keep_shards_without_group());
        let is_steady = self.record.update.is_none() && !self.spec.stopped;
        if self.spec.balance.leaders == Some(Policy::Automatic) && is_steady {
            balance::request_if_uneven(self.pass, &self.owner, self.shards.owned(), self.spec.balance.cool_down);
        }

        let on_shards = self.record.shard_jobs.values().flat_map(BTreeMap::values).map(|run| &run.history);
        let running = self.record.jobs.values().chain(on_shards).filter_map(|history| history.running());
        let running: Vec<&str> = running.chain(self.record.secret_backup.job()).collect();
        jobs::clean_up_except(self.pass, |job| running.contains(&job));
        self.pass.commit(&self.owner, Retention::Retain, &[(RECORD_KEY, protocol::json(&self.record))]);

        let conditions = self.conditions(&retained_shards);
        let unprotected = self.backup_trouble().filter(|_| root_cause(&self.components).is_none());
        let wait = restore.or(stop).or(update.wait()).or(ranges::cut_over_wait(&held_cut_overs)).or(unprotected);
        let stall = self.access_failure().map(|why| Stall::of(why.reason, why.message));
        let stall = self.refused_ranges.values().next().cloned().or(stall);
        let ready = self.components.iter().filter(|component| component.is_ready()).count();
        let status = ClusterStatus {
            backup: self.backups_status(),
            held_cut_overs,
            ready_components: format!("{ready}/{}", self.components.len()),
            revision: update.revision,
            update: update.status,
            retained_shards,
            ..ClusterStatus::default()
        };
        let stall = stall.filter(|_| !self.spec.stopped);
        Summary { conditions, stall, ..Summary::new(self.components, &status) }.waiting_for(wait)
    }

    fn component(&self, name: &str) -> Option<&Component> {
        self.components.iter().find(|component| component.name == name)
    }

    fn activity(&self, name: &str) -> Activity {
        self.activities.get(name).copied().unwrap_or(Activity::Other)
    }

    fn running_job(&self) -> Option<&'a str> {
        self.activities.iter().find(|(_, activity)| **activity == Activity::RunningJob).map(|(name, _)| *name)
    }

    /// In dependency order, so that each part can look at those that it depends on.
    fn run_parts(&mut self) {
        let scheduler = self.ensure_scheduler();
        for (name, part) in self.parts.iter() {
            let PartStatus { mut component, activity } = self.run_part(name, part, &scheduler);
            if self.is_changed(name) {
                component = match component.state {
                    State::Ready => {
                        Component::of(name, State::NeedsUpdate, Reason::SpecChanged, "differs from the spec")
                    }
                    _ => Component { needs_update: true, ..component },
                };
            }
            if let Some(why) = self.reason_for_halt(name).filter(|_| component.state != State::Failed) {
                component.message = why.into();
            }
            if self.spec.stopped && component.state == State::Failed {
                // Nobody can mend it meanwhile, and a stall would hide how the stop stands.
                component.state = State::Pending;
            }
            self.components.push(Component { depends_on: self.parts.graph.dependencies(name).to_vec(), ..component });
            self.activities.insert(name, activity);
        }
        self.components.extend(scheduler.own_components());
        self.expect_placement();
    }

    fn run_part(&mut self, name: &'a str, part: &'a Part, scheduler: &SchedulerReport) -> PartStatus {
        if matches!(part, Part::Skipped) {
            let message = "skipped: there are no tablets, and it has no dependsOn";
            return Component::of(name, State::Ready, Reason::Skipped, message).into();
        }
        if let Some(idle) = self.idle_hook(name, part) {
            self.record.jobs.remove(name);
            self.record.shard_jobs.remove(name);
            return idle.into();
        }
        self.check_data_sets(name, part);
        let Some(release) = self.record.released.get(name).cloned() else { return self.unstarted(name).into() };
        match (part, &release.content) {
            (Part::Shards { engine, .. }, Content::Shards(spec)) => {
                PartStatus::reported(self.run_group(name, engine, spec, &release.restart))
            }
            (Part::Exec(process), Content::Pods(template)) => self.run_exec(name, process, template, &release.restart),
            (Part::Job(run, task), Content::Pods(template)) => self.run_job(name, *run, task, template, &release),
            _ => PartStatus::reported(scheduler.component(name)),
        }
    }

    fn run_exec(&mut self, name: &str, process: &Process, template: &Value, restart: &str) -> PartStatus {
        let mut restart = restart.to_owned() + &self.login_changes(name);
        if self.follows_token(name) {
            // These pods hold the token, and read it once.
            restart += &digest(&self.pass.get::<Secret>(&names::token(self.owner.name())).map(|token| token.data()));
        }
        let mut process = process.clone();
        let placement = self.spec.scheduler.as_ref().and_then(|scheduler| scheduler.placement.as_ref());
        if let Some(placement) = placement.filter(|placement| placement.exec.as_deref() == Some(name))
            && let Some(range) = &placement.autoscale
        {
            // The spec gives the first size; from then on it is the Scheduler's.
            let exists = self.pass.exists(Kind::StatefulSet, &names::set(self.owner.name(), name));
            process.replicas = if exists { None } else { process.replicas.or(Some(range.min)) };
        }
        let release_count = self.record.release_count(&[name]);
        let wanted = process::Wanted {
            name,
            process: &process,
            template: template.clone(),
            restart: &restart,
            stopped: self.record.is_stopped(name),
            release_count: release_count.as_deref(),
        };
        process::run(self.pass, &self.owner, &wanted)
    }

    fn run_job(&mut self, name: &str, run: Run, task: &Task, template: &Value, release: &Release) -> PartStatus {
        let inputs = match run {
            // Backups note a plain job's run on every shard, although it has met only the first.
            Run::Once if release.per_shard.is_some() => "once-per-shard".into(),
            Run::Once => "once".into(),
            Run::OnChange => digest(&(template, &release.version)),
            Run::BeforeUpdate | Run::AfterUpdate => format!("update-{}", self.record.updates),
        };
        let blocked_on =
            if self.spec.stopped { vec!["spec.stopped to be cleared".into()] } else { self.blockers(name) };
        let wanted = jobs::Wanted { name, task, template, inputs, blocked_on };
        match &release.per_shard {
            Some(group) => self.run_on_each_shard(group, &wanted),
            None => jobs::run(self.pass, self.subject, self.record.jobs.entry(name.into()).or_default(), wanted),
        }
    }

    /// Exec pools and jobs go when they leave the spec.
    fn remove_leftovers(&mut self) {
        for name in self.pass.related_of_kind(Kind::StatefulSet).filter_map(|set| set.label(keys::COMPONENT)) {
            if !matches!(self.parts.get(name), Some(Part::Exec(_))) {
                process::remove(self.pass, &self.owner, name);
            }
        }
        let per_shard: Vec<&str> = self.parts.iter().map(|(name, _)| name).filter(|it| self.is_per_shard(it)).collect();
        for (name, history) in &mut self.record.jobs {
            if self.parts.get(name).is_none() || per_shard.contains(&name.as_str()) {
                history.abandon();
            }
        }
        for (_, runs) in self.record.shard_jobs.iter_mut().filter(|(name, _)| !per_shard.contains(&name.as_str())) {
            runs.values_mut().for_each(|run| run.history.abandon());
        }
    }
}
