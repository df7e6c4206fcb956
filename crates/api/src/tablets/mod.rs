//! What a tablet group, a master and a Shard have in common.

mod access;
pub mod host_rules;
pub mod import;
pub mod pooler;
pub mod typed;

use std::collections::BTreeMap;

use protocol::access::Database;
use protocol::pod_layout::AGENT_DIRECTORY;
use protocol::{Duration, Failover, OBJECT_NAME, PoolType, is_default};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::access::{Exposure, Tls, User};
use crate::engine::{Coordination, Description, Feature, built_in};
use crate::import::ImportFrom;
use crate::names::{ENGINE_CONTAINER, MAIN_POOL};
use crate::parts::{ConfigSource, Resources, Retention, SecretRef, Storage, SwitchoverJobs};
use crate::pooler::Pooler;
use crate::template::{PodTemplate, VOLUME_PREFIX, init_containers};
use crate::validate::{Invalid, NAME_PATTERN, Path};

pub const MAX_TABLETS: u32 = 32;

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tablets {
    /// `postgres`, `valkey`, `etcd`, or the name of an Engine in this namespace. Immutable.
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "engine is immutable; put it back, and add a group for the other engine"}]))]
    #[serde_with(skip_apply)]
    pub engine: String,
    /// The engine's stock image.
    #[schemars(length(min = 1))]
    #[serde_with(skip_apply)]
    pub image: String,
    /// PostgreSQL's major version in `image`. Raising both upgrades the data.
    #[schemars(range(min = 14, max = 999))]
    pub major_version: Option<u32>,
    /// The size of the main pool, whose tablets may lead.
    #[schemars(range(min = 1, max = 32))]
    #[serde_with(skip_apply)]
    pub replicas: u32,
    /// Each tablet's volume.
    #[serde_with(skip_apply)]
    pub storage: Storage,
    /// Requests and limits of the engine's container.
    pub resources: Resources,
    /// The engine's own settings, as text, numbers or booleans. Those that govern replication and durability are refused.
    #[schemars(schema_with = "crate::parts::config_schema")]
    pub config: BTreeMap<String, String>,
    /// A pod template, strategic-merged over the generated pod, whose main container is `engine`.
    pub template: Option<PodTemplate>,
    /// The zones that tablets may run in; any if unset.
    pub zones: Vec<String>,
    /// Whether an even spread over zones is `Preferred` (the default) or `Required`.
    pub zone_spread: ZoneSpread,
    /// Further pools of tablets.
    #[schemars(length(max = 8), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub pools: Vec<Pool>,
    /// A Secret with the application's `username` and `password`; generated if unset.
    pub credentials: Option<SecretRef>,
    /// The application's database. Immutable.
    #[serde(default = "default_database")]
    #[schemars(length(min = 1, max = 63))]
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "database is immutable; put it back"}]))]
    #[serde_with(skip_apply)]
    pub database: String,
    /// How PostgreSQL sorts and classifies text in new data: a locale of the image, such as `en_US.UTF-8`, or of ICU, such as
    /// `de-DE-x-icu`. If unset, `C.UTF-8`, or what an import has. Data that exists keeps its own.
    #[schemars(length(max = 63), regex(pattern = r"^[A-Za-z][A-Za-z0-9_.@-]*$"))]
    pub locale: Option<String>,
    /// A Secret whose values are scripts, run in key order as superuser when the data is first created.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub init_script_secret: Option<String>,
    /// A PostgreSQL server whose database becomes the first data of a new shard.
    pub import_from: Option<ImportFrom>,
    /// Encryption. If unset, a new shard is `Optional` if its engine has TLS and can reload it, and otherwise `Off`.
    pub tls: Option<Tls>,
    /// Further accounts. One that is removed can no longer log in, and what it owns stays.
    #[schemars(length(max = 64), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub users: Vec<User>,
    /// Further databases, or extensions for the application's. One that is removed is not dropped.
    #[schemars(length(max = 64), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub databases: Vec<Database>,
    /// Lines of PostgreSQL's `pg_hba.conf`, in place of the one that admits everybody who has a password.
    #[schemars(length(max = 128), inner(length(max = 1024)))]
    pub hba: Vec<String>,
    /// How each shard's leader and replicas Services are exposed.
    pub service: Exposure,
    /// PgBouncer in front of each shard, which hides planned changes of leader from clients. Only for PostgreSQL.
    pub pooler: Option<Box<Pooler>>,
    /// `Sync` or `Async`. The default is `Sync` where the engine has it and more than one tablet may lead. Valkey's router waits for followers unless this is `Async`.
    pub durability: Option<Durability>,
    /// Automatic replacement of a failed leader.
    pub failover: Failover,
    /// Jobs that take part in a switchover, in place of the engine's.
    pub switchover: Option<SwitchoverJobs>,
    /// Zones in which the leader should be, when it can.
    pub preferred_leader_zones: Vec<String>,
    /// How long a tablet must be ready to count as available; 30 if unset.
    #[schemars(range(min = 0, max = 86400))]
    pub min_ready_seconds: Option<u32>,
    /// Only the shard's own pods reach the agent's and the peer port. `Open` lets anybody reach the others, `Closed` leaves
    /// those to your own policies, `Auto` is `Closed` while one of yours selects the tablets and otherwise `Open`, and `None`
    /// makes no NetworkPolicy. The chart's `networkPolicy` (`Auto`) if unset.
    pub network_policy: NetworkPolicy,
    /// Tablets to remove first when a pool shrinks.
    pub retire: Vec<String>,
    /// ConfigMaps and Secrets whose content restarts the tablets when it changes.
    #[schemars(length(max = 32))]
    pub restart_on: Vec<ConfigSource>,
}

fn default_database() -> String {
    "app".into()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pool {
    /// The pool's name.
    #[schemars(length(max = 40), regex(pattern = NAME_PATTERN))]
    pub name: String,
    /// `Replica` may lead. `ReadOnly` only serves reads. `Voter` votes and never leads. Immutable.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "type is immutable; add another pool"}]))]
    pub r#type: PoolType,
    /// How many tablets.
    #[schemars(range(min = 0, max = 32))]
    pub replicas: u32,
    /// Allowed zones, in place of the group's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub zones: Vec<String>,
    /// Volumes, in place of the group's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub storage: Option<Storage>,
    /// Requests and limits, in place of the group's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resources: Option<Resources>,
    /// Engine settings, merged over the group's.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "crate::parts::config_schema")]
    pub config: BTreeMap<String, String>,
    /// A pod template, merged over the group's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub template: Option<PodTemplate>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ZoneSpread {
    #[default]
    Preferred,
    Required,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum NetworkPolicy {
    #[default]
    Auto,
    Open,
    Closed,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Durability {
    Sync,
    Async,
}

/// A pool with everything that it inherits from its group filled in.
#[derive(Clone, Debug)]
pub struct PoolSettings<'a> {
    pub name: &'a str,
    pub kind: PoolType,
    pub replicas: u32,
    pub zones: &'a [String],
    pub storage: &'a Storage,
    pub resources: &'a Resources,
    pub config: BTreeMap<String, String>,
    pub templates: Vec<&'a PodTemplate>,
}

impl Tablets {
    /// The main pool, then the others.
    pub fn all_pools(&self) -> Vec<PoolSettings<'_>> {
        let main = self.main_pool();
        let others = self.pools.iter().map(|pool| PoolSettings {
            name: &pool.name,
            kind: pool.r#type,
            replicas: pool.replicas,
            zones: if pool.zones.is_empty() { &self.zones } else { &pool.zones },
            storage: pool.storage.as_ref().unwrap_or(&self.storage),
            resources: pool.resources.as_ref().unwrap_or(&self.resources),
            config: self.config.clone().into_iter().chain(pool.config.clone()).collect(),
            templates: self.template.iter().chain(&pool.template).collect(),
        });
        [main].into_iter().chain(others).collect()
    }

    pub fn main_pool(&self) -> PoolSettings<'_> {
        PoolSettings {
            name: MAIN_POOL,
            kind: PoolType::Replica,
            replicas: self.replicas,
            zones: &self.zones,
            storage: &self.storage,
            resources: &self.resources,
            config: self.config.clone(),
            templates: self.template.iter().collect(),
        }
    }

    /// The same, with every volume kept or deleted along with the shard.
    pub fn when_deleted(mut self, retention: Retention) -> Self {
        let others = self.pools.iter_mut().filter_map(|pool| pool.storage.as_mut());
        others.chain([&mut self.storage]).for_each(|storage| storage.when_deleted = retention);
        self
    }

    /// For the features that only built-in engines have.
    pub fn engine_has(&self, feature: Feature) -> bool {
        built_in(&self.engine).has(feature)
    }

    /// How many tablets may lead.
    pub fn candidates(&self) -> u32 {
        self.all_pools().iter().filter(|pool| pool.kind == PoolType::Replica).map(|pool| pool.replicas).sum()
    }

    pub fn durability(&self, engine: &Description) -> Durability {
        let synchronous = engine.synchronous && self.candidates() > 1;
        self.durability.unwrap_or(if synchronous { Durability::Sync } else { Durability::Async })
    }

    pub fn min_ready(&self) -> std::time::Duration {
        std::time::Duration::from_secs(self.min_ready_seconds.unwrap_or(30).into())
    }

    pub fn validate(&self, path: &Path, engine: &Description) -> Result<(), Invalid> {
        let total = self.pools.iter().fold(self.replicas, |total, pool| total.saturating_add(pool.replicas));
        let limit = format!("a shard has from 1 to {MAX_TABLETS} tablets, its pools included, not {total}");
        path.field("replicas").require(self.replicas > 0 && total <= MAX_TABLETS, limit)?;
        if total > 1
            && let Some(why) = engine.lacks(Feature::Replication)
        {
            return Err(path.field("replicas").invalid(format!("{why}; add that, or keep to one tablet")));
        }
        path.field("failover.delay").require(self.failover.delay >= Duration::seconds(1), "allow at least 1s")?;
        path.field("database").require(!self.database.contains(char::is_control), "remove the control character")?;
        self.validate_against_engine(path, engine)?;
        self.validate_access(path, engine)?;
        self.storage.validate(&path.field("storage"))?;
        Invalid::all(self.config_problems(path, engine))?;
        self.validate_pooler(path)?;
        let validate_template = |overlay: &PodTemplate, path: &Path| {
            validate_overlay(overlay, &path.field("template"), ENGINE_CONTAINER, Some(&engine.data_path))
        };
        self.template.iter().try_for_each(|overlay| validate_template(overlay, path))?;

        let path = path.field("pools");
        path.require_unique(self.pools.iter().map(|pool| pool.name.as_str()))?;
        for (index, pool) in self.pools.iter().enumerate() {
            let path = path.index(index);
            path.field("name").require(pool.name != MAIN_POOL, "main is the group's own pool; choose another name")?;
            let unfit = match pool.r#type {
                PoolType::Replica => false,
                PoolType::ReadOnly => engine.coordination == Coordination::Consensus,
                PoolType::Voter => !engine.has(Feature::Voters),
            };
            path.field("type")
                .require(!unfit, format!("{} has no {:?} tablets; choose another type", self.engine, pool.r#type))?;
            pool.storage.iter().try_for_each(|storage| storage.validate(&path.field("storage")))?;
            pool.template.iter().try_for_each(|overlay| validate_template(overlay, &path))?;
        }
        Ok(())
    }

    pub fn config_problems(&self, path: &Path, engine: &Description) -> Vec<Invalid> {
        let pools = self.pools.iter().enumerate().map(|(index, pool)| (path.field("pools").index(index), &pool.config));
        let configs = [(path.clone(), &self.config)].into_iter().chain(pools);
        configs.flat_map(|(path, config)| engine.config_problems(config, &path.field("config"))).collect()
    }

    fn validate_against_engine(&self, path: &Path, engine: &Description) -> Result<(), Invalid> {
        let name = &self.engine;
        let consensus = engine.coordination == Coordination::Consensus;
        let refusals = [
            (
                "durability",
                self.durability == Some(Durability::Sync) && !engine.synchronous,
                match engine.has(Feature::Router) {
                    true => "replicates asynchronously, and its router waits for followers by default",
                    false => "replicates asynchronously",
                },
            ),
            ("durability", self.durability == Some(Durability::Async) && consensus, "always commits on a quorum"),
            ("failover.enabled", !self.failover.enabled && consensus, "elects its own leader"),
            (
                "majorVersion",
                self.major_version.is_some() && !engine.has(Feature::MajorUpgrade),
                "is upgraded by its image alone",
            ),
            ("locale", self.locale.is_some() && !engine.has(Feature::Locale), "has no locale"),
            (
                "initScriptSecret",
                self.init_script_secret.is_some() && !engine.has(Feature::InitScripts),
                "runs no init scripts",
            ),
        ];
        refusals.into_iter().try_for_each(|(field, refused, why)| {
            path.field(field).require(!refused, format!("{name} {why}; remove this field"))
        })
    }
}

/// An overlay may add to the generated pod, but not take the agent's parts away. The agent runs in the container `main`.
pub(super) fn validate_overlay(
    overlay: &PodTemplate,
    path: &Path,
    main: &str,
    data_path: Option<&str>,
) -> Result<(), Invalid> {
    let template = overlay.validate(path)?;
    let Some(spec) = &template.spec else { return Ok(()) };
    let path = path.field("spec");
    let ours = "Shardwright sets this for the agent; remove it";
    let overridden = [
        ("hostname", spec.hostname.is_some()),
        ("subdomain", spec.subdomain.is_some()),
        ("restartPolicy", spec.restart_policy.as_ref().is_some_and(|policy| policy != "Always")),
        ("automountServiceAccountToken", spec.automount_service_account_token == Some(false)),
    ];
    overridden.into_iter().try_for_each(|(field, set)| path.field(field).require(!set, ours))?;
    for (index, container) in init_containers(&template).iter().enumerate() {
        let fix = format!("names that start with {VOLUME_PREFIX} are reserved; rename the container");
        path.field("initContainers")
            .index(index)
            .field("name")
            .require(!container.name.starts_with(VOLUME_PREFIX), fix)?;
    }
    for (index, container) in spec.containers.iter().enumerate() {
        let path = path.field("containers").index(index);
        if container.name != main {
            let fix = format!("give this sidecar an image, or name it {main} to change the main container");
            path.field("image").require(container.image.is_some(), fix)?;
            continue;
        }
        path.field("command").require(container.command.is_none(), ours)?;
        path.field("args").require(container.args.is_none(), ours)?;
        path.field("image").require(container.image.is_none(), "set the image beside replicas instead")?;
        for (index, variable) in container.env.iter().flatten().enumerate() {
            path.field("env").index(index).require(!variable.name.starts_with("SHARDWRIGHT_"), ours)?;
        }
        for (index, mount) in container.volume_mounts.iter().flatten().enumerate() {
            let at = std::path::Path::new(&mount.mount_path);
            let shadows = at.starts_with(AGENT_DIRECTORY) || data_path.is_some_and(|data| at.starts_with(data));
            let fix = format!("{} is mounted for the agent; choose another path", mount.mount_path);
            path.field("volumeMounts").index(index).field("mountPath").require(!shadows, fix)?;
        }
    }
    Ok(())
}
