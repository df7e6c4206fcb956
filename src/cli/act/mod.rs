//! The commands that change something. Each makes one write that a user could make, and follows it to its result.

mod backups;
mod requests;
mod resources;
mod tablets;

use std::time::Duration;

use api::{Key, Object};
use protocol::values;
use runtime::client::Client;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Result;
use super::connection::Connection;
use super::output::{Format, plain, print};
use super::target::Target;

const INTERVAL: Duration = Duration::from_millis(300);
/// A wait that has nothing new to say shows that it is alive this often.
pub(super) const REMINDER: Duration = Duration::from_secs(15);

#[derive(clap::Subcommand)]
pub enum Action {
    /// Move a shard's leadership to another tablet
    Switchover(With<requests::Switchover>),
    /// Even out leaders, and perhaps tablets, over the nodes
    Rebalance(With<requests::Rebalance>),
    /// Take a backup now
    Backup(With<backups::Backup>),
    /// Bring the data back to a moment or a backup, in place, or undo that
    Restore(With<backups::Restore>),
    /// Make a tablet's pod safe to delete
    Drain(With<tablets::Drain>),
    /// Add a fresh clone, and turn a tablet down
    Replace(With<tablets::Replace>),
    /// Restart every pod, in order
    Restart(With<Named>),
    /// Let a held update go ahead
    Approve(With<resources::Approve>),
    /// Run a failed job again
    Retry(With<Named>),
    /// Stop all changes but failover and switchovers
    Pause(With<Named>),
    /// Let changes go on
    Resume(With<Named>),
    /// Stop every pod, and keep the volumes
    Stop(With<Named>),
    /// Start what was stopped
    Start(With<Named>),
}

#[derive(clap::Args)]
pub struct Named {
    /// A Cluster, a Shard, or scheduler/NAME
    #[arg(value_name = "CLUSTER")]
    target: Target,
}

#[derive(clap::Args)]
pub struct With<T: clap::Args> {
    #[command(flatten)]
    own: T,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(Clone, clap::Args)]
struct Waiting {
    /// Follow it to its result
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    wait: bool,
    /// How long to follow it; also the deadline of a switchover or rebalance [default: 2m for a switchover, else 1h]
    #[arg(long, value_parser = |text: &str| values::Duration::try_from(text.to_owned()))]
    timeout: Option<values::Duration>,
    /// Print the object at the end; progress goes to standard error
    #[arg(short, long)]
    output: Option<Format>,
}

enum Progress {
    Waiting(String),
    Done(String),
    Failed(String),
}

#[derive(Clone)]
struct Session {
    client: Client,
    namespace: String,
    waiting: Waiting,
}

impl<T: clap::Args> With<T> {
    async fn run(&self, connection: &Connection, act: impl AsyncFnOnce(&Session, &T) -> Result) -> Result {
        let (client, namespace) = connection.open().await?;
        act(&Session { client, namespace, waiting: self.waiting.clone() }, &self.own).await
    }
}

pub async fn run(action: &Action, connection: &Connection) -> Result {
    match action {
        Action::Switchover(with) => with.run(connection, requests::switchover).await,
        Action::Rebalance(with) => with.run(connection, requests::rebalance).await,
        Action::Backup(with) => with.run(connection, backups::backup).await,
        Action::Restore(with) => with.run(connection, backups::restore).await,
        Action::Drain(with) => with.run(connection, tablets::drain).await,
        Action::Replace(with) => with.run(connection, tablets::replace).await,
        Action::Restart(with) => with.run(connection, resources::restart).await,
        Action::Approve(with) => with.run(connection, resources::approve).await,
        Action::Retry(with) => with.run(connection, resources::retry).await,
        Action::Pause(with) => with.run(connection, resources::pause).await,
        Action::Resume(with) => with.run(connection, resources::resume).await,
        Action::Stop(with) => with.run(connection, resources::stop).await,
        Action::Start(with) => with.run(connection, resources::start).await,
    }
}

impl Session {
    async fn get(&self, key: &Key) -> Result<Object> {
        let found = self.client.get(&self.namespace, key).await?;
        Ok(found.ok_or_else(|| format!("there is no {key} in namespace {}", self.namespace))?)
    }

    async fn find(&self, target: &Target) -> Result<Object> {
        target.find_resource(&self.client, &self.namespace).await
    }

    /// One that is neither paused nor stopped.
    async fn find_active(&self, target: &Target) -> Result<Object> {
        unpaused(running(&self.find(target).await?)?).cloned()
    }

    fn say(&self, line: &str) -> Result {
        if self.waiting.output.is_some() {
            eprintln!("{}", plain(line));
            return Ok(());
        }
        print(&(plain(line) + "\n"))
    }

    async fn patch(&self, key: &Key, patch: &Value, what: &str) -> Result<Object> {
        let written = self.client.patch(&self.namespace, key, patch).await?;
        self.say(&format!("{key}: {what}")).map(|()| written)
    }

    async fn annotate(&self, key: &Key, name: &str, value: Option<&str>) -> Result<Object> {
        let what = value.map_or_else(|| format!("removed {name}"), |value| format!("set {name}={value}"));
        self.patch(key, &json!({"metadata": {"annotations": {name: value}}}), &what).await
    }

    /// Reads `key` until `judge` has a result, and shows each change on the way.
    async fn follow(&self, key: &Key, judge: impl AsyncFn(&Object) -> Result<Progress>) -> Result {
        // A request's own deadline has a better message, so it gets to come first.
        let patience =
            self.waiting.timeout.map_or(Duration::from_secs(3600), |timeout| timeout.0) + Duration::from_secs(3);
        let (began, mut last, mut said_at) = (Instant::now(), String::new(), Instant::now());
        let (object, result) = loop {
            let line = match self.client.get(&self.namespace, key).await {
                Ok(None) => return Err(format!("{key} was deleted").into()),
                Ok(Some(object)) if !self.waiting.wait => break (object, Ok(())),
                Ok(Some(object)) => match judge(&object).await {
                    Ok(Progress::Done(line)) => break (object, self.say(&line)),
                    Ok(Progress::Failed(line)) => break (object, Err(plain(&line).into())),
                    Ok(Progress::Waiting(line)) => line,
                    Err(error) => error.to_string(),
                },
                Err(error) if error.code().is_some_and(|code| code < 429) => return Err(error.into()),
                Err(error) => error.to_string(),
            };
            if line != last || said_at.elapsed() >= REMINDER {
                self.say(&format!("{:>4}s  {line}", began.elapsed().as_secs()))?;
                (last, said_at) = (line, Instant::now());
            }
            if began.elapsed() >= patience {
                return Err(format!("gave up waiting, though what was asked for still stands: {}", plain(&last)).into());
            }
            tokio::time::sleep(INTERVAL).await;
        };
        self.waiting.output.iter().try_for_each(|format| print(&format.render(&object.body)?)).and(result)
    }
}

fn unpaused(object: &Object) -> Result<&Object> {
    if object.at("/spec/paused") == true {
        return Err(format!("{} is paused; resume it, or its Cluster, first", object.key()).into());
    }
    Ok(object)
}

pub(super) fn running(object: &Object) -> Result<&Object> {
    if object.at("/spec/stopped") == true {
        return Err(format!("{} is stopped; start it, or its Cluster, first", object.key()).into());
    }
    Ok(object)
}

fn now() -> String {
    format!("{:.3}", jiff::Timestamp::now())
}
