//! `shardwright unpack`, which writes a backup from the store to a directory, without Kubernetes.

use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use backup::history::{self, Choice, RecoverableRange};
use backup::store::unpack::unpack;
use backup::store::{Store, catalog, commits, log, stream};
use futures::TryStreamExt;
use jiff::Timestamp;
use protocol::Time;
use protocol::backup::{RestorePoint, Target};

use super::Result;
use super::backups::{StoreFlags, read_file};
use super::connection::Connection;

#[derive(clap::Args)]
#[command(mut_arg("url", |url| url.required(true)))]
pub struct Options {
    /// As `backups` lists it, such as prod/orders-db
    #[arg(value_name = "NAMESPACE/SHARD")]
    shard: String,
    /// Where to write; it must not exist
    directory: PathBuf,
    #[command(flatten)]
    store: StoreFlags,
    /// The file from age-keygen, if the backups are encrypted
    #[arg(long)]
    key_file: Option<PathBuf>,
    /// The moment, such as 2026-12-26T09:30:00Z [default: the latest]
    #[arg(long, value_parser = |text: &str| Time::try_from(text.to_owned()))]
    time: Option<Time>,
    /// A backup, as `backups` lists it
    #[arg(long, conflicts_with = "time")]
    backup: Option<String>,
    /// The branch that counts as the latest, if several could
    #[arg(long)]
    branch: Option<String>,
}

/// Returns what to print.
pub async fn run(options: &Options, connection: &Connection) -> Result<String> {
    let (namespace, name) = (options.shard.split_once('/'))
        .or_else(|| Some((connection.given_namespace()?, &options.shard)))
        .ok_or("write the shard with its namespace, as in prod/orders-db")?;
    let (location, store) = options.store.open(options.key_file.as_deref().map(read_file).transpose()?)?;
    let (shard, latest) = (store.below(namespace).below(name), RestorePoint::latest(&location, namespace, name));
    let target = Target::of(options.time, options.backup.as_ref());
    let source = RestorePoint { target, branches: Vec::from_iter(options.branch.clone()), ..latest };
    let all = catalog::histories_for(&shard, &source.target).await?;
    let choice = history::choose(&all, &source, Timestamp::now())?;
    let choice = choice.ok_or_else(|| format!("{} holds no backup; shardwright backups lists them", shard.url("")))?;
    history::check_log_covers(&all, &choice)?;
    if !shard.codec.can_read(choice.backup.stream.recipient.as_ref()) {
        return Err(format!("backup {} is encrypted; give its key with --key-file", choice.backup.name).into());
    }

    let (branch, directory) = (shard.branch(&choice.branch), &options.directory);
    let cannot_make = |error| format!("cannot make {}: {error}; name a new directory", directory.display());
    DirBuilder::new().mode(0o700).create(directory).map_err(cannot_make)?;
    let (time, next) = match choice.log.clone() {
        Some(log) => (choice.time, unpack_postgres(&branch, &choice, log, directory).await?),
        None => {
            let mut file = fs::File::create(directory.join("snapshot"))?;
            let mut parts = std::pin::pin!(stream::download(&branch, &choice.backup.stream));
            while let Some(part) = parts.try_next().await? {
                file.write_all(&part)?;
            }
            (choice.backup.started_at, format!("It is the file {}", directory.join("snapshot").display()))
        }
    };
    Ok(format!("Unpacked {time:.0} from backup {}. {next}\n", choice.backup.name))
}

/// Leaves a data directory that replays the log beside it when it is started.
async fn unpack_postgres(
    branch: &Store,
    choice: &Choice,
    mut log: RecoverableRange,
    directory: &Path,
) -> Result<String> {
    let [data, wal] = ["data", "wal"].map(|name| directory.join(name));
    [&data, &wal].into_iter().try_for_each(|path| DirBuilder::new().mode(0o700).create(path))?;
    unpack(branch, &choice.chain, [&data, directory], drop).await?;
    if let Some(moment) = choice.stop_at {
        log.range.end = commits::end_of_moment(branch, &log, moment).await?;
    }
    let layout = log.layout();
    let segments = log.range.clone().step_by(layout.segment_size as usize).map(|start| layout.segment_name(start));
    let mut reader = log::Reader::new(branch.clone(), log);
    for name in segments.chain((2..=layout.timeline).map(|timeline| format!("{timeline:08X}.history"))) {
        reader.file(&name).await?.map(|content| fs::write(wal.join(&name), content)).transpose()?;
    }
    let settings = format!(
        "restore_command = 'cp ../wal/%f %p'\nrecovery_target_timeline = '{}'\nhot_standby = off\n",
        layout.timeline
    );
    let files = [
        ("postgresql.auto.conf", settings.as_str()),
        ("pg_hba.conf", "local all all trust\n"),
        ("recovery.signal", ""),
    ];
    files.into_iter().try_for_each(|(name, content)| fs::write(data.join(name), content))?;
    Ok(format!("Start it with: pg_ctl start -D {} -l server.log -o '-k /tmp'", data.display()))
}
