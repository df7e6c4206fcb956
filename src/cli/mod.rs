//! The command line.

mod act;
mod backups;
mod completion;
mod connect;
mod connection;
mod destroy;
mod diff;
mod leftovers;
mod locate;
mod logs;
mod manifests;
mod output;
mod plan;
mod reference;
mod schema;
mod sharding;
mod snapshot;
mod status;
mod target;
mod unpack;
mod validate;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use tracing_subscriber::EnvFilter;

use self::connection::Connection;
use self::output::print;
use crate::controller;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A Kubernetes operator for sharded, replicated systems
#[derive(Parser)]
#[command(name = "shardwright", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How the operator and the agent write their logs; RUST_LOG sets the level
    #[arg(long, global = true, env = "SHARDWRIGHT_LOG_FORMAT", hide_short_help = true, default_value = "text")]
    log_format: LogFormat,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Show each part and tablet, what is waited for, and what to do next
    Status(status::Options),
    /// Open the engine's own client, such as psql, on a shard's leader or a follower
    Connect(connect::Options),
    /// Follow the logs of a Cluster, a shard or a tablet
    Logs(logs::Options),
    /// Show the steps that applying manifests would cause; exits with 1 if they differ, and with 2 on an error
    Diff(diff::Options),
    /// Check manifests, with the Engines that they name, without a cluster, and print each Cluster's revision
    Validate(validate::Options),
    #[command(flatten)]
    Act(act::Action),
    /// Delete a Cluster with its volumes, Secrets and records, after listing them and asking
    Destroy(destroy::Options),
    /// List the backups in the store, and the moments that can be restored
    Backups(backups::Options),
    /// Write a backup from the store to a directory, without Kubernetes
    Unpack(unpack::Options),
    /// Show which shard of a tablet group a key belongs to
    Locate(locate::Options),
    /// Show how a split would divide each table, and all that would hold it; changes nothing
    Sharding(sharding::Options),
    /// Show what a Rebalance would do
    Plan(plan::Options),
    /// Print the state of a Scheduler's pool and Workloads as JSON
    Snapshot(snapshot::Options),
    /// Print the CustomResourceDefinitions
    Crds {
        /// Write one file for each into this directory instead
        #[arg(long)]
        directory: Option<PathBuf>,
    },
    /// Print the API reference as Markdown
    Reference,
    /// Print a completion script for `shardwright`
    Completion { shell: clap_complete::Shell },
    /// Run the controllers
    Operator(controller::Options),
    /// Supervise a tablet's engine
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Agent(agent::Options),
    /// Supervise a pooler's PgBouncer
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Pooler(agent::Options),
    /// Route a group's clients to its shards
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Router(agent::Options),
    /// Copy this program into a tablet's pod
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    InstallAgent {
        target: PathBuf,
        #[command(flatten)]
        setup: agent::setup::Options,
    },
    /// Prepare a tablet's pod from inside the engine's image
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    SetUpPod(agent::setup::Options),
    /// Start the engine's client inside a tablet's pod
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    Client(engines::client::Options),
    /// Say what a split would make of the data, inside a leader's pod
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    PreviewSplit { proposal: String },
    /// Store a Cluster's generated Secrets, or fetch them
    #[cfg(target_os = "linux")]
    #[command(hide = true)]
    CarrySecrets { order: String },
}

pub fn main() -> ExitCode {
    let words: Vec<String> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    let is_named = |name: &str| words.first().is_some_and(|program| program.ends_with(name));
    if is_named("kubectl_complete-shardwright") {
        return ExitCode::from(u8::from(print(&completion::candidates(Cli::command(), &words[1..])).is_err()));
    }
    let name = if is_named("kubectl-shardwright") { "kubectl shardwright" } else { "shardwright" };
    let cli = Cli::from_arg_matches(&Cli::command().bin_name(name).get_matches()).unwrap_or_else(|error| error.exit());
    // As with `kubectl diff`, 1 is taken.
    let failure = if matches!(cli.command, Command::Diff(_)) { 2 } else { 1 };
    // A panic in a router ends one client's connection. Any other program must not go on without one of its tasks.
    if words.get(1).is_none_or(|command| command != "router") {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            std::process::abort()
        }));
    }
    match run(cli) {
        Ok(code) => code,
        // The reader, `head` perhaps, has had enough.
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(failure)
        }
    }
}

fn run(cli: Cli) -> Result<ExitCode> {
    let logs = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal() && output::wants_colour())
        .with_target(false);
    let logs = logs.with_env_filter(
        EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,shardwright=info,kube_client=off".into()),
    );
    match cli.log_format {
        LogFormat::Text => logs.init(),
        LogFormat::Json => logs.json().init(),
    }
    let single = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    let threaded = |workers| tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build();
    let connection = &cli.connection;
    match cli.command {
        Command::Status(options) => single()?.block_on(status::run(&options, connection)),
        Command::Diff(options) => return Ok(u8::from(single()?.block_on(diff::run(&options, connection))?).into()),
        Command::Connect(options) => return single()?.block_on(connect::run(&options, connection)),
        Command::Logs(options) => single()?.block_on(logs::run(&options, connection)),
        Command::Destroy(options) => single()?.block_on(destroy::run(&options, connection)),
        Command::Validate(options) => validate::run(&options),
        Command::Act(action) => single()?.block_on(act::run(&action, connection)),
        Command::Backups(options) => print(&single()?.block_on(backups::run(&options, connection))?),
        Command::Unpack(options) => print(&single()?.block_on(unpack::run(&options, connection))?),
        Command::Locate(options) => print(&single()?.block_on(locate::run(&options, connection))?),
        Command::Sharding(options) => print(&single()?.block_on(sharding::run(&options, connection))?),
        Command::Plan(options) => print(&single()?.block_on(plan::run(&options, connection))?),
        Command::Snapshot(options) => print(&single()?.block_on(snapshot::run(&options, connection))?),
        Command::Crds { directory } => crds(directory),
        Command::Reference => print(&reference::markdown()),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "shardwright", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
        Command::Operator(options) => Ok(threaded(2)?.block_on(controller::run(options))?),
        // Backups run on a thread apart from the supervisor's.
        #[cfg(target_os = "linux")]
        Command::Agent(options) => {
            let runtime = threaded(1)?;
            let result = runtime.block_on(engines::run(options));
            runtime.shutdown_background();
            Ok(result?)
        }
        #[cfg(target_os = "linux")]
        Command::Pooler(options) => Ok(single()?.block_on(agent::pooler::run(options))?),
        #[cfg(target_os = "linux")]
        Command::Router(options) => Ok(router::block_on(async || router::pod::run(options).await)??),
        #[cfg(target_os = "linux")]
        Command::InstallAgent { target, setup } => {
            Ok(agent::install(&target).and_then(|()| agent::setup::run(&setup))?)
        }
        #[cfg(target_os = "linux")]
        Command::SetUpPod(setup) => Ok(agent::setup::run(&setup)?),
        #[cfg(target_os = "linux")]
        Command::Client(options) => Ok(engines::client::run(&options)?),
        #[cfg(target_os = "linux")]
        Command::PreviewSplit { proposal } => {
            let preview = single()?.block_on(engines::preview_split(&serde_json::from_str(&proposal)?))?;
            print(&protocol::json(&preview).to_string())
        }
        #[cfg(target_os = "linux")]
        Command::CarrySecrets { order } => Ok(single()?.block_on(agent::backup::secrets::run(&order))?),
    }
    .map(|()| ExitCode::SUCCESS)
}

fn crds(directory: Option<PathBuf>) -> Result {
    for (file, yaml) in api::crds::files()? {
        match &directory {
            Some(directory) => {
                std::fs::write(directory.join(&file), yaml).map_err(|error| format!("cannot write {file}: {error}"))?
            }
            None => print(&format!("---\n{yaml}"))?,
        }
    }
    Ok(())
}
