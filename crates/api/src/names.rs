//! Names of generated objects. They are stable: changing one orphans users' data.

pub use protocol::MAIN_POOL;
use protocol::{KeyRange, digest};

pub const MASTER: &str = "master";
pub const SCHEDULER: &str = "scheduler";
pub const INIT_USER: &str = "init-user";
pub const ARCHIVE: &str = "archive";
pub const ENGINE_CONTAINER: &str = "engine";
/// A shard's component, and the main container of its pods.
pub const POOLER: &str = "pooler";
/// The main container of a router's pods.
pub const ROUTER: &str = "router";

const LABEL_LIMIT: usize = 63;
/// A StatefulSet's name and an 11-character hash must fit in a label value.
const SET_LIMIT: usize = 52;

/// `stem` + `suffix`; an overlong stem is cut and keeps its identity in a digest.
fn fit(stem: &str, suffix: &str, limit: usize) -> String {
    if stem.len() + suffix.len() <= limit {
        return format!("{stem}{suffix}");
    }
    let digest = digest(&stem);
    let kept: String = stem.chars().take(limit.saturating_sub(suffix.len() + digest.len() + 1)).collect();
    format!("{}-{digest}{suffix}", kept.trim_end_matches('-'))
}

pub fn shard(cluster: &str, group: &str, range: &KeyRange) -> String {
    if range.is_full() {
        return fit(&format!("{cluster}-{group}"), "", LABEL_LIMIT);
    }
    fit(&format!("{cluster}-{group}"), &format!("-{}", range.slug()), LABEL_LIMIT)
}

/// The name of a tablet's pod and of its volume claim.
pub fn tablet(shard: &str, pool: &str, ordinal: u32) -> String {
    let stem = if pool == MAIN_POOL { shard.to_owned() } else { format!("{shard}-{pool}") };
    fit(&stem, &format!("-{ordinal}"), LABEL_LIMIT)
}

pub fn tablet_host(tablet: &str, shard: &str, namespace: &str) -> String {
    format!("{tablet}.{}", host(shard, namespace))
}

pub fn host(service: &str, namespace: &str) -> String {
    format!("{service}.{namespace}.svc")
}

/// Every way in which a pod may spell a host.
pub fn spellings(service: &str, namespace: &str) -> [String; 4] {
    let full = host(service, namespace);
    [service.into(), format!("{service}.{namespace}"), full.clone(), format!("{full}.cluster.local")]
}

pub fn leader_service(shard: &str) -> String {
    fit(shard, "-leader", LABEL_LIMIT)
}

pub fn replicas_service(shard: &str) -> String {
    fit(shard, "-replicas", LABEL_LIMIT)
}

/// The pooler's Service, and its budget, network policy and account.
pub fn pooler(shard: &str) -> String {
    fit(shard, "-pooler", LABEL_LIMIT)
}

pub fn pooler_config(shard: &str) -> String {
    format!("{shard}.pooler")
}

pub fn pooler_reports(shard: &str) -> String {
    format!("{shard}.poolers")
}

/// The router's Service, and its budget, network policy and account. `group` is `<cluster>-<group>`.
pub fn router(group: &str) -> String {
    fit(group, "-router", LABEL_LIMIT)
}

pub fn router_config(group: &str) -> String {
    format!("{group}.router")
}

/// A Cluster's component for a group's router.
pub fn router_component(group: &str) -> String {
    format!("{ROUTER}/{group}")
}

pub fn credentials(shard: &str) -> String {
    format!("{shard}-credentials")
}

/// Takes the place of [`credentials`] where a user's Secret has that name.
pub fn connection(shard: &str) -> String {
    format!("{shard}-connection")
}

/// The application's account in every shard of a group.
pub fn group_credentials(cluster: &str, group: &str) -> String {
    format!("{cluster}-{group}.credentials")
}

/// What a shard's agents get of TLS, users and databases.
pub fn access(shard: &str) -> String {
    format!("{shard}.access")
}

/// The generated certificate authority of a Cluster, or of a Shard outside any.
pub fn authority(kind: &str, name: &str) -> String {
    format!("{name}.{}-authority", kind.to_lowercase())
}

/// A user's connection Secret. `group` is `<cluster>-<group>`, or the name of a Shard outside any Cluster.
pub fn user(group: &str, user: &str) -> String {
    let plain = user.to_lowercase().replace(['_', '.'], "-");
    format!("{group}-user-{}", plain.trim_matches('-'))
}

/// The same with one shard's address, for a `perShard` job.
pub fn user_on_shard(shard: &str, user: &str) -> String {
    self::user(&format!("{shard}.job"), user)
}

pub fn admin(shard: &str) -> String {
    format!("{shard}-admin")
}

pub fn agent_account(shard: &str) -> String {
    format!("{shard}-agent")
}

/// The dot keeps these apart from every name built from parts, which have none.
pub fn record(kind: &str, name: &str) -> String {
    format!("{name}.{}-record", kind.to_lowercase())
}

/// The Secret and the ServiceAccount through which a Cluster's generated Secrets reach the store.
pub fn secret_backup(cluster: &str) -> String {
    format!("{cluster}.secret-backup")
}

/// The ServiceAccount of a Cluster's tablets under workload identity.
pub fn store_account(cluster: &str) -> String {
    format!("{cluster}.store")
}

pub fn reports(shard: &str) -> String {
    format!("{shard}.reports")
}

pub fn shard_map(cluster: &str, group: &str) -> String {
    format!("{cluster}-{group}-shards")
}

pub fn secret(cluster: &str, name: &str) -> String {
    format!("{cluster}-{name}")
}

pub fn token(scheduler: &str) -> String {
    format!("{scheduler}-scheduler-token")
}

/// The StatefulSet and Service of an exec pool or a scheduler process.
pub fn set(owner: &str, part: &str) -> String {
    fit(&format!("{owner}-{part}"), "", SET_LIMIT)
}

pub fn set_pods(set: &str) -> String {
    format!("{set}-pods")
}

/// A Job or a request: `run` tells one from the next.
pub fn run(stem: &str, run: &str) -> String {
    fit(stem, &format!("-{run}"), LABEL_LIMIT)
}

/// A Cluster's component for the split of a shard.
pub fn split(parent: &str) -> String {
    format!("split/{parent}")
}

/// The range of the shard with this name, if it is one of the group's.
pub fn range_of(shard: &str, cluster: &str, group: &str) -> Option<KeyRange> {
    let mut bounds = shard.rsplit('-').map(|bound| if bound == "x" { "" } else { bound });
    let in_name = bounds.next().zip(bounds.next()).and_then(|(end, start)| format!("{start}-{end}").parse().ok());
    in_name.into_iter().chain([KeyRange::default()]).find(|range| self::shard(cluster, group, range) == shard)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_are_spelt_out() {
        assert_eq!(shard("shop", "db", &KeyRange::default()), "shop-db");
        assert_eq!(shard("shop", "db", &"-80".parse().unwrap()), "shop-db-x-80");
        assert_eq!(tablet("shop-db", MAIN_POOL, 2), "shop-db-2");
        assert_eq!(tablet("shop-db", "reports", 0), "shop-db-reports-0");
    }

    #[test]
    fn the_longest_names_fit_and_stay_distinct() {
        let (cluster, range) = ("c".repeat(63), "0102030405060708-1102030405060708".parse().unwrap());
        let [a, b] = ["a", "b"].map(|last| shard(&cluster, &format!("{}{last}", "g".repeat(39)), &range));
        assert_ne!(a, b);
        assert_ne!(leader_service(&a), leader_service(&b));
        for name in [leader_service(&a), replicas_service(&a), tablet(&a, &"p".repeat(40), u32::MAX), a] {
            assert!(name.len() <= 63 && !name.contains("--"), "{name}");
        }
        assert!(set(&cluster, "workers").len() <= 52);
    }
}
