//! Backs generated Secrets up to an encrypted store, and restores them before any part starts. A Job does the I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use api::backup::Secrets;
use api::cluster::Part;
use api::parts::Retention;
use api::{Component, Explanation, Key, Kind, Reason, State, keys, names};
use jiff::Timestamp;
use k8s_openapi::ByteString;
use protocol::backup::{CURRENT_KEY, Origin, RestorePoint, SecretsRequest, SecretsTask};
use protocol::{RECORD_KEY, ShardRecord, cluster_directory, digest, is_default};
use serde::{Deserialize, Serialize};

use super::ClusterState;
use super::secrets::PREFIX;
use crate::observe::{ConfigMap, Job, Pod, Secret, SecretData, View};
use crate::plan::{Pass, Step, jobs};
use crate::render::account::StoreAccess;
use crate::render::{self, patch};

const FIRST_RETRY: Duration = Duration::from_secs(10);
const LAST_RETRY: Duration = Duration::from_secs(300);
/// The keys that are backed up from a shard's or a scheduler's Secret. The others are derived from these.
const LOGIN_KEYS: [&str; 3] = ["username", "password", render::connections::TOKEN_KEY];

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SecretBackup {
    /// Whether the Secrets have come back, or the Cluster had data before it had an encrypted store.
    recovered: bool,
    /// See [`Secrets::served`].
    #[serde(skip_serializing_if = "is_default")]
    served: Option<String>,
    /// Digest of what the store has.
    stored: Option<String>,
    /// The newest backup when the Secrets were stored. Storing them after each backup picks up a new encryption key.
    stored_with: Option<String>,
    /// Declared secrets that the store lacked, with the `retry` annotation at the time.
    #[serde(skip_serializing_if = "is_default")]
    not_found: Option<(Vec<String>, Option<String>)>,
    /// Whether the store has what the Cluster has.
    is_current: bool,
    run: Option<SecretBackupRun>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct SecretBackupRun {
    inputs: String,
    job: String,
    failures: u32,
    /// When the Job failed. Cleared when the next Job is made.
    failed_at: Option<Timestamp>,
    failure: Option<Explanation>,
}

impl SecretBackup {
    /// The Job whose outcome is still to be recorded.
    pub fn job(&self) -> Option<&str> {
        self.run.as_ref().filter(|run| run.failed_at.is_none()).map(|run| run.job.as_str())
    }

    fn failure(&self) -> Option<Explanation> {
        self.run.as_ref()?.failure.clone()
    }
}

impl ClusterState<'_, '_> {
    fn generated_declarations(&self) -> impl Iterator<Item = &String> + use<'_> {
        self.spec.secrets.iter().filter(|declared| declared.secret_name.is_none()).map(|declared| &declared.name)
    }

    pub fn secret_backup_problem(&self) -> Option<Explanation> {
        own_directory(self).filter(|_| !self.record.secret_backup.is_current)?;
        let failure = self.record.secret_backup.failure().map(|failure| failure.about("Secrets"));
        Some(failure.unwrap_or_else(|| Reason::FirstBackup.because("waiting for the generated Secrets to be stored")))
    }

    pub fn unstored_secrets(&self) -> Option<Explanation> {
        let not_found = self.record.secret_backup.not_found.as_ref().filter(|(names, _)| !names.is_empty());
        if let Some((names, _)) = not_found.filter(|_| self.shards.owned().any(|it| it.status.restored.is_some())) {
            return Some(Reason::SecretsNotBackedUp.because(format!(
                "the data was restored, but the secrets {} were not in the store and are new; to accept that, set the \
                 annotation {} to a new value",
                names.join(", "),
                keys::RETRY
            )));
        }
        let first = self.generated_declarations().next()?;
        (self.spec.backup.is_some() && own_directory(self).is_none()).then(|| {
            Reason::SecretsNotBackedUp.because(format!(
                "data may depend on generated Secrets such as {}, which are not backed up; set backup.encryptionSecret",
                names::secret(self.owner.name(), first)
            ))
        })
    }
}

fn own_directory(cluster: &ClusterState) -> Option<RestorePoint> {
    let policy = cluster.spec.backup.as_ref().filter(|policy| policy.location.is_encrypted())?;
    Some(RestorePoint::latest(&policy.location, &cluster.owner.namespace, &cluster_directory(cluster.owner.name())))
}

fn origin_of_secrets(cluster: &ClusterState) -> Origin {
    let policy = cluster.spec.backup.as_deref();
    let requested = cluster.spec.restore_from.as_deref().and_then(|from| {
        Some(from.source(policy, &cluster.owner.namespace, &cluster_directory(from.cluster.as_ref()?)))
    });
    Origin {
        recovery: own_directory(cluster).filter(|_| policy.is_some_and(|policy| policy.recovers())),
        requested: requested.filter(|source| source.location.is_encrypted()),
        ..Origin::default()
    }
}

/// Until the Secrets are back, returns the component that keeps everything from starting.
pub fn recover_secrets(cluster: &mut ClusterState, pass: &mut Pass) -> Option<Component> {
    let origin = origin_of_secrets(cluster);
    if cluster.record.secret_backup.recovered || origin.sources().next().is_none() {
        return None;
    }
    if cluster.record.secret_backup.run.is_none() && has_data(cluster, pass) {
        cluster.record.secret_backup.recovered = true;
        return None;
    }
    let name = format!("{PREFIX}*");
    let order = order(cluster, SecretsTask::Fetch(Box::new(origin.clone())));
    let exchange = ensure_exchange(cluster, pass, Some(&origin), SecretData::new());
    match exchange.and_then(|exchange| exchange.value(&order.answer_key())) {
        Some(answer) => {
            let Ok(fetched) = serde_json::from_str::<Secrets>(&answer) else {
                let exchange = names::secret_backup(cluster.owner.name());
                let why = format!(
                    "the Secrets that were fetched cannot be read; delete Secret {exchange} to fetch them again"
                );
                return Some(Component::of(&name, State::Failed, Reason::RestoreFailed, why));
            };
            if put_back(cluster, pass, &fetched) {
                let absent = cluster.generated_declarations().filter(|name| !fetched.declared.contains_key(*name));
                let not_found =
                    Some((absent.cloned().collect(), cluster.subject.annotation(keys::RETRY).map(Into::into)));
                cluster.record.secret_backup =
                    SecretBackup { recovered: true, served: fetched.served, not_found, ..SecretBackup::default() };
                return None;
            }
        }
        None if exchange.is_some() => _ = run_job(cluster, pass, &order, digest(&order)),
        None => {}
    }
    Some(match cluster.record.secret_backup.failure() {
        Some(failure) => Component::explained(&name, State::Failed, failure),
        None => Component::of(&name, State::Pending, Reason::Restoring, "looking for Secrets in the store"),
    })
}

/// Whether the Cluster has data, on running Shards or on retained volumes.
fn has_data(cluster: &ClusterState, pass: &mut Pass) -> bool {
    let mut is_retained = |shard: String| {
        let map = pass.get::<ConfigMap>(&names::record(Kind::Shard.name(), &shard));
        let record = map.and_then(|map| map.decode::<ShardRecord>(RECORD_KEY).ok()?);
        record.is_some_and(|record| !record.is_bootstrapping())
    };
    let mut first_shards = cluster.parts.iter().filter_map(|(group, part)| match part {
        Part::Shards { ranges, .. } => Some(names::shard(cluster.owner.name(), group, ranges.first()?)),
        _ => None,
    });
    cluster.shards.owned().any(|shard| shard.data_set().is_some()) || first_shards.any(&mut is_retained)
}

/// The Secrets with passwords and tokens that the spec has us generate, each with its owner. `fetched` may add
/// shards of other ranges, which the group restores before it gets to the spec's.
fn logins(cluster: &ClusterState, fetched: &Secrets) -> BTreeMap<String, Key> {
    let (cluster_name, mut logins) = (cluster.owner.name(), BTreeMap::new());
    for (group, part) in cluster.parts.iter() {
        match part {
            Part::Shards { tablets, ranges, .. } => {
                let admins = fetched.logins.keys().filter_map(|secret| secret.strip_suffix(&names::admin("")));
                let stored = admins.filter_map(|shard| api::names::range_of(shard, cluster_name, group));
                for shard in ranges.iter().cloned().chain(stored).map(|it| names::shard(cluster_name, group, &it)) {
                    let application = tablets.credentials.is_none().then(|| names::credentials(&shard));
                    let secrets = application.into_iter().chain([names::admin(&shard)]);
                    logins.extend(secrets.map(|secret| (secret, Kind::Shard.key(&shard))));
                }
                let generated = tablets.users.iter().filter(|user| user.secret_name.is_none());
                let secrets = generated.map(|user| names::user(&format!("{cluster_name}-{group}"), &user.name));
                logins.extend(secrets.map(|secret| (secret, cluster.owner.key.clone())));
            }
            Part::Scheduler(_) | Part::SchedulerJob(_) => {
                if cluster.spec.scheduler.as_ref().is_some_and(|scheduler| scheduler.token.is_none()) {
                    logins.insert(names::token(cluster_name), Kind::Scheduler.key(cluster_name));
                }
            }
            Part::Exec(_) | Part::Job(..) | Part::Skipped => {}
        }
    }
    logins
}

/// Writes the fetched Secrets, and returns whether all exist. The store's declared values win: no data exists yet.
fn put_back(cluster: &ClusterState, pass: &mut Pass, fetched: &Secrets) -> bool {
    let mut is_done = true;
    for declared in cluster.generated_declarations().cloned().collect::<Vec<_>>() {
        let Some(data) = fetched.declared.get(&declared) else { continue };
        let name = names::secret(cluster.owner.name(), &declared);
        let stored =
            pass.create_or_patch(render::secret::secret(&cluster.owner, &name, Retention::Retain, data.clone()));
        let stored = stored.map(|secret| Secret::of(secret).data()).unwrap_or_default();
        is_done &= data.iter().all(|(key, value)| stored.get(key) == Some(value));
    }
    for (name, owner) in logins(cluster, fetched) {
        if let Some(data) = fetched.logins.get(&name)
            && !pass.exists(Kind::Secret, &name)
        {
            let secret = render::secret::secret(&cluster.owner.child(owner), &name, Retention::Retain, data.clone());
            pass.push(Step::Create(secret));
            is_done = false;
        }
    }
    is_done
}

pub fn store_secrets(cluster: &mut ClusterState, pass: &mut Pass) {
    remove_finished_jobs(cluster, pass);
    let is_recovering =
        !cluster.record.secret_backup.recovered && origin_of_secrets(cluster).sources().next().is_some();
    if is_recovering {
        return;
    }
    if cluster.components.iter().all(Component::is_ready) {
        forget_what_was_not_found(cluster);
    }
    let Some(destination) = own_directory(cluster) else { return remove_carrier(cluster, pass) };
    let Some(current) = current_secrets(cluster, pass) else { return };
    let last_backup = cluster.backups_status().and_then(|status| status.last_backup);
    let inputs = digest(&(&current, &destination, cluster.subject.uid()));
    let data = [(CURRENT_KEY.into(), ByteString(protocol::json(&current).to_string().into_bytes()))];
    let exchange = ensure_exchange(cluster, pass, None, data.clone().into());
    let is_handed_over = exchange.is_some_and(|exchange| exchange.data() == data.into());
    let is_due = |state: &SecretBackup| state.stored.as_ref() != Some(&inputs) || state.stored_with != last_backup;
    if is_due(&cluster.record.secret_backup) && is_handed_over {
        let order = order(cluster, SecretsTask::Store(Box::new(destination)));
        if run_job(cluster, pass, &order, digest(&(&inputs, &last_backup))) {
            cluster.record.secret_backup.stored = Some(inputs.clone());
            cluster.record.secret_backup.stored_with = last_backup.clone();
        }
    } else if let Some(exchange) = exchange {
        let data = exchange.data();
        let fetched: Vec<&str> = data.keys().map(String::as_str).filter(|key| *key != CURRENT_KEY).collect();
        pass.patch(&exchange, patch::without_data(&fetched));
    }
    let state = &mut cluster.record.secret_backup;
    if !is_due(state) {
        state.run = None;
    }
    state.is_current = state.stored == Some(inputs) && state.failure().is_none();
}

/// Clears `not_found` if no data was restored, or the user has accepted the new values with `retry`.
fn forget_what_was_not_found(cluster: &mut ClusterState) {
    let has_restored = cluster.shards.owned().any(|shard| shard.status.restored.is_some());
    let retry = cluster.subject.annotation(keys::RETRY);
    let is_moot = |(names, retry_then): &mut (Vec<String>, Option<String>)| {
        names.is_empty() || !has_restored || retry_then.as_deref() != retry
    };
    cluster.record.secret_backup.not_found.take_if(is_moot);
}

/// `None` while a Secret that data depends on is missing: the store's newest copy must never lose a value.
fn current_secrets(cluster: &ClusterState, pass: &mut Pass) -> Option<Secrets> {
    let is_settled = |part: &Component| !part.name.starts_with(PREFIX) || part.is_ready();
    if !cluster.components.iter().all(is_settled) {
        return None;
    }
    let mut current = Secrets { served: cluster.record.secret_backup.served.clone(), ..Secrets::default() };
    for declared in cluster.generated_declarations().cloned().collect::<Vec<_>>() {
        let data = pass.owned::<Secret>(&names::secret(cluster.owner.name(), &declared))?.data();
        current.declared.insert(declared, data);
    }
    for (name, owner) in logins(cluster, &Secrets::default()) {
        if owner.kind == Kind::Shard {
            cluster.shards.owned_named(&owner.name)?.data_set()?;
        }
        match pass.get::<Secret>(&name) {
            Some(secret) if secret.owner().as_ref() == Some(&owner) => {
                let mut data = secret.data();
                data.retain(|key, _| LOGIN_KEYS.contains(&key.as_str()));
                current.logins.insert(name, data);
            }
            None if owner.kind == Kind::Shard => return None,
            _ => {}
        }
    }
    Some(current)
}

fn remove_carrier(cluster: &mut ClusterState, pass: &mut Pass) {
    let name = names::secret_backup(cluster.owner.name());
    for kind in [Kind::Secret, Kind::RoleBinding, Kind::Role, Kind::ServiceAccount] {
        pass.related_of_kind(kind).filter(|it| it.name() == name).for_each(|it| pass.delete(it));
    }
    let state = &mut cluster.record.secret_backup;
    (state.run, state.stored, state.is_current) = (None, None, false);
}

fn order(cluster: &ClusterState, task: SecretsTask) -> SecretsRequest {
    SecretsRequest {
        namespace: cluster.owner.namespace.clone(),
        exchange: names::secret_backup(cluster.owner.name()),
        task,
    }
}

/// Returns the Secret through which the Job gets and returns data, once it and the Job's permissions exist.
fn ensure_exchange<'w>(
    cluster: &ClusterState,
    pass: &mut Pass<'w>,
    origin: Option<&Origin>,
    data: SecretData,
) -> Option<Secret<'w>> {
    let access = StoreAccess::new(cluster.spec.backup.as_deref(), cluster.spec.restore_from.as_deref(), origin);
    let permissions = render::backup::secrets_permissions(&cluster.owner, &access).map(|it| pass.ensure(it));
    let name = names::secret_backup(cluster.owner.name());
    let exchange = pass.create_or_patch(render::secret::secret(&cluster.owner, &name, Retention::Delete, data));
    exchange.filter(|_| permissions.iter().all(Option::is_some)).map(Secret::of)
}

/// Only the Secrets' Jobs lack a component label. A failed one stays until the next is made, for its log.
fn remove_finished_jobs(cluster: &ClusterState, pass: &mut Pass) {
    let current = cluster.record.secret_backup.run.as_ref().map(|run| run.job.as_str());
    for job in pass.related::<Job>() {
        let is_over = job.end.is_some() && job.finalizers().is_empty() && current != Some(job.name());
        if is_over && job.label(keys::COMPONENT).is_none() {
            pass.delete(&job);
        }
    }
}

/// Runs the Job until it succeeds, and returns whether it has.
fn run_job(cluster: &mut ClusterState, pass: &mut Pass, order: &SecretsRequest, inputs: String) -> bool {
    let (stem, serial) = (format!("{}-secrets", cluster.owner.name()), pass.record_map().map(|it| it.object.version()));
    let unique = names::run(&stem, &digest(&(&inputs, cluster.subject.uid(), serial)));
    let begun = cluster.record.secret_backup.run.take().filter(|run| run.inputs == inputs);
    let mut run =
        begun.unwrap_or(SecretBackupRun { inputs, job: unique.clone(), failures: 0, failed_at: None, failure: None });
    let wait = FIRST_RETRY.saturating_mul(run.failures).min(LAST_RETRY);
    if run.failed_at.take_if(|at| pass.elapsed(*at, wait)).is_some() {
        run.job = unique;
    }
    let has_succeeded = run.failed_at.is_none() && follow_job(cluster, pass, order, &mut run);
    cluster.record.secret_backup.run = Some(run);
    has_succeeded
}

fn follow_job(cluster: &ClusterState, pass: &mut Pass, order: &SecretsRequest, run: &mut SecretBackupRun) -> bool {
    let Some(job) = pass.owned::<Job>(&run.job) else {
        let (image, defaults) = (&pass.world.agent_image, &cluster.spec.pod_defaults);
        let job = render::backup::secrets_job(&cluster.owner, &run.job, image, order, defaults);
        pass.push(Step::Create(pass.platform().fit_own(job)));
        return false;
    };
    let pods = jobs::job_pods(pass, &run.job);
    match jobs::outcome(pass, &job) {
        Some(Ok(())) => return true,
        Some(Err(why)) => {
            let problem = pods.iter().flat_map(Pod::failed_containers).find_map(|exit| exit.problem());
            run.failure = Some(problem.map_or(why, |problem| Explanation::from(&problem)));
            (run.failures, run.failed_at) = (run.failures + 1, Some(pass.now));
        }
        None => {
            run.failure = jobs::problem(pass, &job).filter(|it| it.is_lasting).map(|it| it.why).or(run.failure.take())
        }
    }
    false
}
