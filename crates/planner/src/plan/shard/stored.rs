//! Loads a shard's record, or makes one that fits whatever data is already there.

use std::collections::BTreeMap;
use std::time::Duration;

use api::backup::workload_identity;
use api::engine::{Description, Feature};
use api::shard::{Failure, ShardSpec};
use api::tablets::Durability;
use api::{Invalid, Kind, Object, Path, Reason, keys, names};
use protocol::router::Protocol;
use protocol::{Failover, Leadership, Member, ORIGIN_KEY, Quorum, RECORD_KEY, ShardRecord, is_default};
use serde::{Deserialize, Serialize};

use super::transfer::{Target, Version, hold_image};
use crate::observe::{self, ConfigMap, PersistentVolumeClaim};
use crate::plan::Pass;
use crate::plan::status::Stall;
use crate::render::patch;

/// The key of [`OperatorState`] in the record's ConfigMap.
pub const OPERATOR_KEY: &str = "operator";

/// What only the operator needs to remember.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct OperatorState {
    uid: String,
    pub generation: i64,
    cluster: Option<String>,
    /// The last valid spec. Failover and repair go on from it while the Shard's own is refused.
    spec: Option<ShardSpec>,
    /// The last `restart` annotation. Removing the annotation restarts nothing.
    pub restart: Option<String>,
    /// The `force-leader` annotation, and the one term for which it is good.
    pub forced: Option<(String, u64)>,
    pub moving: Option<super::moves::Progress>,
    /// The present leader, and since when it has been.
    pub leader: Option<(String, jiff::Timestamp)>,
    /// When the last switchover ended, well or badly.
    pub switched: Option<jiff::Timestamp>,
    pub failover: Option<Failure>,
    /// The term whose leader a user's Switchover chose.
    pub chosen: Option<u64>,
    /// The number of the last Switchover that the operator made.
    pub requests: u32,
    /// Whether any data has been written, as leaders have reported it.
    #[serde(skip_serializing_if = "is_default")]
    pub written: Option<bool>,
    /// Whether `<shard>-credentials` is a user's own, which stays so after the spec has ceased to name it.
    #[serde(skip_serializing_if = "is_default")]
    pub users_credentials: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub backups: super::backups::Backups,
    #[serde(skip_serializing_if = "is_default")]
    pub tls: super::access::TlsRecord,
    /// The users that may not reach the application's database.
    #[serde(skip_serializing_if = "is_default")]
    pub confined: Vec<String>,
    /// Whether the tablets use their Cluster's ServiceAccount. Not if the shard's own already had a workload identity.
    #[serde(skip_serializing_if = "is_default")]
    pub shares_account: bool,
    /// The node on which each tablet with a volume last ran.
    #[serde(skip_serializing_if = "is_default")]
    pub homes: BTreeMap<String, String>,
    #[serde(rename = "heritage", skip_serializing_if = "is_default")]
    pub split_history: super::transfer::SplitHistory,
    #[serde(skip_serializing_if = "is_default")]
    pub version: Option<Version>,
    /// How long the rehearsal of a major upgrade took.
    #[serde(skip_serializing_if = "is_default")]
    pub rehearsal: Option<Duration>,
    /// The status message of the last completed major upgrade.
    #[serde(skip_serializing_if = "is_default")]
    pub upgraded: Option<String>,
    /// Whether `stopped` has taken the tablets down, so that they have to elect a leader when they are back.
    #[serde(skip_serializing_if = "is_default")]
    pub was_stopped: bool,
    /// The last term whose leader drained the poolers as it stopped, and how many transactions it cut off.
    #[serde(skip_serializing_if = "is_default")]
    pub cut: Option<(u64, u32)>,
}

pub struct Loaded {
    pub spec: ShardSpec,
    pub engine: Description,
    pub record: ShardRecord,
    pub stored: OperatorState,
    /// Why `spec` is not the Shard's own.
    pub invalid: Option<Stall>,
    pub target: Option<Target>,
}

pub fn load(pass: &mut Pass, subject: &Object) -> Result<Loaded, Stall> {
    let mut record: Option<ShardRecord> = pass.recorded(RECORD_KEY)?;
    let mut stored: OperatorState = pass.recorded(OPERATOR_KEY)?.unwrap_or_default();
    let is_new_shard = stored.uid != subject.uid();
    let last = if is_new_shard { None } else { stored.spec.as_ref() };
    let own = read_spec(pass, subject, last);

    let map = pass.get::<ConfigMap>(&names::record(Kind::Shard.name(), subject.name()));
    let is_copy = pass.recorded::<String>(ORIGIN_KEY)?.zip(map).is_some_and(|(origin, map)| origin != map.uid());
    if (is_copy || is_new_shard)
        && let Some(record) = &mut record
    {
        record.forget_addresses();
        if is_copy {
            // The original shard may still be writing to the branch.
            record.backups.branch = None;
        }
    }
    if is_new_shard {
        let (spec, _) = own.as_ref().map_err(Clone::clone)?;
        if let Some((record, map)) = record.as_mut().zip(map) {
            if has_retained_data(pass, record, &map) {
                check_successor(&stored, spec, subject)?;
                record.lock = None;
                record.hand_over_to = None;
                // Whoever applies `importFrom` again expects a new copy, and has to be told that there is none.
                record.imports &= record.is_bootstrapping();
            } else {
                let (ordinals, serial) = (std::mem::take(&mut record.ordinals), record.serial);
                *record = ShardRecord { identity: subject.uid().into(), ordinals, serial, ..ShardRecord::default() };
                (stored.backups, stored.tls, stored.split_history, stored.version) = Default::default();
            }
        }
        let OperatorState { requests, restart, users_credentials, backups, tls, split_history, version, .. } = stored;
        let uid = subject.uid().into();
        stored = OperatorState {
            uid,
            requests,
            restart,
            users_credentials,
            backups,
            tls,
            confined: stored.confined,
            split_history,
            version,
            ..Default::default()
        };
    }

    let ((mut spec, engine), invalid) = match (own, stored.spec.clone()) {
        (Ok((spec, engine)), last) => {
            let is_first_identity = has_workload_identity(&spec) && !last.as_ref().is_some_and(has_workload_identity);
            stored.shares_account |= is_first_identity && cluster_of(subject).is_some();
            stored.spec = Some(spec.clone());
            stored.generation = subject.generation();
            stored.cluster = cluster_of(subject);
            ((spec, engine), None)
        }
        // An earlier operator may have accepted a spec that this one refuses, so the last spec is not validated again.
        (Err(invalid), Some(last)) => (last.engine().map(|engine| (last, engine))?, Some(invalid.into())),
        (Err(invalid), None) => return Err(invalid.into()),
    };
    stored.restart = subject.annotation(keys::RESTART).map(String::from).or(stored.restart);
    let mut record = record.unwrap_or_else(|| rebuild(pass, subject, &spec, &engine));
    if is_new_shard && record.is_bootstrapping() && record.tablets.is_empty() {
        stored.tls.is_default = true;
    }
    // Agents do not use `replace_after`.
    record.failover = Failover { replace_after: None, ..spec.tablets.failover };
    record.failover.enabled &= engine.has(Feature::Failover);
    let of_pooler = spec.tablets.pooler.as_ref().and_then(|pooler| pooler.drain_timeout());
    record.drain_timeout = of_pooler.max(spec.routed_by.as_ref().map(|router| router.drain_timeout));
    record.prepares = spec.routed_by.is_some() && !spec.key_range.is_full() && engine.protocol == Protocol::Postgres;
    if spec.stopped && !spec.paused {
        // The stopping leader would otherwise wait for a successor.
        record.failover.enabled = false;
    }
    let (target, invalid) = match hold_image(&mut spec, stored.version.as_ref(), record.first_identity.is_some()) {
        Ok(target) => (target, invalid),
        Err(stall) => (None, invalid.or(Some(stall))),
    };
    Ok(Loaded { spec, engine, record, stored, invalid, target })
}

fn read_spec(pass: &mut Pass, subject: &Object, last: Option<&ShardSpec>) -> Result<(ShardSpec, Description), Invalid> {
    let spec = observe::spec_with_policy(subject, pass.platform().network_policy)?;
    let spec = define_engine(pass, spec, last)?;
    last.iter().try_for_each(|last| check_storage(pass, &spec, last))?;
    validate(spec)
}

fn has_workload_identity(spec: &ShardSpec) -> bool {
    workload_identity(spec.backup.as_deref(), spec.restore_from.as_deref()).is_some()
}

fn cluster_of(shard: &Object) -> Option<String> {
    shard.owner().and(shard.label(keys::CLUSTER)).map(String::from)
}

/// Whether an earlier Shard of this name has left data that is still good: not removed, and not cut over from.
fn has_retained_data(pass: &mut Pass, record: &ShardRecord, map: &ConfigMap) -> bool {
    let mut is_offered = |name: &String| pass.get::<PersistentVolumeClaim>(name).is_some_and(|claim| claim.is_offered);
    if !record.tablets.keys().any(&mut is_offered) && map.annotation(keys::RETIRED) == Some(&record.identity) {
        return false;
    }
    record.tablets.keys().any(|name| {
        let holder =
            pass.look_up(&Kind::PersistentVolumeClaim.key(name)).or_else(|| pass.look_up(&Kind::Pod.key(name)));
        holder.is_some_and(|holder| !holder.terminating())
    })
}

/// Another shard's record.
pub fn record_of(pass: &mut Pass, shard: &str) -> Option<ShardRecord> {
    pass.get::<ConfigMap>(&names::record(Kind::Shard.name(), shard))?.decode(RECORD_KEY).ok()?
}

pub(super) fn state_of(pass: &mut Pass, shard: &str) -> Option<OperatorState> {
    pass.get::<ConfigMap>(&names::record(Kind::Shard.name(), shard))?.decode(OPERATOR_KEY).ok()?
}

/// Notes on a shard's record that its data was cut over, so that no Shard of the same name adopts it. Returns whether
/// the note is there.
pub fn mark_retired(pass: &mut Pass, shard: &str) -> bool {
    let Some(map) = pass.get::<ConfigMap>(&names::record(Kind::Shard.name(), shard)) else { return true };
    let Ok(Some(record)) = map.decode::<ShardRecord>(RECORD_KEY) else { return true };
    pass.patch(&map, patch::annotation(keys::RETIRED, Some(&record.identity)));
    map.annotation(keys::RETIRED) == Some(&record.identity)
}

/// Copies the Engine into the spec, so that the record keeps it and failover outlives a broken or deleted one.
fn define_engine(pass: &mut Pass, mut spec: ShardSpec, last: Option<&ShardSpec>) -> Result<ShardSpec, Invalid> {
    let path = Path::spec().field("engine");
    if spec.engine_definition.is_none() {
        spec.engine_definition = pass.engine(&spec.tablets.engine, &path)?.definition;
    }
    last.iter().try_for_each(|last| check_engine(&spec, last)).map(|()| spec)
}

fn check_engine(spec: &ShardSpec, last: &ShardSpec) -> Result<(), Invalid> {
    let definitions = spec.engine_definition.as_ref().zip(last.engine_definition.as_ref());
    let Some(field) = definitions.and_then(|(new, old)| new.describe().breaks_with(&old.describe())) else {
        return Ok(());
    };
    let fix = format!("in Engine {}, spec.{field} is fixed once in use; put it back", spec.tablets.engine);
    Err(Path::spec().field("engine").invalid(fix))
}

/// Checks what the schema cannot: whether a volume is bound, and storage that a pool inherits or ceases to inherit.
fn check_storage(pass: &Pass, spec: &ShardSpec, last: &ShardSpec) -> Result<(), Invalid> {
    let before = last.tablets.all_pools();
    for (index, pool) in spec.tablets.all_pools().iter().enumerate() {
        let Some(old) = before.iter().find(|old| old.name == pool.name) else { continue };
        let path = index.checked_sub(1).map_or(Path::spec(), |index| Path::spec().field("pools").index(index));
        let fix = "ephemeral is immutable; put it back, and add another pool";
        path.field("storage").require(old.storage.ephemeral == pool.storage.ephemeral, fix)?;
        if old.storage.class_name != pool.storage.class_name {
            let claims = pass.related_with_label::<PersistentVolumeClaim>(keys::POOL, pool.name);
            let is_unused = claims.iter().all(|claim| claim.is_retired || !claim.names_data);
            let fix = "className is immutable once a volume is bound; put it back, and add a pool to use another class";
            path.field("storage").require(is_unused, fix)?;
        }
    }
    Ok(())
}

fn validate(spec: ShardSpec) -> Result<(ShardSpec, Description), Invalid> {
    let engine = spec.engine()?;
    spec.validate(&engine)?;
    Ok((spec, engine))
}

/// A new Shard gets retained data only if it has the same Cluster, engine, database, key range and kind of storage.
fn check_successor(stored: &OperatorState, spec: &ShardSpec, subject: &Object) -> Result<(), Stall> {
    let name = subject.name();
    if stored.cluster != cluster_of(subject) {
        let whose = stored
            .cluster
            .as_ref()
            .map_or("a Shard outside any Cluster".into(), |cluster| format!("Cluster {cluster}"));
        return Err(Stall::of(
            Reason::NameCollision,
            format!(
                "metadata.name: the volumes of {name} were retained for {whose}; choose another name, or delete them"
            ),
        ));
    }
    let Some(last) = &stored.spec else { return Ok(()) };
    let fields = [
        ("engine", last.tablets.engine.clone(), spec.tablets.engine.clone()),
        ("database", last.tablets.database.clone(), spec.tablets.database.clone()),
        ("keyRange", last.key_range.to_string(), spec.key_range.to_string()),
        ("storage.ephemeral", last.tablets.storage.ephemeral.to_string(), spec.tablets.storage.ephemeral.to_string()),
    ];
    fields.into_iter().try_for_each(|(field, was, is)| {
        let fix = format!("the retained volumes of {name} were made with {was}; set it back, or delete them");
        Path::spec().field(field).require(was == is, fix)
    })?;
    Ok(check_engine(spec, last)?)
}

/// Makes a record from the volumes and pods that exist. Any of them may have the newest data, so the first election
/// waits for all.
fn rebuild(pass: &mut Pass, subject: &Object, spec: &ShardSpec, engine: &Description) -> ShardRecord {
    let mut record = ShardRecord { identity: subject.uid().into(), ..ShardRecord::default() };
    let pools = spec.tablets.all_pools();
    let claims =
        pass.related_of_kind(Kind::PersistentVolumeClaim).filter(|claim| claim.annotation(keys::RETIRED).is_none());
    for holder in claims.chain(pass.related_of_kind(Kind::Pod)).filter(|holder| !holder.terminating()) {
        let (Some(pool), Some(identity)) = (holder.label(keys::POOL), holder.annotation(keys::IDENTITY)) else {
            continue;
        };
        let kind = pools.iter().find(|other| other.name == pool).map(|pool| pool.kind).unwrap_or_default();
        record.identity = identity.into();
        record.tablets.insert(holder.name().into(), Member { pool: pool.into(), kind, ..Member::default() });
    }
    if !record.tablets.is_empty() {
        let members =
            record.tablets.iter().filter(|(_, member)| member.may_lead()).map(|(name, _)| name.clone()).collect();
        let sync = spec.tablets.durability(engine) == Durability::Sync;
        record.quorums = vec![Quorum { epoch: 1, leader: None, members, acks: 1, sync }];
        record.leadership =
            Leadership::Electing { previous: None, cause: "the shard's record was lost".into(), planned: None };
    }
    record
}
