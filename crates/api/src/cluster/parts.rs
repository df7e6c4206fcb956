//! A Cluster's spec, validated and arranged as a graph.

use std::collections::BTreeMap;

use protocol::{KeyRange, Sharding};

use super::{ClusterSpec, Group, MAX_SHARDS, Run};
use crate::engine::Description;
use crate::graph::Graph;
use crate::names::{self, ARCHIVE, INIT_USER, MASTER, SCHEDULER};
use crate::parts::{ConfigSource, Process, Task};
use crate::tablets::Tablets;
use crate::validate::{Invalid, Path};

#[derive(Clone, Debug)]
pub enum Part<'a> {
    Shards {
        tablets: &'a Tablets,
        engine: Box<Description>,
        ranges: Vec<KeyRange>,
        retired: &'a [KeyRange],
    },
    Exec(&'a Process),
    Scheduler(&'a Process),
    /// `init-user` or `archive`, which the Scheduler runs.
    SchedulerJob(&'a Task),
    /// A scheduler job with no tablets to work on.
    Skipped,
    Job(Run, &'a Task),
}

impl Part<'_> {
    pub fn restart_on(&self) -> &[ConfigSource] {
        match self {
            Part::Shards { tablets, .. } => &tablets.restart_on,
            Part::Exec(process) | Part::Scheduler(process) => &process.restart_on,
            Part::SchedulerJob(_) | Part::Skipped | Part::Job(..) => &[],
        }
    }

    /// Whether it runs around updates and at no other time.
    pub fn is_hook(&self) -> bool {
        matches!(self, Part::Job(Run::BeforeUpdate | Run::AfterUpdate, _))
    }
}

#[derive(Clone, Debug)]
pub struct Parts<'a> {
    pub graph: Graph,
    parts: BTreeMap<String, Part<'a>>,
}

impl<'a> Parts<'a> {
    /// Every part, dependencies first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, &Part<'a>)> {
        self.graph.order().iter().filter_map(|name| Some((name.as_str(), self.parts.get(name)?)))
    }

    pub fn get(&self, name: &str) -> Option<&Part<'a>> {
        self.parts.get(name)
    }

    /// The part whose image a job inherits: the scheduler for its own jobs, else the first dependency that has one.
    pub fn image_source<'b>(&'b self, name: &'b str) -> Option<(&'b str, &'a str)> {
        match self.get(name)? {
            Part::Shards { tablets, .. } => Some((name, &tablets.image)),
            Part::Exec(process) | Part::Scheduler(process) => Some((name, process.image()?)),
            Part::SchedulerJob(_) | Part::Skipped => self.image_source(SCHEDULER),
            Part::Job(..) => self.graph.dependencies(name).iter().find_map(|dependency| self.image_source(dependency)),
        }
    }
}

impl ClusterSpec {
    /// Checks everything that the schema cannot. `engines` looks an engine up for the field at a path.
    pub fn validate<'a>(
        &'a self,
        engines: &mut dyn FnMut(&str, &Path) -> Result<Description, Invalid>,
    ) -> Result<Parts<'a>, Invalid> {
        let spec = Path::spec();
        self.pod_defaults.validate(&spec.field("podDefaults"))?;
        spec.field("secrets").require_unique(self.secrets.iter().map(|secret| secret.name.as_str()))?;

        let mut problems = Vec::new();
        for (path, tablets) in self.tablet_groups() {
            problems.extend(tablets.config_problems(&path, &engines(&tablets.engine, &path.field("engine"))?));
        }
        Invalid::all(problems)?;

        let (mut graph, mut parts) = (Graph::builder(), BTreeMap::new());
        let mut add = |name: &str, path: &Path, explicit: &Option<Vec<String>>, defaults: &[&str], part| {
            graph.add(name, path, explicit.as_deref(), defaults.iter().copied());
            parts.insert(name.to_owned(), part);
        };
        let mut shards = |tablets: &'a Tablets, path: &Path, ranges: Vec<KeyRange>, retired| {
            let engine = engines(&tablets.engine, &path.field("engine"))?;
            tablets.validate(path, &engine)?;
            tablets.validate_import(path, &ranges)?;
            Ok::<_, Invalid>(Part::Shards { tablets, engine: Box::new(engine), ranges, retired })
        };
        let groups: Vec<&str> = self.tablets.iter().map(|group| group.name.as_str()).collect();
        let pools: Vec<&str> = self.exec.iter().map(|pool| pool.name.as_str()).collect();

        if let Some(master) = &self.master {
            let path = spec.field("master");
            add(
                MASTER,
                &path,
                &master.depends_on,
                &[],
                shards(&master.tablets, &path, vec![KeyRange::default()], &[])?,
            );
        }
        for (index, group) in self.tablets.iter().enumerate() {
            let path = named(&spec.field("tablets").index(index), &group.name)?;
            let part = shards(&group.tablets, &path, validate_ranges(group, &path)?, &group.retired_key_ranges)?;
            if let (Some(sharding), Part::Shards { engine, .. }) = (&group.sharding, &part) {
                crate::sharding::validate(sharding, &path.field("sharding"), &group.tablets.engine, engine)?;
            }
            group.router.iter().try_for_each(|router| self.check_router(group, router, &path))?;
            add(&group.name, &path, &group.depends_on, &[MASTER], part);
        }
        for (index, pool) in self.exec.iter().enumerate() {
            let path = named(&spec.field("exec").index(index), &pool.name)?;
            pool.process.validate(&path)?;
            add(&pool.name, &path, &pool.depends_on, &[MASTER], Part::Exec(&pool.process));
        }
        if let Some(scheduler) = &self.scheduler {
            let path = spec.field("scheduler");
            scheduler.validate(&path, &pools)?;
            // A part that is absent passes its own wait on to the next.
            let mut before = [&[MASTER][..], &pools].concat();
            if scheduler.process.template.is_some() {
                add(SCHEDULER, &path, &scheduler.depends_on, &before, Part::Scheduler(&scheduler.process));
                before = vec![SCHEDULER];
            }
            for (name, field, task) in scheduler.tasks() {
                if name == ARCHIVE {
                    before.extend(&groups);
                }
                let skipped = groups.is_empty() && task.depends_on.is_none();
                add(
                    name,
                    &path.field(field),
                    &task.depends_on,
                    &before,
                    if skipped { Part::Skipped } else { Part::SchedulerJob(task) },
                );
                before = vec![name];
            }
        }
        let data = [&groups[..], &[MASTER]].concat();
        for (index, job) in self.jobs.iter().enumerate() {
            let path = named(&spec.field("jobs").index(index), &job.name)?;
            // The first dependency lends its image.
            let mut data = data.clone();
            data.sort_by_key(|group| job.per_shard.as_deref() != Some(group));
            add(&job.name, &path, &job.task.depends_on, &data, Part::Job(job.run, &job.task));
        }

        let parts = Parts { graph: graph.build()?, parts };
        spec.require(
            parts.iter().next().is_some() || self.scheduler.is_some() || !self.secrets.is_empty(),
            "add a master, tablets, exec pool, scheduler or job",
        )?;
        self.validate_references(&parts)?;
        self.validate_backups(&parts)?;
        self.validate_logins(&parts)?;
        self.update.window.iter().try_for_each(|window| window.validate().map(drop))?;
        super::Size::of(&parts)?;
        validate_names(&parts)?;
        Ok(parts)
    }

    /// The master and each group, with its path.
    fn tablet_groups(&self) -> impl Iterator<Item = (Path, &Tablets)> {
        let master = self.master.iter().map(|master| (Path::spec().field("master"), &master.tablets));
        master.chain(
            self.tablets
                .iter()
                .enumerate()
                .map(|(index, group)| (Path::spec().field("tablets").index(index), &group.tablets)),
        )
    }

    pub fn sharding(&self, group: &str) -> Option<&Sharding> {
        self.tablets.iter().find(|other| other.name == group)?.sharding.as_ref()
    }

    /// What is accepted, but is unlikely to be what was meant.
    pub fn doubts(&self) -> Vec<Invalid> {
        let pools = self.exec.iter().enumerate();
        let pools = pools
            .filter_map(|(index, pool)| pool.process.storage.as_ref()?.doubt(&Path::spec().field("exec").index(index)));
        self.tablet_groups()
            .flat_map(|(path, tablets)| tablets.doubts(&path))
            .chain(pools)
            .chain(self.missing_routers())
            .collect()
    }

    /// The group on each of whose shards a job runs.
    pub fn per_shard(&self, job: &str) -> Option<&str> {
        self.jobs.iter().find(|other| other.name == job)?.per_shard.as_deref()
    }

    /// The users that an exec pool or a job logs in as, by group.
    pub fn connect_as(&self, part: &str) -> Option<&BTreeMap<String, String>> {
        self.logins().find(|(_, name, users)| *name == part && !users.is_empty()).map(|(.., users)| users)
    }

    fn logins(&self) -> impl Iterator<Item = (Path, &String, &BTreeMap<String, String>)> {
        let path = |list, index| Path::spec().field(list).index(index).field("connectAs");
        let pools =
            self.exec.iter().enumerate().map(move |(index, pool)| (path("exec", index), &pool.name, &pool.connect_as));
        pools.chain(
            self.jobs.iter().enumerate().map(move |(index, job)| (path("jobs", index), &job.name, &job.connect_as)),
        )
    }

    fn validate_logins(&self, parts: &Parts) -> Result<(), Invalid> {
        for (path, name, users) in self.logins() {
            for (group, user) in users {
                let path = path.field(group);
                let Some(Part::Shards { tablets, .. }) = parts.get(group) else {
                    return Err(path.invalid(format!("there is no tablet group named {group}; correct the name")));
                };
                let depends = parts.graph.ancestors(name).contains(group.as_str());
                path.require(depends, format!("{name} does not depend on {group}; add that to dependsOn"))?;
                let is_declared = tablets.users.iter().any(|declared| declared.name == *user);
                path.require(is_declared, format!("{user} is not in the users of {group}; add it there"))?;
            }
        }
        Ok(())
    }

    fn validate_references(&self, parts: &Parts) -> Result<(), Invalid> {
        for (index, job) in self.jobs.iter().enumerate() {
            let path = Path::spec().field("jobs").index(index);
            job.task.validate(&path, parts.image_source(&job.name).is_some())?;
            if let Some(group) = &job.per_shard {
                let (path, groups) = (path.field("perShard"), self.tablets.iter().map(|group| group.name.as_str()));
                let groups: Vec<&str> = groups.collect();
                let fix = format!("there is no tablet group named {group}; choose from: {}", groups.join(", "));
                path.require(groups.contains(&group.as_str()), fix)?;
                let depends = parts.graph.ancestors(&job.name).contains(group.as_str());
                path.require(depends, format!("{} does not depend on {group}; add that to dependsOn", job.name))?;
            }
            if !matches!(job.run, Run::BeforeUpdate | Run::AfterUpdate) {
                continue;
            }
            let may_wait =
                |part: &Part| matches!(part, Part::Job(run, _) if *run == job.run || *run == Run::AfterUpdate);
            let waiting =
                parts.iter().find(|(name, part)| parts.graph.dependencies(name).contains(&job.name) && !may_wait(part));
            if let Some((name, _)) = waiting {
                let fix =
                    format!("{name} depends on {}, which runs only around updates; remove that dependency", job.name);
                return Err(path.field("run").invalid(fix));
            }
        }
        self.update.only.iter().enumerate().try_for_each(|(index, name)| {
            let fix = format!("there is no part or job named {name:?}; choose from {}", parts.graph.order().join(", "));
            Path::spec().field("update.only").index(index).require(parts.get(name).is_some(), fix)
        })
    }
}

/// Two parts can spell the same Service, as `web` and `web-pods` do.
fn validate_names(parts: &Parts) -> Result<(), Invalid> {
    let mut taken = BTreeMap::new();
    for (name, part) in parts.iter() {
        let services = match part {
            Part::Shards { ranges, tablets, .. } => {
                let shards = ranges.iter().map(|range| names::shard("", name, range));
                let poolers = shards.clone().filter(|_| tablets.pooler.is_some()).map(|shard| names::pooler(&shard));
                shards
                    .flat_map(|shard| [names::leader_service(&shard), names::replicas_service(&shard), shard])
                    .chain(poolers)
                    .collect()
            }
            Part::Exec(_) | Part::Scheduler(_) => vec![names::set("", name), names::set_pods(&names::set("", name))],
            Part::SchedulerJob(_) | Part::Skipped | Part::Job(..) => Vec::new(),
        };
        for service in services {
            if let Some(other) = taken.insert(service.clone(), name) {
                return Err(Path::spec().invalid(format!(
                    "{other} and {name} would both make the Service <cluster>{service}; rename one"
                )));
            }
        }
    }
    Ok(())
}

fn named(path: &Path, name: &str) -> Result<Path, Invalid> {
    let reserved = [MASTER, SCHEDULER, INIT_USER, ARCHIVE].contains(&name);
    path.field("name").require(!reserved, format!("{name} is reserved; choose another name")).map(|()| path.clone())
}

fn validate_ranges(group: &Group, path: &Path) -> Result<Vec<KeyRange>, Invalid> {
    path.field("shards")
        .require(group.shards.is_none() || group.key_ranges.is_empty(), "set shards or keyRanges, not both")?;
    let count = group.shards.map_or(group.key_ranges.len().max(1), |shards| shards as usize);
    path.field("shards")
        .require((1..=MAX_SHARDS as usize).contains(&count), format!("a group has from 1 to {MAX_SHARDS} shards"))?;
    let ranges = group.ranges();
    KeyRange::check_partition(&ranges).map_err(|fix| path.field("keyRanges").invalid(fix))?;
    match group.retired_key_ranges.iter().position(|retired| ranges.contains(retired)) {
        Some(index) => Err(path
            .field("retiredKeyRanges")
            .index(index)
            .invalid("this range is still desired; remove it from one of the two lists")),
        None => Ok(ranges),
    }
}
