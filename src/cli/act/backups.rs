//! `backup` and `restore`.

use jiff::{SignedDuration, Timestamp};

use super::{Session, requests::request, running};
use crate::{
    api::{
        self,
        backup::{
            Time,
            requests::{BackupSpec, RestoreSpec},
        },
        object::{Key, Kind},
    },
    cli::{
        Result,
        target::{self, Target},
    },
};

#[derive(clap::Args)]
pub struct Backup {
    /// A Cluster, or shard/NAME
    #[arg(value_name = "CLUSTER")]
    target: Target,
    /// Restore it into a scratch tablet, and check it
    #[arg(long)]
    verify: bool,
}

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("moment").required(true))]
pub struct Restore {
    /// A Cluster, or shard/NAME
    #[arg(value_name = "CLUSTER")]
    target: Target,
    /// The moment, such as 2026-12-26T09:30:00Z or "10m ago"
    #[arg(long, group = "moment", value_parser = moment)]
    time: Option<Time>,
    /// A backup, as `backups` lists it
    #[arg(long, group = "moment")]
    backup: Option<String>,
    /// Go back to the volumes that this Restore replaced
    #[arg(long, group = "moment", value_name = "RESTORE")]
    undo: Option<String>,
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
    let spec = BackupSpec { cluster, shard, verify: options.verify };
    request(session, Kind::Backup, object.name(), api::json(&spec)).await.map(drop)
}

pub async fn restore(session: &Session, options: &Restore) -> Result {
    let object = session.find_active(&options.target).await?;
    let (cluster, shard) = subject(&object.key())?;
    // As this command, or kubectl, printed it.
    let undo = options.undo.as_deref().and_then(|name| name.rsplit('/').next()).map(Into::into);
    let spec = RestoreSpec { cluster, shard, time: options.time, backup: options.backup.clone(), undo };
    let name = request(session, Kind::Restore, object.name(), api::json(&spec)).await?;
    let (target, namespace) = (target::spell(&object), &session.namespace);
    session.say(&format!("To undo it: kubectl shardwright restore {target} -n {namespace} --undo {name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_may_be_given_as_so_long_ago_but_not_as_a_bare_duration() {
        let ago = Timestamp::now().duration_since(moment("1h 30m ago").unwrap().0);
        assert!(ago.as_mins().abs_diff(90) <= 1, "{ago}");
        assert!(moment("10m").is_err() && moment("2026-12-26 09:30").is_err());
    }
}
