//! The command line.

mod connection;
mod manifests;
mod plan;
mod reference;
mod schema;
mod snapshot;
mod validate;

use std::{
    io::{IsTerminal, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{Parser, Subcommand, ValueEnum};
use tracing_subscriber::EnvFilter;

use crate::{agent, api, controller};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A Kubernetes operator for sharded, replicated systems
#[derive(Parser)]
#[command(name = "shardwright", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How the operator and the agent write their logs; RUST_LOG sets the level
    #[arg(long, global = true, env = "SHARDWRIGHT_LOG_FORMAT", default_value = "text")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Check manifests without a cluster, and print each Cluster's revision
    Validate(validate::Options),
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
    /// Run the controllers
    Operator(controller::Options),
    /// Supervise a tablet's engine
    #[command(hide = true)]
    Agent(agent::Options),
    /// Copy this program into a tablet's pod
    #[command(hide = true)]
    InstallAgent { target: PathBuf },
}

pub fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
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
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result {
    let logs = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false);
    let logs = logs.with_env_filter(
        EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,shardwright=info,kube_client=error".into()),
    );
    match cli.log_format {
        LogFormat::Text => logs.init(),
        LogFormat::Json => logs.json().init(),
    }
    let single = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match cli.command {
        Command::Validate(options) => validate::run(&options),
        Command::Plan(options) => Ok(write!(std::io::stdout(), "{}", single()?.block_on(plan::run(&options))?)?),
        Command::Snapshot(options) => {
            Ok(write!(std::io::stdout(), "{}", single()?.block_on(snapshot::run(&options))?)?)
        }
        Command::Crds { directory } => crds(directory),
        Command::Reference => Ok(write!(std::io::stdout(), "{}", reference::markdown())?),
        Command::Operator(options) => Ok(tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .enable_all()
            .build()?
            .block_on(controller::run(options))?),
        Command::Agent(options) => Ok(single()?.block_on(agent::run(options))?),
        Command::InstallAgent { target } => Ok(agent::install(&target)?),
    }
}

fn crds(directory: Option<PathBuf>) -> Result {
    for (file, yaml) in api::crds::files()? {
        match &directory {
            Some(directory) => {
                std::fs::write(directory.join(&file), yaml).map_err(|error| format!("cannot write {file}: {error}"))?
            }
            None => write!(std::io::stdout(), "---\n{yaml}")?,
        }
    }
    Ok(())
}
