//! PostgreSQL's configuration files.

use std::{collections::BTreeMap, fmt::Write, path::Path};

use crate::api::{
    names,
    protocol::{Quorum, RUN_DIRECTORY},
};

pub const PORT: u16 = 5432;

/// Only the pod itself can reach the socket. Everything over the network needs a password.
pub const HBA: &str = "\
local all all trust
local replication all trust
host all all all scram-sha-256
host replication all all scram-sha-256
";

/// Settings that may not be lower on a standby than in the log that it replays, with their labels in `pg_controldata`.
pub const FLOORS: [(&str, &str, u32); 4] = [
    ("max_connections", "max_connections setting", 100),
    ("max_worker_processes", "max_worker_processes setting", 8),
    ("max_prepared_transactions", "max_prepared_xacts setting", 0),
    ("max_locks_per_transaction", "max_locks_per_xact setting", 64),
];

#[derive(Clone, Debug, Default)]
pub enum Role {
    /// Neither writable nor following.
    #[default]
    Fenced,
    Following {
        address: String,
        term: u64,
    },
    Leading {
        term: u64,
        quorum: Quorum,
    },
    /// Writable, but reachable only through its socket.
    Private,
}

/// The name under which a follower acknowledges commits. The term is part of it, so a follower that has not yet
/// recorded a leader's term never counts for that leader, even one at the address that it already follows.
fn standby_name(tablet: &str, term: u64) -> String {
    names::run(tablet, &format!("t{term}"))
}

pub fn connection(address: &str, user: &str) -> String {
    format!(
        "host={address} port={PORT} user={user} passfile={RUN_DIRECTORY}/pgpass connect_timeout=3 tcp_user_timeout=10000 keepalives_idle=5"
    )
}

pub fn passfile(user: &str, password: &str) -> String {
    format!("*:*:*:{user}:{}\n", password.replace('\\', "\\\\").replace(':', "\\:"))
}

pub fn render(
    data: &Path,
    tablet: &str,
    admin: &str,
    role: &Role,
    config: &BTreeMap<String, String>,
    floors: &BTreeMap<&str, u32>,
) -> String {
    let (upstream, standbys) = match role {
        Role::Private => (String::new(), String::new()),
        Role::Leading { term, quorum } if quorum.sync && quorum.acks > 0 => {
            let names: Vec<String> =
                quorum.members.iter().map(|member| format!("\"{}\"", standby_name(member, *term))).collect();
            (String::new(), format!("ANY {} ({})", quorum.acks, names.join(", ")))
        }
        Role::Leading { .. } => (String::new(), String::new()),
        // Should anybody promote it behind the agent's back, it acknowledges nothing.
        Role::Fenced => (String::new(), "nobody".into()),
        Role::Following { address, term } => (
            format!("{} application_name={}", connection(address, admin), standby_name(tablet, *term)),
            "nobody".into(),
        ),
    };
    let defaults = [("wal_keep_size", "256MB"), ("log_checkpoints", "off")];
    let ours = [
        ("listen_addresses", if matches!(role, Role::Private) { "" } else { "*" }),
        ("port", &PORT.to_string()),
        ("unix_socket_directories", RUN_DIRECTORY),
        ("hba_file", &format!("{RUN_DIRECTORY}/pg_hba.conf")),
        ("password_encryption", "scram-sha-256"),
        ("hot_standby", "on"),
        ("max_wal_senders", "70"),
        ("wal_log_hints", "on"),
        ("wal_sender_timeout", "10s"),
        ("wal_receiver_timeout", "10s"),
        ("wal_receiver_status_interval", "1s"),
        // A reload ends this wait, so it delays only the retry after a broken connection.
        ("wal_retrieve_retry_interval", "1s"),
        // The agent decides what follows a crash.
        ("restart_after_crash", "off"),
        ("synchronous_commit", "on"),
        ("synchronous_standby_names", &standbys),
        ("primary_conninfo", &upstream),
    ];
    let floors: Vec<(&str, String)> = floors.iter().map(|(name, floor)| (*name, floor.to_string())).collect();
    let users = config.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let all =
        defaults.into_iter().chain(users).chain(floors.iter().map(|(name, floor)| (*name, floor.as_str()))).chain(ours);
    // initdb leaves the locale and the time zone there. A later line wins.
    all.fold(
        format!("include_if_exists = {}\n", quote(&data.join("postgresql.conf").to_string_lossy())),
        |mut file, (name, value)| {
            let _ = writeln!(file, "{name} = {}", quote(value));
            file
        },
    )
}

fn quote(value: &str) -> String {
    format!("'{}'", value.replace('\\', "\\\\").replace('\'', "''").replace('\n', "\\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_cannot_add_a_setting() {
        let config = BTreeMap::from([("search_path".into(), "a\\' \nfsync = 'off".into())]);
        let file = render(Path::new("/data"), "db-0", "postgres", &Role::Fenced, &config, &BTreeMap::new());
        assert!(file.contains("search_path = 'a\\\\'' \\nfsync = ''off'\n"), "{file}");
    }
}
