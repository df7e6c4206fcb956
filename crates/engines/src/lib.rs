//! The drivers of the built-in engines, and the one that runs the commands of an Engine. A driver decides nothing.

pub mod client;
mod commands;
pub mod etcd;
pub mod postgres;
#[cfg(test)]
mod released;
pub mod valkey;

use std::path::Path;

use agent::driver::Context;
use agent::inputs::Inputs;
use agent::process::Processes;
use agent::{Error, Options, Result, volume};
use protocol::pod_layout::VOLUME_DIRECTORY;
use protocol::split_preview::{Proposal, SplitPreview};

/// Runs the agent, with the driver of the pod's engine.
pub async fn run(options: Options) -> Result {
    let context = Context::open(options, Processes::start()?).await?;
    match context.inputs.settings.engine.as_str() {
        "postgres" => Box::pin(agent::supervise::<postgres::Postgres>(context)).await,
        "valkey" => Box::pin(agent::supervise::<valkey::Valkey>(context)).await,
        "etcd" => Box::pin(agent::supervise::<etcd::Etcd>(context)).await,
        _ if context.inputs.settings.definition.is_some() => {
            Box::pin(agent::supervise::<commands::Commands>(context)).await
        }
        other => Err(Error::Failed(format!("this agent has no driver for {other}"))),
    }
}

/// Runs in a process of its own, beside the agent.
pub async fn preview_split(proposal: &Proposal) -> Result<SplitPreview> {
    let Inputs { settings, accounts, .. } = Inputs::read()?;
    let preview = match settings.engine.as_str() {
        "postgres" => postgres::split::preview(&accounts.admin, proposal).await?,
        "valkey" => valkey::split::preview(&accounts.admin.password, proposal).await?,
        other => {
            return Err(Error::Failed(format!(
                "only PostgreSQL's and Valkey's data can be looked at, and this is {other}"
            )));
        }
    };
    Ok(SplitPreview { bytes: volume::size(&Path::new(VOLUME_DIRECTORY).join("data")), ..preview })
}
