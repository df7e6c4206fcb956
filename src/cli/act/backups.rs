//! `backup` and `restore`.

use std::io::IsTerminal;

use api::backup::requests::{BackupSpec, RestoreSpec};
use api::engine::{Feature, built_in};
use api::{Key, Kind, Object, keys, text};
use jiff::{SignedDuration, Timestamp};
use protocol::Time;
use serde_json::json;

use super::requests::request;
use super::{Session, running};
use crate::cli::Result;
use crate::cli::output::{confirms, plain};
use crate::cli::target::{self, Target};

#[derive(clap::Args)]
pub struct Backup {
    /// A Cluster, or shard/NAME
    #[arg(value_name = "CLUSTER")]
    target: Target,
    /// Restore it into a scratch tablet, and check it
    #[arg(long)]
    verify: bool,
    /// Take a full one, where the schedule would take an incremental one
    #[arg(long)]
    full: bool,
}

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("moment").required(true))]
pub struct Restore {
    /// A Cluster, or shard/NAME
    #[arg(value_name = "CLUSTER")]
    target: Target,
    /// One tablet group of the Cluster, or master [default: all that are backed up]
    #[arg(long)]
    group: Option<String>,
    /// The moment, such as 2026-12-26T09:30:00Z or "10m ago"
    #[arg(long, group = "moment", value_parser = moment)]
    time: Option<Time>,
    /// A backup, as `backups` lists it
    #[arg(long, group = "moment")]
    backup: Option<String>,
    /// Go back to the volumes that this Restore replaced
    #[arg(long, group = "moment", value_name = "RESTORE")]
    undo: Option<String>,
    /// Do not ask; without a terminal, it never does
    #[arg(short, long)]
    yes: bool,
}

fn moment(text: &str) -> std::result::Result<Time, String> {
    match text.trim().parse::<SignedDuration>() {
        Ok(span) if span.is_negative() => {
            Timestamp::now().checked_add(span).map(Time).map_err(|error| error.to_string())
        }
        _ => Time::try_from(text.to_owned()).map_err(|fix| format!("{fix}, or like \"10m ago\"")),
    }
}

/// The values of `spec.cluster` and `spec.shard`.
fn subject(key: &Key) -> Result<(Option<String>, Option<String>)> {
    match key.kind {
        Kind::Cluster => Ok((Some(key.name.clone()), None)),
        Kind::Shard => Ok((None, Some(key.name.clone()))),
        _ => Err("a Scheduler has no data; name a Cluster, or write shard/NAME".into()),
    }
}

pub async fn backup(session: &Session, options: &Backup) -> Result {
    let object = session.find(&options.target).await?;
    let (cluster, shard) = subject(&running(&object)?.key())?;
    let spec = BackupSpec { cluster, shard, verify: options.verify, full: options.full };
    request(session, Kind::Backup, object.name(), protocol::json(&spec)).await.map(drop)
}

pub async fn restore(session: &Session, options: &Restore) -> Result {
    let object = session.find_active(&options.target).await?;
    let (cluster, shard) = subject(&object.key())?;
    // As this command, or kubectl, printed it.
    let undo = options.undo.as_deref().and_then(|name| name.rsplit('/').next()).map(Into::into);
    let (group, backup) = (options.group.clone(), options.backup.clone());
    let spec = RestoreSpec { cluster, shard, group, time: options.time, backup, undo };
    if spec.group.is_some() {
        check_group_is_understood(session, &spec).await?;
    }
    if !options.yes && std::io::stdin().is_terminal() {
        let shards = affected_shards(session, &object, &spec).await?;
        eprint!("{}", consequences(&session.namespace, &spec, &shards));
        if !confirms(object.name())? {
            return Err("nothing was changed".into());
        }
    }
    let name = request(session, Kind::Restore, object.name(), protocol::json(&spec)).await?;
    let (target, namespace) = (target::spell(&object), &session.namespace);
    let group = spec.group.map(|group| format!(" --group {group}")).unwrap_or_default();
    session.say(&format!("To undo it: kubectl shardwright restore {target}{group} -n {namespace} --undo {name}"))
}

/// Older CRDs would drop the field, and every group would be restored.
async fn check_group_is_understood(session: &Session, spec: &RestoreSpec) -> Result {
    if spec.cluster.is_none() {
        return Err("--group needs a Cluster; leave it out for a shard".into());
    }
    let (kind, metadata) = (Kind::Restore, json!({"generateName": "trial-", "namespace": session.namespace}));
    let body = json!({"apiVersion": kind.api_version(), "kind": kind.name(), "metadata": metadata, "spec": spec});
    match session.client.dry_run_put(Object { kind, body }, None).await?.text("/spec/group") {
        Some(_) => Ok(()),
        None => Err("--group needs a newer operator; upgrade it, or restore each of the group's shards".into()),
    }
}

async fn affected_shards(session: &Session, subject: &Object, spec: &RestoreSpec) -> Result<Vec<Object>> {
    let mut shards = session.client.list(&session.namespace, Kind::Shard, "").await?;
    let group = match &spec.undo {
        Some(undone) if spec.group.is_none() => {
            let undone = session.client.get(&session.namespace, &Kind::Restore.key(undone)).await?;
            undone.and_then(|undone| undone.parse("/spec/group"))
        }
        _ => spec.group.clone(),
    };
    shards.retain(|shard| {
        let is_meant = shard.key() == subject.key() || shard.owner() == Some(subject.key());
        let is_in_group = group.is_none() || shard.label(keys::COMPONENT) == group.as_deref();
        is_meant && is_in_group && !shard.at("/spec/backup").is_null()
    });
    if shards.is_empty() {
        let group = group.map(|group| format!(" in a group {group}")).unwrap_or_default();
        return Err(format!("{} has no shard that is backed up{group}", subject.key()).into());
    }
    Ok(shards)
}

fn consequences(namespace: &str, spec: &RestoreSpec, shards: &[Object]) -> String {
    let of_shard = |shard: &Object| {
        let since = match (spec.time, &spec.backup) {
            (Some(time), _) if built_in(text(shard.at("/spec/engine"))).has(Feature::PointInTime) => {
                format!("{:.3}", time.0)
            }
            (Some(time), _) => format!("its last snapshot before {:.3}", time.0),
            (None, Some(backup)) => format!("backup {backup}"),
            (None, None) => "the Restore".into(),
        };
        let is_ephemeral = shard.at("/spec/storage/ephemeral") == true;
        let fate = if is_ephemeral { ", FOR GOOD, since its storage is ephemeral" } else { "" };
        format!("  {} loses every write since {since}{fate}", shard.name())
    };
    let dependents = if spec.cluster.is_some() { ", and the pods that depend on them," } else { "" };
    let first = format!("In namespace {namespace}, these shards{dependents} stop until their data is replaced:");
    let last = "The present volumes are kept, and --undo goes back to them.".to_owned();
    [first].into_iter().chain(shards.iter().map(of_shard)).chain([last]).map(|line| plain(&line) + "\n").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_question_says_what_each_shard_would_lose() {
        let shard =
            |name: &str, spec| Object { kind: Kind::Shard, body: json!({"metadata": {"name": name}, "spec": spec}) };
        let shards = [
            shard("shop-db", json!({"engine": "postgres"})),
            shard("shop-cache", json!({"engine": "mariadb", "storage": {"ephemeral": true}})),
        ];
        let spec = RestoreSpec { time: Some(Time(Timestamp::UNIX_EPOCH)), ..RestoreSpec::default() };
        let said = consequences("prod", &spec, &shards);
        assert!(said.contains("shop-db loses every write since 1970-01-01T00:00:00.000Z\n"), "{said}");
        assert!(said.contains("since its last snapshot before 1970-01-01T00:00:00.000Z, FOR GOOD"), "{said}");
    }

    #[test]
    fn a_moment_may_be_given_as_so_long_ago_but_not_as_a_bare_duration() {
        let ago = Timestamp::now().duration_since(moment("1h 30m ago").unwrap().0);
        assert!(ago.as_mins().abs_diff(90) <= 1, "{ago}");
        assert!(moment("10m").is_err() && moment("2026-12-26 09:30").is_err());
    }
}
