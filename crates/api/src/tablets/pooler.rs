//! Checks a group's pooler, and sizes its pools.

use std::collections::BTreeMap;

use protocol::Duration;

use super::{Tablets, validate_overlay};
use crate::access::{APPLICATION_USER, Exposure};
use crate::engine::{Feature, listed};
use crate::names::POOLER;
use crate::pooler::{Pooler, USUAL_POOL_SIZE, rules};
use crate::template::PodTemplate;
use crate::validate::{Invalid, Path};

const MAX_REPLICAS: u32 = 16;

/// Every other client waits meanwhile, and a deleted leader has only its grace period.
const LONGEST_DRAIN: Duration = Duration::seconds(10);

const USUAL_MAX_CONNECTIONS: u64 = 100;

/// For the superuser, the agents, and jobs that connect directly.
const SPARE_CONNECTIONS: u64 = 10;

/// Patterns of settings, and why they are ours.
const RESERVED: &[(&[&str], &str)] = &[
    (&["pool_mode"], "pooler.mode sets it"),
    (&["auth_*", "admin_users", "stats_users"], "logins come from the shard's users and hba"),
    (&["client_tls_sslmode", "client_tls_ca_file", "client_tls_cert_file", "client_tls_key_file"], "tls sets it"),
    (&["server_tls_sslmode", "server_tls_ca_file", "server_tls_cert_file", "server_tls_key_file"], "tls sets it"),
    (&["listen_*", "unix_socket_*", "so_reuseport"], "the Service and the agent depend on it"),
    (&["peer_id"], "each pod needs its own"),
    (&["server_login_retry"], "clients would be refused for that long after a change of leader"),
    (&["conffile", "logfile", "pidfile", "user"], "the agent runs the process"),
    (&["pkt_buf", "disable_pqexec", "resolv_conf"], "it cannot change while PgBouncer runs"),
];

impl Tablets {
    /// `path` is the group's.
    pub fn validate_pooler(&self, path: &Path) -> Result<(), Invalid> {
        let Some(pooler) = &self.pooler else { return Ok(()) };
        let (engine, own) = (&self.engine, path.field("pooler"));
        own.require(
            self.engine_has(Feature::Pooler),
            format!("only postgres has a pooler, and this is {engine}; remove it"),
        )?;
        validate_proxy(
            self,
            path,
            POOLER,
            pooler.replicas(),
            pooler.drain_timeout,
            &pooler.service,
            pooler.template.as_ref(),
        )?;
        Invalid::all(pooler.config.iter().filter_map(|(setting, value)| {
            Some(own.field("config").field(setting).invalid(setting_problem(setting, value)?))
        }))?;
        self.pool_size(pooler, &own).map(drop)
    }

    /// A pooler's part of the leader's connections, for its agent to share out. Nothing if the user has sized the pools.
    pub fn pooler_connections(&self, pooler: &Pooler) -> Option<u64> {
        pooler.sizes_its_pools().then(|| self.connections_for_each(pooler.replicas()))
    }

    /// An equal part of the leader's connections for each of a pooler's or a router's pods. A rollout has one pod more.
    pub fn connections_for_each(&self, replicas: u32) -> u64 {
        (self.max_connections().saturating_sub(SPARE_CONNECTIONS) / (u64::from(replicas) + 1)).max(1)
    }

    /// The connections that each user and database may open on a pooler, even if all are busy at once.
    pub fn pool_size(&self, pooler: &Pooler, path: &Path) -> Result<u64, Invalid> {
        let others = || self.databases.iter().filter(|database| database.name != self.database);
        let of_users: usize = self.users.iter().map(|user| self.databases_of(user).len().max(1)).sum();
        let pools = (1 + others().filter(|database| database.owner.is_none()).count() + of_users) as u64;
        let (replicas, limit) = (u64::from(pooler.replicas().max(1)), self.max_connections());
        let room = limit.saturating_sub(SPARE_CONNECTIONS);

        let reserve = pooler.count("reserve_pool_size", path)?.unwrap_or(0);
        // A rollout has one pod more.
        let fitting = (room / (replicas + 1) / pools).saturating_sub(reserve).clamp(1, USUAL_POOL_SIZE);
        let size = pooler.count(protocol::pooler::POOL_SIZE, path)?.unwrap_or(fitting);
        let size_path = path.field("config.default_pool_size");
        size_path.require(size > 0, "allow at least 1")?;
        let for_each_database = pooler.count("max_db_connections", path)?.filter(|most| *most > 0);
        let cap = for_each_database.map_or(u64::MAX, |most| most * (1 + others().count() as u64));
        // An idle user takes nothing from what the agent shares out, so any number of users fit.
        let pools = if pooler.sizes_its_pools() { 1 } else { pools };
        let needed = replicas * (pools * (size + reserve)).min(cap);
        if needed <= room {
            return Ok(size);
        }
        let (culprit, fix) = if size > 1 && size >= reserve {
            (size_path, "lower this")
        } else if reserve > 0 {
            (path.field("config.reserve_pool_size"), "lower this")
        } else {
            (path.clone(), "use fewer replicas or users")
        };
        Err(culprit.invalid(format!(
            "the poolers may open {needed} connections (replicas: {replicas}; pools, one for each user and database: {pools}; \
             pool size: {size}; reserve: {reserve}), and max_connections of {limit} leaves them {room}; \
             {fix}, or raise config.max_connections"
        )))
    }

    fn max_connections(&self) -> u64 {
        let of_pool = |config: &BTreeMap<String, String>| {
            let (_, value) = config.iter().find(|(setting, _)| setting.eq_ignore_ascii_case("max_connections"))?;
            value.trim().parse().ok()
        };
        let able = self.all_pools().into_iter().filter(|pool| pool.kind == protocol::PoolType::Replica);
        able.map(|pool| of_pool(&pool.config).unwrap_or(USUAL_MAX_CONNECTIONS)).min().unwrap_or(USUAL_MAX_CONNECTIONS)
    }
}

/// Checks what a pooler and a router have in common. `name` is its field in the group at `path`.
pub(crate) fn validate_proxy(
    tablets: &Tablets,
    path: &Path,
    name: &str,
    replicas: u32,
    drain_timeout: Option<Duration>,
    service: &Exposure,
    template: Option<&PodTemplate>,
) -> Result<(), Invalid> {
    let own = path.field(name);
    if let Some(index) = tablets.pools.iter().position(|pool| pool.name == name) {
        let fix = format!("the {name}'s pods have this name; choose another");
        return Err(path.field("pools").index(index).field("name").invalid(fix));
    }
    let fix = format!("use from 1 to {MAX_REPLICAS}, or remove the {name}");
    own.field("replicas").require((1..=MAX_REPLICAS).contains(&replicas), fix)?;
    let fix = format!("allow at most {LONGEST_DRAIN}, since every other client waits meanwhile");
    own.field("drainTimeout").require(drain_timeout <= Some(LONGEST_DRAIN), fix)?;
    own.field("service.leaderOnly").require(!service.leader_only, "it has one Service; remove this")?;
    service.validate(&own.field("service"))?;
    template.iter().try_for_each(|it| validate_overlay(it, &own.field("template"), name, None))?;
    let users: Vec<&str> = tablets.users.iter().map(|user| user.name.as_str()).chain([APPLICATION_USER]).collect();
    tablets.hba.iter().enumerate().try_for_each(|(index, rule)| {
        rules::Rule::check(rule, &users).map_err(|what| {
            let fix =
                format!("the {name} cannot enforce {what}; use plain names, networks and passwords, or remove it");
            path.field("hba").index(index).invalid(fix)
        })
    })
}

fn setting_problem(setting: &str, value: &str) -> Option<String> {
    if setting.is_empty() || !setting.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_') {
        return Some("a setting's name has only lowercase letters, digits and '_'".into());
    }
    if let Some((_, why)) = RESERVED.iter().find(|(patterns, _)| listed(patterns, setting)) {
        return Some(format!("Shardwright manages this setting, since {why}; remove it"));
    }
    value.contains(char::is_control).then(|| "write the value on one line, and not as a list".into())
}
