//! The ports and paths of a tablet's pod, on which the operator and the agent agree.

pub const AGENT_PORT: u16 = 9190;
/// Separate from `AGENT_PORT`, which only the tablet's peers may reach.
pub const METRICS_PORT: u16 = 9191;
pub const AGENT_DIRECTORY: &str = "/.shardwright";
/// Holds the agent's binary, generated configuration and sockets.
pub const RUN_DIRECTORY: &str = "/.shardwright/run";
/// Holds an Engine's scripts and rendered files.
pub const ENGINE_DIRECTORY: &str = "/.shardwright/run/engine";
pub const SETTINGS_DIRECTORY: &str = "/.shardwright/settings";
pub const CREDENTIALS_DIRECTORY: &str = "/.shardwright/credentials";
pub const INIT_SCRIPTS_DIRECTORY: &str = "/.shardwright/init";
/// A second mount of the data volume, at a path below which no image declares a `VOLUME` of its own.
pub const VOLUME_DIRECTORY: &str = "/.shardwright/volume";
/// In an upgrade replica's pod: this prefix plus the old major version is the directory of that version's binaries.
pub const OLD_PROGRAMS: &str = "/.shardwright/run/postgres-";
