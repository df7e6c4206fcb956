//! A Cluster's backups: what holds for all of its shards, and Backups, which become one for each shard.

use api::backup::requests::{BackupSpec, RequestStatus};
use api::backup::{BackupsStatus, RestoreFrom};
use api::cluster::Part;
use api::{Condition, ConditionType, Explanation, Kind, Object, Path, Phase, Reason, keys, names};
use protocol::{KeyRange, Time, backup_name, digest};
use serde::Serialize;

use super::ClusterState;
use crate::observe::{self, Request, Shard};
use crate::plan::requests::{self, RequestProgress};
use crate::plan::{Pass, Step, status};
use crate::render::{self, Owner};

/// One shard's part of a Cluster's request.
pub struct RequestPart<'w> {
    pub shard: String,
    name: String,
    pub request: Option<Request<'w>>,
}

impl RequestPart<'_> {
    pub fn phase(&self) -> Phase {
        self.request.map(|request| request.phase).unwrap_or_default()
    }

    pub fn explanation(&self) -> Explanation {
        let why = self.request.and_then(|request| request.explanation());
        why.unwrap_or_else(|| Reason::NotObserved.because("waiting for its turn")).about(&self.shard)
    }

    pub fn render(&self, whole: &Request, spec: &impl Serialize) -> Object {
        let mut part = render::backup::request(&Owner::of(whole), whole.kind, &self.name, spec);
        render::annotate(&mut part, keys::PART_OF, Some(whole.name()));
        part
    }
}

/// Running until all parts have ended, and then failed if any has. `done` words a success, as in "backed up".
pub fn progress_of(parts: &[RequestPart], done: &str) -> RequestProgress {
    let count = parts.iter().filter(|part| part.phase() == Phase::Succeeded).count();
    let with = |part: &RequestPart| {
        let Explanation { reason, message } = part.explanation();
        reason.because(format!("{count} of {} shards are {done}; {message}", parts.len()))
    };
    let unfinished = parts.iter().find(|part| !part.phase().is_finished());
    match (unfinished, parts.iter().find(|part| part.phase() == Phase::Failed), parts.first()) {
        (Some(part), ..) => RequestProgress::running(with(part)),
        (None, Some(part), _) => RequestProgress::failed(with(part)),
        (None, None, Some(part)) => RequestProgress::succeeded(with(part)),
        (None, None, None) => {
            RequestProgress::failed(Reason::NotConfigured.because("the Cluster has no shard that is backed up"))
        }
    }
}

impl<'w> ClusterState<'_, 'w> {
    pub fn backed_up_groups(&self) -> impl Iterator<Item = &str> {
        let groups = self.parts.iter().filter(|(_, part)| matches!(part, Part::Shards { .. }));
        groups.map(|(name, _)| name).filter(|group| self.spec.backs_up(group))
    }

    fn backed_up_shards(&self) -> impl Iterator<Item = (String, Option<&Shard<'w>>)> {
        self.backed_up_groups().flat_map(|group| self.backed_up_shards_of(group))
    }

    /// Each shard's name, with its Shard once that has a backup policy.
    fn backed_up_shards_of(&self, group: &str) -> impl Iterator<Item = (String, Option<&Shard<'w>>)> {
        self.ranges(group).iter().map(move |range| self.shard_name(group, range)).map(|name| {
            let shard = self.shards.owned_named(&name).filter(|shard| shard.has_backup_policy);
            (name, shard)
        })
    }

    pub fn restore_from(&self, group: &str, range: &KeyRange) -> Option<Box<RestoreFrom>> {
        let (_, ranges) = self.record.to_restore.get(group)?;
        self.spec.restore_from_of(group, range).filter(|_| ranges.contains(range))
    }

    /// Why the data is not as safe as the spec asks. A failure explains more than a wait for the first backup does.
    pub fn backup_problem(&self) -> Option<Explanation> {
        let of_shards = self.backed_up_shards().filter_map(|(name, shard)| {
            match shard.and_then(|shard| shard.condition(ConditionType::BackedUp)) {
                Some(backed_up) if backed_up.is_true => None,
                Some(backed_up) => Some(backed_up.explanation().about(&name)),
                None => Some(Reason::FirstBackup.because(format!("{name} has not been backed up yet"))),
            }
        });
        of_shards.chain(self.secret_backup_problem()).min_by_key(|why| why.reason == Reason::FirstBackup)
    }

    pub fn backed_up(&self) -> Option<Condition> {
        self.spec.backup.as_ref()?;
        Some(status::backed_up(self.backup_problem()))
    }

    pub fn backups_status(&self) -> Option<BackupsStatus> {
        let of_shard =
            |(_, shard): (_, Option<&Shard>)| shard.and_then(|it| it.status.backup.clone()).unwrap_or_default();
        let all: Vec<BackupsStatus> = self.backed_up_shards().map(of_shard).collect();
        let stalest = all.iter().min_by_key(|status| status.last_backup_at)?;
        let starts: Option<Vec<Time>> = all.iter().map(|status| status.restorable_from).collect();
        Some(BackupsStatus {
            last_backup: stalest.last_backup.clone(),
            last_backup_at: stalest.last_backup_at,
            last_verified_at: all.iter().map(|status| status.last_verified_at).min().flatten(),
            verification_failed: all.iter().any(|status| status.verification_failed),
            restorable_from: starts.and_then(|starts| starts.into_iter().max()),
            continuous: all.iter().all(|status| status.continuous),
            ..BackupsStatus::default()
        })
    }
}

/// The groups that a request is for: `only`, or else all that are backed up.
pub fn groups_of_request(
    cluster: &ClusterState,
    pass: &Pass,
    only: Option<&str>,
) -> Result<Vec<String>, RequestProgress> {
    if cluster.spec.backup.is_none() {
        return Err(RequestProgress::failed(requests::not_configured(pass)));
    }
    let all: Vec<String> = cluster.backed_up_groups().map(Into::into).collect();
    let Some(group) = only else { return Ok(all) };
    let fix = format!("no group {group} is backed up; choose from {}", all.join(", "));
    Path::spec().field("group").require(all.iter().any(|other| other == group), fix)?;
    Ok(vec![group.into()])
}

pub fn parts_of<'w>(
    cluster: &ClusterState,
    pass: &mut Pass<'w>,
    whole: &Request,
    groups: &[String],
) -> Result<Vec<RequestPart<'w>>, RequestProgress> {
    let mut shards = Vec::new();
    for (name, shard) in groups.iter().flat_map(|group| cluster.backed_up_shards_of(group)) {
        if shard.is_none() {
            return Err(RequestProgress::pending(Reason::Starting.because(format!("waiting for Shard {name}"))));
        }
        shards.push(name);
    }
    let parts = shards.into_iter().map(|shard| {
        let name = names::run(&shard, &digest(&whole.uid()));
        RequestPart { request: pass.look_up(&whole.kind.key(&name)).map(Request::of), shard, name }
    });
    Ok(parts.collect())
}

pub fn serve_backups(cluster: &ClusterState, pass: &mut Pass) {
    for request in requests::queue(pass, Kind::Backup, None) {
        let name = backup_name(request.created(), request.name());
        let progress = back_up(cluster, pass, &request, &name).unwrap_or_else(|progress| progress);
        let backup = (progress.phase == Phase::Succeeded).then_some(name);
        requests::publish(pass, &request, &progress, RequestStatus { backup, ..RequestStatus::default() });
    }
}

fn back_up(
    cluster: &ClusterState,
    pass: &mut Pass,
    request: &Request,
    name: &str,
) -> Result<RequestProgress, RequestProgress> {
    let spec: BackupSpec = observe::spec(request)?;
    let parts = parts_of(cluster, pass, request, &groups_of_request(cluster, pass, None)?)?;
    for part in parts.iter().filter(|part| part.request.is_none()) {
        let mut new = part.render(request, &BackupSpec { cluster: None, shard: Some(part.shard.clone()), ..spec });
        render::annotate(&mut new, keys::BACKUP_NAME, Some(name));
        pass.push(Step::Create(new));
    }
    let progress = progress_of(&parts, "backed up");
    Ok(match cluster.secret_backup_problem().filter(|_| progress.phase == Phase::Succeeded) {
        Some(why) if why.reason == Reason::FirstBackup => RequestProgress::running(why),
        Some(why) => RequestProgress::failed(why),
        None => progress,
    })
}

/// `restoreFrom` is for the shards that a group had when it was set. Those from a later split have no backups there.
pub fn note_shards_to_restore(cluster: &mut ClusterState) {
    let Some(from) = &cluster.spec.restore_from else { return cluster.record.to_restore.clear() };
    for group in &cluster.record.ranges.keys().cloned().collect::<Vec<_>>() {
        let has_data = cluster.shards.of_group(group).any(|shard| shard.data_set().is_some());
        if !has_data || cluster.record.to_restore.get(group).is_none_or(|(asked, _)| *asked != digest(from)) {
            let ranges = cluster.serving_ranges(group);
            cluster.record.to_restore.insert(group.clone(), (digest(from), ranges));
        }
    }
}
