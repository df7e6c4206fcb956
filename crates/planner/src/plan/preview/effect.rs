//! The steps that a user would want to be told of.

use api::engine::release::major_in_tag;
use api::engine::{Feature, built_in};
use api::{Key, Kind, Object, Phase, Reason, keys, names, text};
use protocol::{RECORD_KEY, ShardRecord, Upgrade, UpgradeStage};
use serde::Serialize;
use serde_json::Value;

use super::Store;
use crate::observe::{Pod, Request, Shard, View};
use crate::plan::Step;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Effect {
    pub action: &'static str,
    pub object: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub detail: String,
}

impl Effect {
    pub fn new(action: &'static str, object: &str, detail: impl Into<String>) -> Self {
        Self { action, object: object.into(), detail: detail.into() }
    }

    /// `store` is as it stands before the step. `is_new` says whether a tablet's pod is its first.
    pub(super) fn of(step: &Step, store: &Store, is_new: bool) -> Option<Self> {
        let (key, old) = (step.key(), store.at(&step.key()));
        let effect = |action, detail: &str| Some(Self::new(action, &key.name, detail));
        match (key.kind, step) {
            _ if is_plumbing(step, store) => None,
            (Kind::Backup, Step::SetStatus(request)) if Request::of(request).phase == Phase::Succeeded => {
                let is_scheduled = old?.annotation(keys::PART_OF).is_none() && key.name.contains("-scheduled-");
                (!is_scheduled).then_some(Self::new("take backup", old?.text("/spec/shard")?, ""))
            }
            (Kind::Restore, Step::SetStatus(request)) if request.at("/status/reason") == Reason::Restored.as_str() => {
                let shard = old?.text("/spec/shard")?;
                Some(Self::new("restore data", shard, target_of_restore(old?, store.get(Kind::Shard, shard)?)))
            }
            (Kind::Restore, Step::SetStatus(request)) if Request::of(request).is_checked => {
                let old = old.map(Request::of).filter(|old| !old.is_checked && old.undoes.is_none())?;
                let shard = store.at(&old.subject()?).filter(|subject| subject.kind == Kind::Shard)?;
                let restorable = Shard::of(shard).status.backup?.describe(has_log(shard));
                Some(Self::new("check store", shard.name(), format!("leaving earlier Restores aside, {restorable}")))
            }
            (Kind::Pod, Step::Create(pod)) if pod.label(keys::POOLER).is_some() => effect("start pooler", ""),
            (Kind::Pod, Step::Delete { .. }) if old?.label(keys::POOLER).is_some() => {
                effect("stop pooler", "its clients are disconnected; open transactions get its grace period")
            }
            (Kind::Pod, Step::Create(pod)) if pod.label(keys::ROUTER).is_some() => effect("start router", ""),
            (Kind::Pod, Step::Delete { .. }) if old?.label(keys::ROUTER).is_some() => {
                effect("stop router", "its clients are disconnected; open transactions get its grace period")
            }
            (Kind::Service, Step::Delete { .. }) if old?.label(keys::ROUTER).is_some() => effect(
                "remove router",
                "router-uri and router-host go, and with several shards so does the group's uri",
            ),
            (Kind::Service, Step::Delete { .. })
                if !Shard::of(store.get(Kind::Shard, old?.label(keys::POOLER)?)?).has_pooler =>
            {
                effect("remove pooler", "pooler-uri and pooler-host go; move their users to uri first")
            }
            (Kind::Pod, Step::Delete { .. }) if is_being_restored(store, old?) => effect("stop tablet", ""),
            (Kind::Pod, Step::Delete { .. }) if let Some(spec) = stopped_shard(store, old?) => effect(
                "stop tablet",
                if spec["storage"]["ephemeral"] == true { "ITS DATA IS LOST, since it is ephemeral" } else { "" },
            ),
            (Kind::ConfigMap, Step::Patch { patch, .. }) => of_record(&key.name, &old?.body, patch),
            (Kind::Secret, Step::Create(_)) => effect("create secret", ""),
            (Kind::Shard, Step::Apply(shard)) if old.is_none() => effect("create shard", &origin(shard)),
            (Kind::Shard, Step::Delete { .. }) => effect("delete shard", &fate_of_volumes(store, &key)),
            (Kind::Pod, Step::Create(_)) if is_new => {
                let claim = store.get(Kind::PersistentVolumeClaim, &key.name);
                effect(
                    if claim.is_some_and(|claim| !claim.at("/status").is_null()) {
                        "start tablet"
                    } else {
                        "add tablet"
                    },
                    "",
                )
            }
            (Kind::Pod, Step::Patch { patch, .. }) if patch["metadata"]["annotations"][keys::SETTINGS].is_string() => {
                effect("reload settings", "")
            }
            (Kind::Pod, Step::Evict { successor: Some(new), .. })
                if let Some(why) = refusal_of_major(store, old?, new) =>
            {
                effect("break tablet", &why)
            }
            (Kind::Pod, Step::Evict { .. } | Step::Delete { .. }) => match membership(store, old?)? {
                (false, _) => effect("retire tablet", ""),
                (true, true) => effect("restart tablet", "it leads, so writes stop until it is back"),
                (true, false) => effect("restart tablet", ""),
            },
            (Kind::PersistentVolumeClaim, Step::Delete { .. }) => effect("delete volume", "its data is lost"),
            (Kind::PersistentVolumeClaim, Step::Patch { patch, .. }) => {
                match patch["spec"]["resources"]["requests"]["storage"].as_str() {
                    Some(size) => effect("grow volume", &format!("to {size}")),
                    None if patch["metadata"]["annotations"][keys::RETIRED].is_string() => {
                        effect("retire volume", "it is kept")
                    }
                    None => None,
                }
            }
            (Kind::Switchover, Step::SetStatus(request)) => {
                let (from, to) = (request.text("/status/oldLeader")?, request.text("/status/newLeader")?);
                Some(Self::new("switch over", old?.text("/spec/shard")?, format!("{from} -> {to}")))
            }
            (Kind::Job, Step::Create(job)) if job.label(keys::SHARD).is_none() => {
                let (name, image) =
                    (job.label(keys::COMPONENT)?, text(job.at("/spec/template/spec/containers/0/image")));
                Some(Self::new(if name == names::ARCHIVE { "run migration" } else { "run job" }, name, image))
            }
            (Kind::StatefulSet, Step::Delete { .. }) => effect("remove pods", ""),
            (Kind::StatefulSet, Step::Patch { patch, .. }) => effect(
                "scale pods",
                &format!("{} -> {}", old?.count("/spec/replicas"), patch["spec"]["replicas"].as_u64()?),
            ),
            (Kind::StatefulSet, Step::Apply(set)) => {
                let revision = |set: &Object| set.at("/spec/template/metadata/annotations")[keys::REVISION].clone();
                match (old.map_or(0, |old| old.count("/spec/replicas")), set.count("/spec/replicas")) {
                    (0, 0) => None,
                    (0, size) => effect("start pods", &format!("{size}")),
                    (size, 0) => effect("stop pods", &format!("{size}")),
                    (_, size) if revision(old?) != revision(set) => {
                        effect("restart pods", &format!("{size}, one at a time"))
                    }
                    (before, size) if before != size => effect("scale pods", &format!("{before} -> {size}")),
                    _ => None,
                }
            }
            _ => None,
        }
    }
}

/// Whether a step is internal, and so not shown: it verifies a backup, backs up Secrets, or configures agents.
fn is_plumbing(step: &Step, store: &Store) -> bool {
    let object = match step {
        Step::Create(new) | Step::Apply(new) => Some(new),
        _ => store.at(&step.key()),
    };
    let owner = object.and_then(|object| store.at(&object.owner()?));
    let own = [
        names::secret_backup(""),
        names::access(""),
        names::pooler_config(""),
        names::router_config(""),
        names::authority("cluster", ""),
        names::authority("shard", ""),
    ];
    own.iter().any(|suffix| step.key().name.ends_with(suffix))
        || object.into_iter().chain(owner).any(|object| object.annotation(keys::VERIFIES).is_some())
}

/// The effect of a patch to a ConfigMap, if that is a shard's record.
fn of_record(name: &str, before: &Value, after: &Value) -> Option<Effect> {
    let shard = name.strip_suffix(&names::record(Kind::Shard.name(), ""))?;
    let read = |map: &Value| serde_json::from_str::<ShardRecord>(text(&map["data"][RECORD_KEY])).ok();
    let (before, after) = (read(before)?, read(after)?);
    if after.was_split() && !before.was_split() {
        let children: Vec<String> = after.split?.order.children.into_keys().collect();
        return Some(Effect::new("cut over", shard, format!("to {}; writes pause for a moment", children.join(", "))));
    }
    if before.follows_server() && !after.follows_server() {
        return Some(Effect::new("cut over", shard, "from the server in importFrom, once that writes nothing"));
    }
    if let Some(upgrade) = after.upgrade.as_ref().filter(|_| after.upgrade_stage() != before.upgrade_stage()) {
        let Upgrade { tablet, major, .. } = upgrade.as_ref();
        return match upgrade.stage {
            UpgradeStage::Rehearsing => {
                Some(Effect::new("rehearse upgrade", shard, format!("to PostgreSQL {major}, on {tablet}")))
            }
            UpgradeStage::Recloning => {
                let detail =
                    format!("to PostgreSQL {major}, if the rehearsal passes; writes pause, and there is no way back");
                Some(Effect::new("upgrade data", shard, detail))
            }
            _ => None,
        };
    }
    let trim = before.trim.filter(|_| after.trim.is_none())?;
    Some(Effect::new("trim data", shard, format!("it keeps the rows of {}", trim.keep)))
}

/// Goes by the images' tags, since a preview runs neither.
fn refusal_of_major(store: &Store, old: &Object, new: &Object) -> Option<String> {
    store
        .get(Kind::Shard, old.label(keys::SHARD)?)
        .filter(|shard| built_in(text(shard.at("/spec/engine"))).has(Feature::MajorUpgrade))?;
    let major = |pod| major_in_tag(Pod::of(pod).engine_image()?);
    let (from, to) = (major(old)?, major(new)?);
    let fix = if to > from { format!("to upgrade, set majorVersion to {to} as well") } else { "keep the image".into() };
    (from != to).then(|| format!("PostgreSQL {to} cannot open the data of {from}; {fix}"))
}

fn origin(shard: &Object) -> String {
    if let Some(parent) = shard.annotation(keys::PARENT) {
        return format!("as a copy of {parent}, if its data passes the check");
    }
    match (shard.text("/spec/restoreFrom/shard"), shard.text("/spec/backup/url")) {
        (Some(source), _) => format!("from the backups of {source}"),
        (None, Some(url)) if shard.at("/spec/backup/recover") != false => format!("from its backups, if {url} has any"),
        (None, _) => String::new(),
    }
}

fn has_log(shard: &Object) -> bool {
    built_in(text(shard.at("/spec/engine"))).has(Feature::PointInTime)
}

fn target_of_restore(request: &Object, shard: &Object) -> String {
    let target = match (request.text("/spec/time"), request.text("/spec/backup")) {
        (Some(time), _) if !has_log(shard) => format!("the last snapshot before {time}"),
        (Some(target), _) | (None, Some(target)) => target.into(),
        (None, None) => return "from the volumes that were replaced".into(),
    };
    format!("to {target}, if the store has that")
}

fn is_being_restored(store: &Store, pod: &Object) -> bool {
    let shard = pod.label(keys::SHARD).map(|name| Kind::Shard.key(name));
    let mut requests = store.of_kind(Kind::Restore).map(Request::of);
    requests.any(|request| request.subject() == shard && request.phase == Phase::Running)
}

/// The spec of a tablet's Shard, if that is to be stopped.
fn stopped_shard<'s>(store: &'s Store, pod: &Object) -> Option<&'s Value> {
    Some(store.get(Kind::Shard, pod.label(keys::SHARD)?)?.at("/spec")).filter(|spec| spec["stopped"] == true)
}

fn fate_of_volumes(store: &Store, shard: &Key) -> String {
    let claims = store.world.related(shard, Kind::PersistentVolumeClaim).into_iter();
    let (kept, deleted): (Vec<&Object>, Vec<&Object>) =
        claims.partition(|claim| claim.list("/metadata/ownerReferences").is_empty());
    let list = |claims: &[&Object]| claims.iter().map(|claim| claim.name()).collect::<Vec<_>>().join(", ");
    match (&kept[..], &deleted[..]) {
        ([], []) => "ALL ITS DATA IS DELETED, since its storage is ephemeral".into(),
        (kept, []) => format!("its data is kept, on volumes {}", list(kept)),
        (_, deleted) => {
            format!("ALL DATA IS DELETED on volumes {}, since storage.whenDeleted is Delete", list(deleted))
        }
    }
}

/// Whether a tablet's pod is to stay in its shard, and whether it leads.
fn membership(store: &Store, pod: &Object) -> Option<(bool, bool)> {
    let record = store.get(Kind::ConfigMap, &names::record(Kind::Shard.name(), pod.label(keys::SHARD)?))?;
    let record: ShardRecord = serde_json::from_str(text(&record.body["data"][RECORD_KEY])).ok()?;
    Some((record.tablets.get(pod.name())?.belongs(), record.leader() == Some(pod.name())))
}
