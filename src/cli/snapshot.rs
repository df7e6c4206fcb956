//! `shardwright snapshot`.

use api::Kind;
use planner::plan::{World, placement};

use super::Result;
use super::connection::Connection;

#[derive(clap::Args)]
pub struct Options {
    /// The Scheduler, which in a Cluster has the Cluster's name
    scheduler: String,
}

/// Returns what to print.
pub async fn run(options: &Options, connection: &Connection) -> Result<String> {
    let (client, namespace) = connection.open().await?;
    let mut world = World::new(jiff::Timestamp::now(), Default::default());
    for kind in [Kind::Scheduler, Kind::Workload, Kind::StatefulSet, Kind::Pod, Kind::Node] {
        world
            .objects
            .extend(client.list(&namespace, kind, "").await?.into_iter().map(|object| (object.key(), Some(object))));
    }
    Ok(format!("{:#}\n", placement::snapshot(&world, &options.scheduler)?))
}
