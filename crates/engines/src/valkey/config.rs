//! Valkey's configuration file.

use std::collections::BTreeMap;
use std::path::Path;

use agent::inputs::{Account, Accounts};
use agent::tls::Files;
use api::engine::tls::VALKEY_PORT;
use protocol::access::{Access, Login, Rights, TlsStage};
use protocol::pod_layout::RUN_DIRECTORY;
use sha2::{Digest, Sha256};

pub const PORT: &str = "6379";
/// A replica of a port where nobody listens is read-only, keeps its offset, and serves no replicas of its own.
pub const NOWHERE: [&str; 2] = ["127.0.0.1", "1"];
/// A `min-replicas-to-write` that no shard can meet.
pub const NEVER: &str = "1000";
/// The user that followers log in as. `CONFIG GET` shows its password to the application, so it can only replicate.
pub const REPLICATOR: &str = "shardwright-replication";

pub fn hashed(password: &str) -> String {
    format!("#{}", hex::encode(Sha256::digest(password)))
}

/// Each user with its rights.
pub fn users(accounts: &Accounts) -> [(Account, &'static [&'static str]); 3] {
    [
        (accounts.app.clone(), &["~*", "&*", "+@all", "-@admin", "+client|list", "+config|get"]),
        (accounts.derived(REPLICATOR), &["+psync", "+sync", "+replconf", "+ping"]),
        (accounts.admin.clone(), &["~*", "&*", "+@all"]),
    ]
}

/// The ACL rules of a named user. Its databases are prefixes of keys and channels.
pub fn rules(user: &Login) -> Vec<String> {
    let (keys, commands) = match user.rights {
        Rights::ReadWrite => ("~", "+@all"),
        Rights::ReadOnly => {
            ("%R~", "+@read +@connection +@transaction +@pubsub -publish -spublish +eval_ro +evalsha_ro +fcall_ro")
        }
    };
    let (patterns, beyond_keys) = if user.databases.is_empty() {
        (vec!["*".into()], "")
    } else {
        // These commands name no key, so they could show or change other users' data.
        let unconfined = "-@dangerous -scan -randomkey -function -script|flush -script|kill -pubsub -client|tracking";
        (user.databases.iter().map(|name| format!("{name}:*")).collect(), unconfined)
    };
    let patterns = patterns.iter().flat_map(|pattern: &String| [format!("{keys}{pattern}"), format!("&{pattern}")]);
    let commands =
        [commands, beyond_keys, "-@admin +info"].into_iter().flat_map(str::split_whitespace).map(String::from);
    ["on".into(), hashed(&user.password)].into_iter().chain(patterns).chain(commands).collect()
}

pub fn listening(stage: TlsStage) -> Vec<(&'static str, String)> {
    let mut settings = vec![("port", if stage.accepts_plain_clients() { PORT } else { "0" }.into())];
    if stage.accepts_tls() {
        let Files { certificate, key, authorities } = Files::paths();
        settings.extend([
            ("tls-cert-file", certificate),
            ("tls-key-file", key),
            ("tls-ca-cert-file", authorities),
            ("tls-auth-clients", "no".into()),
            ("tls-replication", if stage.dials_tls() { "yes" } else { "no" }.into()),
            ("tls-port", VALKEY_PORT.to_string()),
        ]);
    }
    settings
}

/// Where a follower reaches its leader.
pub fn peer_port(stage: TlsStage) -> String {
    if stage.dials_tls() { VALKEY_PORT.to_string() } else { PORT.into() }
}

/// The rest of a memory limit is for a follower's buffer, and for the pages that a background save copies.
pub fn defaults(memory: Option<u64>) -> BTreeMap<&'static str, String> {
    let (data, backlog, buffer) = match memory {
        Some(limit) => (limit / 10 * 7, (limit / 10).min(1 << 30), limit / 5),
        None => (0, 64 << 20, 1 << 30),
    };
    BTreeMap::from([
        ("save", String::new()),
        ("repl-diskless-sync-delay", "0".into()),
        ("maxmemory", data.to_string()),
        ("repl-backlog-size", backlog.to_string()),
        ("client-output-buffer-limit", format!("replica {buffer} 0 0")),
    ])
}

fn quote(word: &str) -> String {
    let escaped = word.bytes().map(|byte| {
        if byte.is_ascii_graphic() && !b"\"\\".contains(&byte) {
            char::from(byte).to_string()
        } else {
            format!("\\x{byte:02x}")
        }
    });
    format!("\"{}\"", escaped.collect::<String>())
}

/// A line of the configuration file. Only a few settings take several words.
fn line(name: &str, value: &str) -> String {
    let several = [
        "save",
        "client-output-buffer-limit",
        "oom-score-adj-values",
        "latency-tracking-info-percentiles",
        "loadmodule",
    ]
    .contains(&name)
        || name.starts_with("shutdown-on-");
    let words: Vec<String> =
        if several && !value.is_empty() { value.split_whitespace().map(quote).collect() } else { vec![quote(value)] };
    format!("{name} {}\n", words.join(" "))
}

/// The user's settings. A value of several lines is the setting repeated.
pub fn settings(config: &BTreeMap<String, String>) -> String {
    config
        .iter()
        .flat_map(|(name, values)| values.trim_end_matches('\n').split('\n').map(|value| line(name, value)))
        .collect()
}

/// `from_snapshot` turns the append-only file off, since the server ignores `dump.rdb` while that is on.
pub fn render(
    data: &Path,
    accounts: &Accounts,
    access: &Access,
    config: &BTreeMap<String, String>,
    memory: Option<u64>,
    from_snapshot: bool,
) -> String {
    let ours = [
        ("protected-mode", "no"),
        ("unixsocket", &format!("{RUN_DIRECTORY}/valkey.sock")),
        ("dir", &data.to_string_lossy()),
        ("appendonly", if from_snapshot { "no" } else { "yes" }),
        ("min-replicas-max-lag", "3"),
        ("min-replicas-to-write", NEVER),
    ];
    let defaults: String = defaults(memory).iter().map(|(name, value)| line(name, value)).collect();
    let users = users(accounts).map(|(account, rights)| {
        format!("user {} on {} {}\n", quote(&account.username), hashed(&account.password), rights.join(" "))
    });
    let ours = ours.map(|(name, value)| line(name, value)).concat();
    let listening: String = listening(access.stage).iter().map(|(name, value)| line(name, value)).collect();
    // A name that has become the application's would be there twice, which the server refuses.
    let named = access.users.iter().filter(|user| user.name != accounts.app.username);
    let named: String = named.map(|user| format!("user {} {}\n", quote(&user.name), rules(user).join(" "))).collect();
    format!("{defaults}{}{ours}{listening}replicaof {}\n{}{named}", settings(config), NOWHERE.join(" "), users.concat())
}
