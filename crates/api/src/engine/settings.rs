//! Checks `config`, and knows the built-in engines' settings well enough to explain a refusal.

use std::collections::BTreeMap;

use super::{Description, listed};
use crate::validate::{Invalid, Path};

/// Reserved settings: a pattern, our value if it is always the same, and why it is ours.
type Reserved = (&'static str, Option<&'static str>, &'static str);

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

/// How an engine writes true and false. YAML has made those of `on`, `off`, `yes` and `no` before we see them.
pub fn boolean(engine: &str, value: bool) -> &'static str {
    let [no, yes] = match engine {
        "postgres" => ["off", "on"],
        "valkey" => ["no", "yes"],
        "pgbouncer" => ["0", "1"],
        _ => ["false", "true"],
    };
    if value { yes } else { no }
}

/// The name that the engine's user has to have in `/etc/passwd`, if its programs look.
pub fn user_name(engine: &str) -> Option<&'static str> {
    (engine == "postgres").then_some("postgres")
}

/// For an engine whose [`Description::uri`] only some clients take: one that all do, and further ones by key.
pub fn uris<'a>(engine: &str, description: &'a Description) -> (&'a str, Vec<(&'static str, &'a str)>) {
    match description.uri.split_once('?') {
        Some((plain, _)) if engine == "postgres" => {
            let jdbc = "jdbc:postgresql://{host}:{port}/{database}?user={username}&password={password}";
            (plain, vec![("libpq-uri", &description.uri), ("jdbc-uri", jdbc)])
        }
        _ => (&description.uri, Vec::new()),
    }
}

/// The setting that sizes most of the engine's memory, with what it comes to in bytes.
pub fn main_memory<'a>(engine: &str, config: &'a BTreeMap<String, String>) -> Option<(&'a String, f64)> {
    let (name, bare_unit) = match engine {
        "postgres" => ("shared_buffers", 8192.0),
        "valkey" => ("maxmemory", 1.0),
        _ => return None,
    };
    let (name, value) = config.iter().find(|(setting, _)| setting.eq_ignore_ascii_case(name))?;
    let (number, unit) = value.split_at(value.find(char::is_alphabetic).unwrap_or(value.len()));
    let scale = match unit.to_lowercase().chars().next() {
        None => bare_unit,
        Some(letter) => 1024f64.powi("bkmgt".find(letter)? as i32),
    };
    Some((name, number.trim().parse::<f64>().ok()? * scale))
}

fn same(ours: &str, value: &str) -> bool {
    let spellings = [["on", "yes", "true", "1"], ["off", "no", "false", "0"]];
    let value = value.to_lowercase();
    ours == value || spellings.iter().any(|words| words.contains(&ours) && words.contains(&value.as_str()))
}

impl Description {
    pub fn is_reserved(&self, setting: &str) -> bool {
        listed(&self.reserved, setting)
    }

    /// Every problem of `config`. `name` is the engine's.
    pub fn config_problems(&self, name: &str, config: &BTreeMap<String, String>, path: &Path) -> Vec<Invalid> {
        let problem = |(setting, value): (&String, &String)| {
            Some(path.field(setting).invalid(self.problem(name, setting, value)?))
        };
        config.iter().filter_map(problem).collect()
    }

    fn problem(&self, engine: &str, setting: &str, value: &str) -> Option<String> {
        let plain = setting.starts_with(|c: char| c.is_ascii_alphabetic())
            && setting.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
        if !plain {
            return Some("a setting's name has only letters, digits, '_', '.' and '-'".into());
        }
        if self.is_reserved(setting) {
            let table = match engine {
                "postgres" => POSTGRES,
                "valkey" => VALKEY,
                "etcd" => ETCD,
                _ => &[],
            };
            return match table.iter().find(|(pattern, ..)| listed(&[pattern], setting)) {
                Some((_, Some(ours), _)) if same(ours, value) => None,
                Some((_, Some(ours), why)) => {
                    Some(format!("Shardwright manages this setting, and keeps it at {ours}, since {why}; remove it"))
                }
                Some((_, None, why)) => Some(format!("Shardwright manages this setting, since {why}; remove it")),
                None => Some(
                    "Shardwright manages this setting, since the agent or replication depends on it; remove it".into(),
                ),
            };
        }
        // Each line of such a value is the setting once more.
        let repeats = engine == "valkey" && setting == "loadmodule";
        let broken = value.contains(|c: char| c.is_control() && !(repeats && c == '\n'));
        broken.then(|| "write the value on one line, without control characters, and not as a list".into())
    }
}
