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
mod router;
mod scheduling;
mod secret_backup;
mod secrets;
mod split;
mod stop;
mod stored_ranges;
mod update;

use std::collections::BTreeMap;

use api::cluster::{ClusterSpec, ClusterStatus, Part, Parts, Run, Size};
use api::parts::{Policy, Process, Retention, Task};
use api::{Component, Explanation, Kind, Object, Reason, State, keys, names};
use protocol::{KeyRange, RECORD_KEY, digest};
use serde_json::Value;

use self::groups::Shards;
use self::record::ClusterRecord;
pub use self::release::revision;
use self::release::{Content, Release};
use self::scheduling::SchedulerReport;
use super::requests::{self, RequestProgress};
use super::status::{self, PartStatus, Stall, Summary, root_cause};
use super::{Pass, balance, jobs, process};
use crate::observe::{self, Activity, Secret, Shard};
use crate::render::{Owner, patch};

/// What one pass knows of a Cluster. Its methods only read; the state machines are functions that take it.
pub struct ClusterState<'a, 'w> {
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
        requests::answer_all(pass, &RequestProgress::pending(status::paused()));
        return Ok(Summary::paused(subject));
    }
    let parts = spec.validate(&mut |name, path| pass.engine(name, path))?;
    pass.platform().memory.iter().try_for_each(|memory| Size::of(&parts)?.check_against(*memory))?;
    let mut cluster = ClusterState {
        record: ClusterRecord::load(pass, subject, &parts)?,
        shards: &Shards::of(pass),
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
    Ok(run(&mut cluster, pass))
}

impl<'a> ClusterState<'a, '_> {
    pub fn component(&self, name: &str) -> Option<&Component> {
        self.components.iter().find(|component| component.name == name)
    }

    pub fn activity(&self, name: &str) -> Activity {
        self.activities.get(name).copied().unwrap_or(Activity::Other)
    }

    pub fn running_job(&self) -> Option<&'a str> {
        self.activities.iter().find(|(_, activity)| **activity == Activity::RunningJob).map(|(name, _)| *name)
    }
}

fn run(cluster: &mut ClusterState, pass: &mut Pass) -> Summary {
    match secret_backup::recover_secrets(cluster, pass) {
        Some(waiting) => cluster.components.push(waiting),
        None => secrets::ensure_secrets(cluster, pass),
    }
    access::ensure_authority(cluster, pass);
    account::ensure_store_account(cluster, pass);
    let held_cut_overs = ranges::track_ranges(cluster, pass);
    backups::note_shards_to_restore(cluster);
    release::find_targets(cluster, pass);
    logins::note_logins(cluster, pass);
    run_parts(cluster, pass);
    let mut retained_shards = cluster.superseded_shards();
    let mut update = update::advance_update(cluster, pass);
    let unapproved = split::advance_splits(cluster, pass);
    update.status = update.status.or(unapproved);

    completions::pass_on_completions(cluster, pass);
    secret_backup::store_secrets(cluster, pass);
    backups::serve_backups(cluster, pass);
    let restore = restore::serve_restores(cluster, pass);
    let stop = stop::advance_stop(cluster);
    stop::resume_halted_parts(cluster, pass);

    remove_leftovers(cluster, pass);
    stored_ranges::remove_unstarted_shards(cluster, pass);
    retained_shards.extend(ranges::delete_retired_shards(cluster, pass));
    retained_shards.extend(groups::keep_shards_without_group(cluster, pass));
    let is_steady = cluster.record.update.is_none() && !cluster.spec.stopped;
    if cluster.spec.balance.leaders == Some(Policy::Automatic) && is_steady {
        balance::request_if_uneven(pass, &cluster.owner, cluster.shards.owned(), cluster.spec.balance.cool_down);
    }

    let on_shards = cluster.record.shard_jobs.values().flat_map(BTreeMap::values).map(|run| &run.history);
    let running = cluster.record.jobs.values().chain(on_shards).filter_map(|history| history.running());
    let running: Vec<&str> = running.chain(cluster.record.secret_backup.job()).collect();
    jobs::clean_up_except(pass, |job| running.contains(&job));
    pass.commit(&cluster.owner, Retention::Retain, &[(RECORD_KEY, protocol::json(&cluster.record))]);

    let conditions = cluster.conditions(&retained_shards);
    let unprotected = cluster.backup_problem().filter(|_| root_cause(&cluster.components).is_none());
    let wait = restore.or(stop).or(update.wait()).or(ranges::cut_over_wait(&held_cut_overs)).or(unprotected);
    let stall = cluster.access_failure().map(|why| Stall::of(why.reason, why.message));
    let stall = cluster.refused_ranges.values().next().cloned().or(stall);
    let ready = cluster.components.iter().filter(|component| component.is_ready()).count();
    let status = ClusterStatus {
        backup: cluster.backups_status(),
        held_cut_overs,
        ready_components: format!("{ready}/{}", cluster.components.len()),
        revision: update.revision,
        update: update.status,
        retained_shards,
        ..ClusterStatus::default()
    };
    let stall = stall.filter(|_| !cluster.spec.stopped);
    Summary { conditions, stall, ..Summary::new(std::mem::take(&mut cluster.components), &status) }.waiting_for(wait)
}

/// In dependency order, so that each part can look at those that it depends on.
fn run_parts(cluster: &mut ClusterState, pass: &mut Pass) {
    let scheduler = scheduling::ensure_scheduler(cluster, pass);
    for (name, part) in cluster.parts.iter() {
        let PartStatus { mut component, activity } = run_part(cluster, pass, name, part, &scheduler);
        if cluster.is_changed(name) {
            component = match component.state {
                State::Ready => Component::of(name, State::NeedsUpdate, Reason::SpecChanged, "differs from the spec"),
                _ => Component { needs_update: true, ..component },
            };
        }
        if let Some(why) = cluster.reason_for_halt(name).filter(|_| component.state != State::Failed) {
            component.message = why.into();
        }
        if cluster.spec.stopped && component.state == State::Failed {
            // Nobody can fix the part while it is stopped, and a stall would hide the progress of the stop.
            component.state = State::Pending;
        }
        cluster.components.push(Component { depends_on: cluster.parts.graph.dependencies(name).to_vec(), ..component });
        cluster.activities.insert(name, activity);
    }
    cluster.components.extend(scheduler.own_components());
    let routers = router::ensure_routers(cluster, pass);
    cluster.components.extend(routers);
    scheduling::expect_placement(cluster);
}

fn run_part<'a>(
    cluster: &mut ClusterState<'a, '_>,
    pass: &mut Pass,
    name: &'a str,
    part: &'a Part,
    scheduler: &SchedulerReport,
) -> PartStatus {
    if matches!(part, Part::Skipped) {
        let message = "skipped: there are no tablets, and it has no dependsOn";
        return Component::of(name, State::Ready, Reason::Skipped, message).into();
    }
    if let Some(idle) = cluster.idle_hook(name, part) {
        cluster.record.jobs.remove(name);
        cluster.record.shard_jobs.remove(name);
        return idle.into();
    }
    data_sets::check_data_sets(cluster, pass, name, part);
    let Some(release) = cluster.record.released.get(name).cloned() else { return cluster.unstarted(name).into() };
    match (part, &release.content) {
        (Part::Shards { engine, .. }, Content::Shards(spec)) => {
            PartStatus::reported(groups::run_group(cluster, pass, name, engine, spec, &release.restart))
        }
        (Part::Exec(process), Content::Pods(template)) => {
            run_exec(cluster, pass, name, process, template, &release.restart)
        }
        (Part::Job(run, task), Content::Pods(template)) => run_job(cluster, pass, name, *run, task, template, &release),
        _ => PartStatus::reported(scheduler.component(name)),
    }
}

fn run_exec(
    cluster: &ClusterState,
    pass: &mut Pass,
    name: &str,
    process: &Process,
    template: &Value,
    restart: &str,
) -> PartStatus {
    let mut restart = restart.to_owned() + &cluster.login_changes(name);
    if cluster.follows_token(name) {
        // These pods hold the token, and read it once.
        restart += &digest(&pass.get::<Secret>(&names::token(cluster.owner.name())).map(|token| token.data()));
    }
    let mut process = process.clone();
    let placement = cluster.spec.scheduler.as_ref().and_then(|scheduler| scheduler.placement.as_ref());
    if let Some(placement) = placement.filter(|placement| placement.exec.as_deref() == Some(name))
        && let Some(range) = &placement.autoscale
    {
        // The spec gives the first size; from then on the Scheduler's autoscaler sets it.
        let exists = pass.exists(Kind::StatefulSet, &names::set(cluster.owner.name(), name));
        process.replicas = if exists { None } else { process.replicas.or(Some(range.min)) };
    }
    let release_count = cluster.record.release_count(&[name]);
    let wanted = process::Wanted {
        name,
        process: &process,
        template: template.clone(),
        restart: &restart,
        stopped: cluster.record.is_stopped(name),
        release_count: release_count.as_deref(),
    };
    process::run(pass, &cluster.owner, &wanted)
}

fn run_job(
    cluster: &mut ClusterState,
    pass: &mut Pass,
    name: &str,
    run: Run,
    task: &Task,
    template: &Value,
    release: &Release,
) -> PartStatus {
    let inputs = match run {
        // Needs inputs of its own: every shard's backups note a plain job's run, although it ran on only the first.
        Run::Once if release.per_shard.is_some() => "once-per-shard".into(),
        Run::Once => "once".into(),
        Run::OnChange => digest(&(template, &release.version)),
        Run::BeforeUpdate | Run::AfterUpdate => format!("update-{}", cluster.record.updates),
    };
    let blocked_on =
        if cluster.spec.stopped { vec!["spec.stopped to be cleared".into()] } else { cluster.blockers(name) };
    let wanted = jobs::Wanted { name, task, template, inputs, blocked_on };
    match &release.per_shard {
        Some(group) => per_shard::run_on_each_shard(cluster, pass, group, &wanted),
        None => jobs::run(pass, cluster.subject, cluster.record.jobs.entry(name.into()).or_default(), wanted),
    }
}

/// Exec pools and jobs go when they leave the spec.
fn remove_leftovers(cluster: &mut ClusterState, pass: &mut Pass) {
    for name in pass.related_of_kind(Kind::StatefulSet).filter_map(|set| set.label(keys::COMPONENT)) {
        if !matches!(cluster.parts.get(name), Some(Part::Exec(_))) {
            process::remove(pass, &cluster.owner, name);
        }
    }
    let per_shard: Vec<&str> =
        cluster.parts.iter().map(|(name, _)| name).filter(|it| cluster.is_per_shard(it)).collect();
    for (name, history) in &mut cluster.record.jobs {
        if cluster.parts.get(name).is_none() || per_shard.contains(&name.as_str()) {
            history.abandon();
        }
    }
    for (_, runs) in cluster.record.shard_jobs.iter_mut().filter(|(name, _)| !per_shard.contains(&name.as_str())) {
        runs.values_mut().for_each(|run| run.history.abandon());
    }
}

pub fn shard_of<'a, 'w>(
    cluster: &ClusterState<'a, 'w>,
    pass: &mut Pass,
    group: &str,
    range: &KeyRange,
) -> Option<&'a Shard<'w>> {
    let name = cluster.shard_name(group, range);
    cluster.shards.get(pass, &name)
}
