//! Descriptions of the engines that have a driver of their own.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use protocol::pod_layout::RUN_DIRECTORY;
use protocol::router::Protocol;
use protocol::shard_map::KeyFunction;

use super::Feature::{self, *};
use super::settings::{Dialect, Reserved};
use super::tls::{self, Tls, Verification};
use super::{Coordination, Description};
use crate::parts::{SwitchoverJob, SwitchoverJobs, Variable};
use crate::validate::{Invalid, Path};

pub const BUILT_IN_NAMES: [&str; 3] = ["postgres", "valkey", "etcd"];

static BUILT_IN: LazyLock<[Description; 3]> = LazyLock::new(|| [postgres(), valkey(), etcd()]);

/// A connection to a dead node gets no reset, so the client has to notice by itself.
const LIBPQ_URI: &str = "postgresql://{username}:{password}@{host}:{port}/{database}?connect_timeout=2\
                         &keepalives_idle=2&keepalives_interval=1&tcp_user_timeout=5000";
const JDBC_URI: &str = "jdbc:postgresql://{host}:{port}/{database}?user={username}&password={password}";

const POSTGRES: &[Reserved] = &[
    ("hot_standby", Some("on"), "the agent queries followers"),
    ("wal_log_hints", Some("on"), "rewinding an old leader needs it"),
    ("max_wal_senders", Some("70"), "each follower and clone takes some"),
    ("fsync", Some("on"), "acknowledged writes have to survive a crash"),
    ("full_page_writes", Some("on"), "recovery and rewinding need it"),
    ("synchronous_commit", Some("on"), "the field durability decides what commits wait for"),
    ("synchronous_*", None, "the field durability decides what commits wait for"),
    ("restart_after_crash", Some("off"), "the agent decides what follows a crash"),
    ("password_encryption", Some("scram-sha-256"), "logins use it"),
    ("listen_addresses", Some("*"), "Services lead to the pod's address"),
    ("port", Some("5432"), "Services and Secrets name the port"),
    ("wal_*", None, "failover depends on its timing"),
    ("primary_*", None, "the agent sets up replication"),
    ("recovery_*", None, "a follower has to replay all of its log, at once"),
    ("restore_command", None, "followers get their log from the leader"),
];
const VALKEY: &[Reserved] = &[
    ("appendonly", Some("yes"), "data has to survive a restart"),
    ("replica-read-only", Some("yes"), "only the leader takes writes"),
    ("protected-mode", Some("no"), "every login takes a password"),
    ("daemonize", Some("no"), "the agent supervises the server"),
    ("port", Some("6379"), "Services and Secrets name the port"),
    ("min-*", None, "it keeps a leader that is cut off from taking writes"),
    ("requirepass", None, "passwords come from the shard's Secrets"),
];
const ETCD: &[Reserved] = &[
    ("pre-vote", Some("true"), "a member that returns must not unseat the leader"),
    ("enable-grpc-gateway", Some("true"), "the agent speaks to it"),
    ("initial-*", None, "the agent manages the membership"),
];

/// For where an Engine cannot be looked up. It would have none of what only built-in engines declare.
pub fn built_in(name: &str) -> &'static Description {
    static OTHER: LazyLock<Description> = LazyLock::new(Description::default);
    BUILT_IN_NAMES.iter().zip(&*BUILT_IN).find(|(other, _)| **other == name).map_or(&OTHER, |(_, engine)| engine)
}

/// The engine that the field at `path` names.
pub fn find_built_in(name: &str, path: &Path) -> Result<Description, Invalid> {
    let fix = format!("there is no engine named {name:?}; use postgres, valkey or etcd, or add an Engine of that name");
    path.require(BUILT_IN_NAMES.contains(&name), fix).map(|()| built_in(name).clone())
}

fn basic_and<const N: usize>(features: [Feature; N]) -> BTreeSet<Feature> {
    Feature::BASIC.into_iter().chain(features).collect()
}

fn words(list: &str) -> Vec<String> {
    list.split_whitespace().map(Into::into).collect()
}

fn variables<const N: usize>(pairs: [(&str, &str); N]) -> Vec<Variable> {
    pairs.map(|(name, value)| Variable { name: name.into(), value: value.into() }).into()
}

fn postgres() -> Description {
    Description {
        synchronous: true,
        features: basic_and([InitScripts, Users, Roles, Databases, Extensions, HostRules, Locale, PasswordHashes, Pooler, Router, Import, MajorUpgrade, PointInTime, SplitByColumn]),
        dialect: Dialect { booleans: Some(["off", "on"]), reserved: POSTGRES, repeatable: None, memory: Some(("shared_buffers", 8192.0)) },
        tls: Tls {
            settings: &["ssl", "ssl_cert_file", "ssl_key_file"],
            verification: Some(Verification::Parameters("sslmode=verify-full&sslrootcert={caFile}")),
            ..Tls::default()
        },
        user_name: Some("postgres"),
        port: 5432,
        data_path: "/var/lib/postgresql".into(),
        user: 999,
        admin_user: "postgres".into(),
        uri: LIBPQ_URI.into(),
        further_uris: &[("libpq-uri", LIBPQ_URI), ("jdbc-uri", JDBC_URI)],
        env: variables([("PGHOST", RUN_DIRECTORY), ("PGUSER", "postgres")]),
        reserved: words(
            "allow_alter_system config_file data_directory data_sync_retry external_pid_file fsync full_page_writes
             hba_file hot_standby ident_file include* lc_messages listen_addresses max_wal_senders password_encryption port
             primary_* promote_trigger_file recovery_end_command recovery_min_apply_delay recovery_target*
             restart_after_crash restore_command synchronous_* unix_socket_* wal_log_hints wal_receiver_*
             wal_retrieve_retry_interval wal_sender_timeout",
        ),
        restart: words(
            "archive_mode autovacuum_freeze_max_age autovacuum_max_workers autovacuum_multixact_freeze_max_age
             autovacuum_worker_slots bonjour* cluster_name commit_timestamp_buffers debug_io_direct
             dynamic_shared_memory_type event_source huge_page* ignore_invalid_pages io_max_* io_method jit_provider
             logging_collector max_active_replication_origins max_connections max_files_per_process
             max_locks_per_transaction max_logical_replication_workers max_notify_queue_pages
             max_pred_locks_per_transaction max_prepared_transactions max_replication_slots max_worker_processes
             min_dynamic_shared_memory multixact_member_buffers multixact_offset_buffers notify_buffers
             old_snapshot_threshold pg_prewarm.autoprewarm pg_stat_statements.max reserved_connections
             serializable_buffers shared_buffers shared_memory_type shared_preload_libraries subtransaction_buffers
             superuser_reserved_connections track_activity_query_size track_commit_timestamp transaction_buffers
             wal_buffers wal_decode_buffer_size wal_level",
        ),
        ..Description::default()
    }
}

fn valkey() -> Description {
    Description {
        features: basic_and([Users, Router, PointInTime, SplitByKey]),
        protocol: Protocol::Valkey,
        dialect: Dialect {
            booleans: Some(["no", "yes"]),
            reserved: VALKEY,
            repeatable: Some("loadmodule"),
            memory: Some(("maxmemory", 1.0)),
        },
        tls: Tls {
            client_port: Some(tls::VALKEY_PORT),
            peer_port: None,
            settings: &[
                "tls-port",
                "tls-cert-file",
                "tls-key-file",
                "tls-ca-cert-file",
                "tls-replication",
                "tls-auth-clients",
            ],
            verification: Some(Verification::Scheme),
        },
        key_function: KeyFunction::Sha256HashTag,
        port: 6379,
        data_path: "/data".into(),
        user: 999,
        admin_user: "default".into(),
        uri: "redis://{username}:{password}@{host}:{port}/0".into(),
        reserved: words(
            "aclfile appenddirname appendfilename appendonly bind cluster-* daemonize dbfilename dir include logfile
             master* min-replicas-* min-slaves-* pidfile port primary* protected-mode rename-command
             repl-ping-* replica-read-only replicaof requirepass slave-read-only slaveof supervised unixsocket* user",
        ),
        restart: words(
            "always-show-logo crash-log-enabled databases disable-thp enable-* io-threads* loadmodule set-proc-title
             syslog-* tcp-backlog",
        ),
        ..Description::default()
    }
}

fn etcd() -> Description {
    let move_leader = SwitchoverJob {
        command: words(
            "etcdctl --endpoints=$(SHARDWRIGHT_SCHEME)://$(SHARDWRIGHT_LEADER_FQDN):$(SHARDWRIGHT_LEADER_PORT)
             move-leader $(SHARDWRIGHT_CANDIDATE_MEMBER_ID)",
        ),
        env: variables([
            ("ETCDCTL_CACERT", "$(SHARDWRIGHT_TLS_CA)"),
            ("ETCDCTL_USER", "$(SHARDWRIGHT_ADMIN_USERNAME)"),
            ("ETCDCTL_PASSWORD", "$(SHARDWRIGHT_ADMIN_PASSWORD)"),
            // Logging in hashes the password, which takes a busy node longer than the default 2 s.
            ("ETCDCTL_DIAL_TIMEOUT", "20s"),
            ("ETCDCTL_COMMAND_TIMEOUT", "20s"),
        ]),
        ..SwitchoverJob::default()
    };
    Description {
        coordination: Coordination::Consensus,
        synchronous: true,
        features: basic_and([Users, Roles, Voters, PointInTime, Revisions]),
        dialect: Dialect { reserved: ETCD, ..Dialect::default() },
        tls: Tls {
            client_port: Some(tls::ETCD_CLIENT_PORT),
            peer_port: Some(tls::ETCD_PEER_PORT),
            settings: &["cert-file", "key-file", "trusted-ca-file", "peer-cert-file", "peer-key-file", "peer-trusted-ca-file"],
            verification: Some(Verification::Scheme),
        },
        port: 2379,
        peer_port: Some(2380),
        data_path: "/var/lib/etcd".into(),
        user: 65532,
        admin_user: "root".into(),
        uri: "http://{username}:{password}@{host}:{port}".into(),
        reserved: words(
            "advertise-* config-file data-dir discovery* enable-grpc-gateway enable-v2 force-new-cluster initial-* listen-*
             name pre-vote proxy* strict-reconfig-check unsafe-* wal-dir",
        ),
        restart: words("*"),
        switchover: SwitchoverJobs { with_candidate: Some(move_leader), without_candidate: None },
        ..Description::default()
    }
}
