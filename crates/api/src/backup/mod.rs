//! Backups: what a manifest says of them, and the Backup and Restore resources.

pub mod key;
pub mod requests;
pub mod schedule;

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use protocol::backup::{RestorePoint, Target};
use protocol::{Completions, Location, OBJECT_NAME, Time, is_default};
use protocol::{Duration, LongDuration};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::schedule::Schedule;
use crate::engine::Description;
use crate::template::check_keys;
use crate::validate::{Invalid, Path};

const DEFAULT_KEEP_DAYS: u16 = 14;

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupPolicy {
    #[serde(flatten)]
    #[serde_with(skip_apply)]
    pub location: Location,
    /// Annotations for the ServiceAccounts that reach the store, as workload identity needs them.
    pub service_account_annotations: BTreeMap<String, String>,
    /// When to take backups, as in a crontab. If unset, each shard has its own minute between 03:00 and 04:00.
    #[schemars(length(max = 128))]
    pub schedule: Option<String>,
    /// The schedule's time zone, such as `Europe/Paris`; UTC if unset.
    #[schemars(length(max = 64))]
    pub time_zone: Option<String>,
    /// How far back it must be possible to restore; 14 if unset. The newest good backup is never removed.
    pub keep_days: Option<u16>,
    /// How often PostgreSQL gets a full backup; `7d` if unset. Those between hold only the blocks that changed. With 0, all are full.
    pub full_every: Option<LongDuration>,
    /// How often the log is stored, from `1s` to `1m`; `2s` if unset. Losing every volume costs about that much.
    pub log_interval: Option<Duration>,
    /// Restores each scheduled backup into a scratch tablet, and checks it.
    pub verify: bool,
    /// In a Cluster: the tablet groups, or `master`, that are not backed up.
    #[schemars(length(max = 33))]
    pub exclude: Vec<String>,
    /// Whether a shard without volumes starts from its latest data in the store; true if unset.
    pub recover: Option<bool>,
}

impl BackupPolicy {
    pub fn keep_days(&self) -> u16 {
        self.keep_days.unwrap_or(DEFAULT_KEEP_DAYS)
    }

    pub fn full_every(&self) -> Duration {
        self.full_every.map_or(Duration::seconds(7 * 24 * 3600), |every| every.0)
    }

    pub fn recovers(&self) -> bool {
        self.recover != Some(false)
    }

    pub fn schedule_of(&self, shard: &str) -> Result<Schedule, Invalid> {
        Schedule::new(self.schedule.as_deref(), self.time_zone.as_deref(), shard, &Path::spec().field("backup"))
    }

    /// `groups` are the names that `exclude` may have.
    pub fn validate(&self, groups: &[&str]) -> Result<(), Invalid> {
        let path = Path::spec().field("backup");
        validate_location(&self.location, &path)?;
        self.schedule_of("")?;
        let is_usable = |interval| (Duration::seconds(1)..=Duration::seconds(60)).contains(&interval);
        path.field("logInterval").require(self.log_interval.is_none_or(is_usable), "give 1s to 1m")?;
        check_keys(self.service_account_annotations.keys(), &path.field("serviceAccountAnnotations"))?;
        validate_exclusions(&self.exclude, groups, &path)
    }
}

/// The annotations of the ServiceAccounts that reach the stores, if a cloud is to know those by workload identity.
pub fn workload_identity(
    policy: Option<&BackupPolicy>,
    source: Option<&RestoreFrom>,
) -> Option<BTreeMap<String, String>> {
    let mut annotations = source.map(|source| source.service_account_annotations.clone()).unwrap_or_default();
    annotations.extend(policy.iter().flat_map(|policy| policy.service_account_annotations.clone()));
    let stores = [policy.map(|policy| policy.location.clone()), source.map(|source| source.store(policy))];
    let lacks_login = stores.iter().flatten().any(|store| store.credentials_secret.is_none());
    (lacks_login || !annotations.is_empty()).then_some(annotations)
}

fn validate_exclusions(exclude: &[String], groups: &[&str], path: &Path) -> Result<(), Invalid> {
    let Some(index) = exclude.iter().position(|name| !groups.contains(&name.as_str())) else { return Ok(()) };
    let fix = match groups {
        [] => "there are no tablet groups to exclude; remove it".into(),
        _ => format!("there is no tablet group named {:?}; choose from {}", exclude[index], groups.join(", ")),
    };
    Err(path.field("exclude").index(index).invalid(fix))
}

/// The first command that an Engine would need in order to be backed up, and lacks.
pub fn missing_command(engine: &Description) -> Option<&'static str> {
    let commands = &engine.definition.as_ref()?.commands;
    let needed = [("commands.backup", &commands.backup), ("commands.restore", &commands.restore)];
    needed.into_iter().find(|(_, command)| command.is_none()).map(|(name, _)| name)
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RestoreFrom {
    /// In a Cluster: the Cluster whose backups to restore, which needs the same groups.
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    pub cluster: Option<String>,
    /// In a Shard: the Shard whose backups to restore.
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    pub shard: Option<String>,
    /// The namespace that it was in; this one if unset.
    #[schemars(length(max = 63), regex(pattern = OBJECT_NAME))]
    pub namespace: Option<String>,
    /// The moment to restore, such as `2026-12-26T09:30:00Z`; the latest if unset.
    pub time: Option<Time>,
    /// A backup to restore, in place of `time`.
    #[schemars(length(max = 300))]
    pub backup: Option<String>,
    /// Where the store holds rival histories of a shard, the one to take: a branch for each such shard.
    #[schemars(length(max = 2048))]
    pub branches: Vec<String>,
    /// In a Cluster: the tablet groups, or `master`, that start empty.
    #[schemars(length(max = 33))]
    pub exclude: Vec<String>,
    /// Annotations for the ServiceAccounts that reach the store, beside those in `backup`.
    pub service_account_annotations: BTreeMap<String, String>,
    /// Without a `url`, the store is that of `backup`.
    #[serde(flatten)]
    #[serde_with(skip_apply)]
    pub location: Location,
}

impl RestoreFrom {
    /// Its own store, or else the policy's with whatever is set here in place.
    pub fn store(&self, policy: Option<&BackupPolicy>) -> Location {
        let own = self.location.clone();
        match policy.map(|policy| policy.location.clone()) {
            Some(shared) if own.url.is_empty() => Location {
                url: shared.url,
                endpoint: own.endpoint.or(shared.endpoint),
                region: own.region.or(shared.region),
                ca_secret: own.ca_secret.or(shared.ca_secret),
                credentials_secret: own.credentials_secret.or(shared.credentials_secret),
                encryption_secret: own.encryption_secret.or(shared.encryption_secret),
            },
            _ => own,
        }
    }

    /// What it asks for of `shard`, in a resource in `namespace`.
    pub fn source(&self, policy: Option<&BackupPolicy>, namespace: &str, shard: &str) -> RestorePoint {
        RestorePoint {
            location: self.store(policy),
            namespace: self.namespace.as_deref().unwrap_or(namespace).into(),
            shard: shard.into(),
            branches: self.branches.clone(),
            target: Target::of(self.time, self.backup.as_ref()),
        }
    }

    /// `groups` is `None` for a Shard.
    pub fn validate(&self, policy: Option<&BackupPolicy>, groups: Option<&[&str]>) -> Result<(), Invalid> {
        let path = Path::spec().field("restoreFrom");
        let (field, named, other) = match groups {
            Some(_) => ("cluster", &self.cluster, &self.shard),
            None => ("shard", &self.shard, &self.cluster),
        };
        let fix = format!("name the {field} whose backups to restore, and nothing of the other kind");
        path.field(field).require(named.is_some() && other.is_none(), fix)?;
        path.field("backup").require(self.time.is_none() || self.backup.is_none(), "set time or backup, not both")?;
        let has_store = policy.is_some() || !self.location.url.is_empty();
        path.field("url").require(has_store, "no store is named; set this, or spec.backup")?;
        validate_location(&self.store(policy), &path)?;
        check_keys(self.service_account_annotations.keys(), &path.field("serviceAccountAnnotations"))?;
        validate_exclusions(&self.exclude, groups.unwrap_or_default(), &path)
    }
}

/// What the store holds. For a Cluster, what holds for all of its shards.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BackupsStatus {
    /// The newest good backup.
    pub last_backup: Option<String>,
    /// When it was finished.
    pub last_backup_at: Option<Time>,
    /// When the newest backup that passed verification was finished.
    pub last_verified_at: Option<Time>,
    /// Whether the last verification failed.
    pub verification_failed: bool,
    /// The start of the window that can be restored.
    pub restorable_from: Option<Time>,
    /// Whether any moment from then until now can be restored. If not, only those of backups can.
    pub continuous: bool,
    /// What a shard can restore from the backups of the shards that it was split from, oldest first.
    pub before_split: Vec<Period>,
    /// A shard's branch of history in the store.
    pub branch: Option<String>,
}

impl BackupsStatus {
    /// What a shard can restore, in words.
    pub fn describe(&self, has_log: bool) -> String {
        let earlier = self.before_split.iter().map(|period| period.describe(has_log));
        let latest =
            self.restorable_from.map(|from| format!("{} from {} on", Period::moments(has_log), from.rounded_up()));
        Period::list(earlier.chain(latest))
    }
}

/// The moments from `from` to `until`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Period {
    /// The first moment.
    pub from: Time,
    /// The last moment.
    pub until: Time,
}

impl Period {
    fn moments(has_log: bool) -> &'static str {
        if has_log { "any moment" } else { "the last snapshot before any moment" }
    }

    /// Both ends can be restored as they are printed.
    pub fn describe(self, has_log: bool) -> String {
        let is_brief = self.until.0.duration_since(self.from.0).as_secs() < 1;
        let from = if is_brief { self.from.into() } else { self.from.rounded_up() };
        format!("{} from {from} to {}", Self::moments(has_log), self.until.0)
    }

    pub fn list(described: impl Iterator<Item = String>) -> String {
        match &described.collect::<Vec<_>>()[..] {
            [] => "nothing can be restored".into(),
            periods => format!("what can be restored is {}", periods.join(", and ")),
        }
    }
}

/// Where a shard's data came from.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RestoredStatus {
    /// The backup; unset if a Restore was undone.
    pub backup: Option<String>,
    /// The moment that the data was brought to.
    pub time: Option<Time>,
    /// The jobs and Restores that the data had seen by then.
    pub completed: Completions,
}

/// Generated Secrets, each with its data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Secrets {
    /// By their names in the Cluster's spec. Data may depend on these, so a clone gets them too.
    pub declared: BTreeMap<String, BTreeMap<String, ByteString>>,
    /// Passwords and tokens, by their Secrets' names.
    pub logins: BTreeMap<String, BTreeMap<String, ByteString>>,
    /// Digest of the `restoreFrom` that `declared` came from.
    #[serde(skip_serializing_if = "is_default")]
    pub served: Option<String>,
}

pub fn validate_location(location: &Location, path: &Path) -> Result<(), Invalid> {
    location.address().map_err(|fix| path.field("url").invalid(fix))?;
    let is_server = |endpoint: &String| {
        endpoint.parse::<http::Uri>().is_ok_and(|uri| {
            matches!(uri.scheme_str(), Some("http" | "https")) && uri.query().is_none() && !endpoint.contains('@')
        })
    };
    let fix = "write it like https://HOST or http://HOST:PORT, without a login";
    path.field("endpoint").require(location.endpoint.iter().all(is_server), fix)?;
    let is_region = |region: &String| region.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    path.field("region").require(location.region.iter().all(is_region), "write it like eu-west-1")
}
