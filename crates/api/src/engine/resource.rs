//! The Engine resource: a database described as data.

use std::collections::BTreeMap;

use kube::CustomResource;
use protocol::pod_layout::{AGENT_PORT, METRICS_PORT};
use protocol::{Duration, is_default};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::tls::{Tls, Verification};
use super::{Coordination, Description, Feature, files};
use crate::parts::{SwitchoverJobs, Variable};
use crate::validate::{Invalid, Path};

/// The whole spec travels in an annotation of each pod, and all of those may take 256 KiB.
const SIZE_LIMIT: usize = 64 * 1024;

/// How to run the database. Only `commands.start` is required.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "shardwright.io", version = "v1alpha1", kind = "Engine", namespaced)]
#[kube(category = "shardwright", shortname = "swe")]
#[kube(doc = "A database described as data, which tablet groups and Shards in the same namespace can name.")]
#[kube(printcolumn(name = "Coordination", type_ = "string", json_path = ".spec.coordination"))]
#[kube(printcolumn(name = "Port", type_ = "integer", json_path = ".spec.port"))]
#[serde(rename_all = "camelCase")]
pub struct EngineSpec {
    /// `Replication`, where Shardwright elects the leader, or `Consensus`, where the engine does. Fixed once in use.
    #[serde(default)]
    #[serde_with(skip_apply)]
    pub coordination: Coordination,
    /// Whether `promote` makes commits wait for followers, which offers `durability: Sync`. Fixed once in use.
    pub synchronous: bool,
    /// The most followers that a commit can be made to wait for; any number if unset. Fixed once in use.
    #[schemars(range(min = 1, max = 32))]
    pub max_acknowledgements: Option<u8>,
    /// The port for clients; 8080 if unset. Fixed once in use.
    #[schemars(range(min = 1))]
    pub port: Option<u16>,
    /// A port that only the shard's own pods may reach. Fixed once in use.
    #[schemars(range(min = 1))]
    pub peer_port: Option<u16>,
    /// Where the volume is mounted; `/data` if unset. The engine's files go in `data` below it.
    #[schemars(length(max = 200), regex(pattern = r"^(/[-_a-zA-Z0-9][-._a-zA-Z0-9]*)+$"))]
    pub data_path: Option<String>,
    /// The image's numeric user and group; 65532 if unset.
    #[schemars(range(min = 1, max = 2147483647))]
    pub user: Option<u32>,
    /// The superuser's name; `admin` if unset. Fixed once in use.
    #[schemars(length(max = 63), regex(pattern = "^[-._a-zA-Z0-9]+$"))]
    pub admin_user: Option<String>,
    /// The `uri` of the Secrets, with `{username}`, `{password}`, `{host}`, `{port}` and `{database}` to fill in.
    pub uri: Option<String>,
    /// The same for TLS, where `{caFile}` is the path of `ca.crt`. Setting it says that the engine uses its certificates.
    pub tls_uri: Option<String>,
    /// Variables for the engine's container.
    pub env: Vec<Variable>,
    /// Whether `initialize` runs the files of `initScriptSecret`.
    pub init_scripts: bool,
    /// Settings that `config` may not touch. Case, and `-` against `_`, are ignored; a trailing `*` matches any ending.
    pub reserved_settings: Vec<String>,
    /// Settings that `reload` applies, written in the same way. Any other takes a restart.
    pub live_settings: Vec<String>,
    /// Jinja templates by file name, rendered into the commands' working directory.
    pub files: BTreeMap<String, String>,
    /// Executable files by name, put as they are into the working directory of commands and switchover Jobs.
    pub scripts: BTreeMap<String, String>,
    /// What the agent runs for each of its actions. One that is left out turns the matching feature off.
    #[serde_with(skip_apply)]
    pub commands: Commands,
    /// Jobs that take part in a switchover. A `Consensus` engine has no switchovers without one.
    pub switchover: SwitchoverJobs,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Commands {
    /// Runs the engine in the foreground, read-only and following nobody. Its timeout (`10m`) is for `probe` to pass.
    #[serde_with(skip_apply)]
    pub start: Command,
    /// Prints the engine's state as JSON (`2s`). Without it, the engine is well while its port is open.
    pub probe: Option<Command>,
    /// Creates the shard's first data, before the first start (`10m`).
    pub initialize: Option<Command>,
    /// Creates the two accounts, or sets their passwords (`10s`).
    pub accounts: Option<Command>,
    /// Applies `liveSettings` to the running engine (`10s`).
    pub reload: Option<Command>,
    /// Fails if the engine would not start with the `files` in its working directory, which have new settings (`8s` at most).
    pub check: Option<Command>,
    /// Fills the empty data directory from the leader, with the engine stopped (`24h`). Without it, the leader's `backup`
    /// is piped into `restore`.
    pub clone: Option<Command>,
    /// Makes the engine replicate from the leader (`1m`).
    pub follow: Option<Command>,
    /// Ends replication, and applies whatever was received (`10m`).
    pub stop_following: Option<Command>,
    /// Enables writes, and runs again when the sync set changes (`1m`). Under `Consensus`, gives a learner its vote.
    pub promote: Option<Command>,
    /// Ends writes and sessions, and lets followers take the rest of the log (`5s`).
    pub demote: Option<Command>,
    /// Under `Consensus`, on the leader: adds a member (`10s`).
    pub join: Option<Command>,
    /// Under `Consensus`, on the leader: removes a member (`10s`).
    pub leave: Option<Command>,
    /// Writes a consistent copy of the running engine's data to standard output (`24h`).
    pub backup: Option<Command>,
    /// Fills the empty data directory from such a copy on standard input, with the engine stopped (`24h`).
    pub restore: Option<Command>,
    /// On the leader after a split: deletes the rows of its siblings (`24h`). Without it, the engine has no `sharding`.
    pub trim: Option<Command>,
    /// Opens a prompt on the running engine, for `kubectl shardwright connect`.
    pub client: Option<Command>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Command {
    /// The program and its arguments, exactly as written. Values arrive in the environment.
    #[schemars(length(min = 1))]
    pub run: Vec<String>,
    /// How long it may take. If unset, the default in the command's description; those of `start`, `initialize` and `clone`
    /// count only idle time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout: Option<Duration>,
}

/// The name of one of the [`Commands`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Start,
    Probe,
    Initialize,
    Accounts,
    Reload,
    Clone,
    Follow,
    StopFollowing,
    Promote,
    Demote,
    Join,
    Leave,
}

impl Verb {
    const ALL: [Self; 12] = {
        use Verb::*;
        [Start, Probe, Initialize, Accounts, Reload, Clone, Follow, StopFollowing, Promote, Demote, Join, Leave]
    };

    fn default_timeout(self) -> Duration {
        Duration::seconds(match self {
            Self::Probe => 2,
            Self::Demote => 5,
            Self::Accounts | Self::Reload | Self::Join | Self::Leave => 10,
            Self::Follow | Self::Promote => 60,
            Self::Start | Self::Initialize | Self::StopFollowing => 600,
            Self::Clone => 24 * 3600,
        })
    }
}

impl std::fmt::Display for Verb {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = format!("{self:?}");
        write!(f, "commands.{}{}", name[..1].to_lowercase(), &name[1..])
    }
}

impl Commands {
    pub fn get(&self, verb: Verb) -> Option<&Command> {
        match verb {
            Verb::Start => return Some(&self.start),
            Verb::Probe => &self.probe,
            Verb::Initialize => &self.initialize,
            Verb::Accounts => &self.accounts,
            Verb::Reload => &self.reload,
            Verb::Clone => &self.clone,
            Verb::Follow => &self.follow,
            Verb::StopFollowing => &self.stop_following,
            Verb::Promote => &self.promote,
            Verb::Demote => &self.demote,
            Verb::Join => &self.join,
            Verb::Leave => &self.leave,
        }
        .as_ref()
    }

    pub fn clones_by_backup(&self) -> bool {
        self.clone.is_none() && self.backup.is_some() && self.restore.is_some()
    }

    pub fn timeout(&self, verb: Verb) -> Duration {
        self.get(verb).and_then(|command| command.timeout).unwrap_or(verb.default_timeout())
    }
}

impl EngineSpec {
    pub fn port(&self) -> u16 {
        self.port.unwrap_or(8080)
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        let (spec, size) = (Path::spec(), protocol::json(self).to_string().len());
        let fix = format!("is {size} bytes as JSON, and may be {SIZE_LIMIT}; move large scripts into the image");
        spec.require(size <= SIZE_LIMIT, fix)?;
        let taken = "is taken by the agent or by the other port; choose another";
        spec.field("port").require(![AGENT_PORT, METRICS_PORT].contains(&self.port()), taken)?;
        spec.field("peerPort").require(
            self.peer_port.is_none_or(|peer| ![AGENT_PORT, METRICS_PORT, self.port()].contains(&peer)),
            taken,
        )?;
        for (index, variable) in self.env.iter().enumerate() {
            let fix = "names that start with SHARDWRIGHT_ are the agent's; choose another";
            spec.field("env").index(index).field("name").require(!variable.name.starts_with("SHARDWRIGHT_"), fix)?;
        }
        for name in self.scripts.keys() {
            files::check_name(name, &spec.field("scripts"))?;
            spec.field("scripts").field(name).require(!self.files.contains_key(name), "is in files too; rename one")?;
        }
        files::check(&self.files, &spec.field("files"))?;
        let Commands { check, backup, restore, trim, client, .. } = &self.commands;
        for (name, command) in
            [("check", check), ("backup", backup), ("restore", restore), ("trim", trim), ("client", client)]
        {
            command
                .iter()
                .try_for_each(|command| self.validate_program(command, &spec.field("commands").field(name)))?;
        }
        Verb::ALL.into_iter().try_for_each(|verb| self.validate_command(verb))
    }

    fn validate_command(&self, verb: Verb) -> Result<(), Invalid> {
        let (Some(command), path) = (self.commands.get(verb), Path::spec().field(verb)) else { return Ok(()) };
        let foreign = match self.coordination {
            Coordination::Replication => &[Verb::Join, Verb::Leave][..],
            Coordination::Consensus => &[Verb::Clone, Verb::Follow, Verb::StopFollowing, Verb::Demote],
        };
        path.require(!foreign.contains(&verb), format!("has no use under {:?}; remove it", self.coordination))?;
        let blind = self.commands.probe.is_none() && matches!(verb, Verb::Promote | Verb::Demote);
        path.require(!blind, "only commands.probe can show that it worked; add that")?;
        let unknowable = self.commands.probe.is_none() && self.coordination == Coordination::Consensus;
        Path::spec().field(Verb::Probe).require(!unknowable, "only this can say who leads under Consensus; add it")?;
        self.validate_program(command, &path)
    }

    fn validate_program(&self, command: &Command, path: &Path) -> Result<(), Invalid> {
        let program = command.run.first().map_or("", String::as_str);
        path.field("run").require(!program.is_empty(), "name a program")?;
        let missing = program.strip_prefix("./").is_some_and(|script| !self.scripts.contains_key(script));
        path.field("run").require(!missing, format!("{program} is not in scripts; add it there"))?;
        path.field("timeout")
            .require(command.timeout.is_none_or(|timeout| timeout >= Duration::seconds(1)), "allow at least 1s")
    }

    /// The features that are off, each with the first field that it lacks.
    fn features_off(&self) -> BTreeMap<Feature, String> {
        use Verb::*;
        let has = |verb: Verb| self.commands.get(verb).is_some() || (verb == Clone && self.commands.clones_by_backup());
        let lacks = |verbs: &[Verb]| verbs.iter().find(|verb| !has(**verb)).map(Verb::to_string);
        let (replication, failover, switchover) = match self.coordination {
            Coordination::Replication => {
                (lacks(&[Probe, Clone, Follow, Promote]), lacks(&[StopFollowing]), lacks(&[Demote]))
            }
            Coordination::Consensus => {
                (lacks(&[Join, Leave]), None, is_default(&self.switchover).then(|| "switchover".into()))
            }
        };
        let failover = replication.clone().or(failover);
        let features = [
            (
                Feature::Initialization,
                if self.coordination == Coordination::Replication { lacks(&[Initialize]) } else { None },
            ),
            (Feature::Probing, lacks(&[Probe])),
            (Feature::Accounts, lacks(&[Accounts])),
            (Feature::LiveSettings, lacks(&[Reload])),
            (Feature::Replication, replication),
            (Feature::Switchover, failover.clone().or(switchover)),
            (Feature::Failover, failover),
        ];
        features.into_iter().filter_map(|(feature, lacking)| Some((feature, lacking?))).collect()
    }

    pub fn describe(&self) -> Description {
        let features_off = self.features_off();
        let basic = Feature::BASIC.into_iter().filter(|feature| !features_off.contains_key(feature));
        let runs_scripts = self.init_scripts && self.commands.initialize.is_some();
        Description {
            coordination: self.coordination,
            synchronous: self.synchronous || self.coordination == Coordination::Consensus,
            max_acknowledgements: self.max_acknowledgements.map(Into::into),
            features: basic.chain(runs_scripts.then_some(Feature::InitScripts)).collect(),
            tls: Tls { verification: self.tls_uri.clone().map(Verification::Uri), ..Tls::default() },
            port: self.port(),
            peer_port: self.peer_port,
            data_path: self.data_path.clone().unwrap_or_else(|| "/data".into()),
            user: self.user.unwrap_or(65532).into(),
            admin_user: self.admin_user.clone().unwrap_or_else(|| "admin".into()),
            uri: self.uri.clone().unwrap_or_else(|| "tcp://{username}:{password}@{host}:{port}".into()),
            env: self.env.clone(),
            reserved: self.reserved_settings.clone(),
            restart: vec!["*".into()],
            live: self.commands.reload.iter().flat_map(|_| self.live_settings.clone()).collect(),
            switchover: self.switchover.clone(),
            features_off,
            definition: Some(Box::new(self.clone())),
            ..Description::default()
        }
    }
}
