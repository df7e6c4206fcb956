//! The inputs and outputs of an [`AgentState`](super::AgentState).

use protocol::backup::Origin;
use protocol::{Quorum, ReplicationInfo, ShardRecord, Source, TermHistory, is_default};
use serde::{Deserialize, Serialize};

/// The agent's durable state, kept on the volume beside the engine's data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Disk {
    pub identity: String,
    /// The tablet takes nothing from a leader of an earlier term.
    pub term: u64,
    pub contents: Contents,
    /// The history that the data belongs to.
    #[serde(rename = "lineage")]
    pub term_history: TermHistory,
    pub member_id: Option<String>,
    pub record: Option<ShardRecord>,
    /// The serial of the record's `source` from which the data was made.
    #[serde(skip_serializing_if = "is_default")]
    pub source: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contents {
    /// Nothing worth keeping: no data, an unfinished copy, or one too far behind to catch up.
    #[default]
    #[serde(rename = "Scratch")]
    Disposable,
    #[serde(rename = "Whole")]
    Consistent,
    /// Data that was consistent, but is being rewound or cannot be used as it is.
    Suspect,
}

/// What the engine says of itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Observation {
    /// For a consensus engine: whether it leads.
    pub writable: bool,
    /// Whether the engine is receiving log from a leader.
    pub streaming: bool,
    pub flushed: u64,
    pub applied: u64,
    /// A consensus engine's own term, its name for this member and, on the leader, its membership.
    pub term: u64,
    pub member_id: Option<String>,
    pub members: Vec<EngineMember>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EngineMember {
    pub id: String,
    pub tablet: String,
    pub learner: bool,
    pub started: bool,
}

/// What an agent tells a peer that asks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PeerStatus {
    pub name: String,
    pub identity: String,
    pub term: u64,
    /// Whether it leads and its engine answers, or it is being promoted.
    pub healthy: bool,
    /// Whether its engine takes writes.
    pub leading: bool,
    pub terminating: bool,
    pub whole: bool,
    /// Whether its engine is down, silent or without data.
    pub unready: bool,
    /// The last term in its term history. `flushed` and `applied` are positions in that history.
    pub history: u64,
    pub flushed: u64,
    pub applied: u64,
    pub members: Vec<EngineMember>,
    /// Its member id in a consensus engine, if it has lost that member's data.
    pub lost_member: Option<String>,
    /// Whether it follows its leader closely.
    #[serde(skip_serializing_if = "is_default")]
    pub in_sync: bool,
    #[serde(rename = "offer", skip_serializing_if = "is_default")]
    pub replication_info: Option<ReplicationInfo>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Save(Box<Disk>),
    /// Creates the shard's first data: from a backup if `origin` leads to one, and otherwise from `source`.
    Initialize {
        origin: Option<Box<Origin>>,
        source: Source,
    },
    /// Converts this tablet's copy of the data to a new major version.
    Convert {
        major: u32,
    },
    /// Takes the new catalog of the tablet that has converted its copy in `term`, and keeps its own copy of the tables.
    Link {
        address: String,
        term: u64,
    },
    /// Moves the data out of the way and keeps it.
    SetAside,
    Discard,
    /// Starts the engine, neither writable nor following. `led` means that it wrote the end of its log as leader.
    Start {
        led: bool,
    },
    /// Starts the engine as a follower of the leader whose history it has.
    StartFollowing {
        address: String,
        term: u64,
    },
    /// Ends the engine at once.
    Kill,
    /// Shuts the engine down in good order.
    Stop,
    Exit,

    /// Copies the leader's data. If that leaves the engine running, it follows the leader.
    Clone {
        address: String,
        term: u64,
        term_history: TermHistory,
    },
    /// Drops what the leader does not have and follows it.
    Rewind {
        address: String,
        term: u64,
        term_history: TermHistory,
    },
    Follow {
        address: String,
        term: u64,
    },
    /// Asks whether the leader still has the log that this tablet needs.
    CheckUpstream {
        address: String,
    },
    /// Stops following and finds the end of the log.
    ReadFinalPosition,
    /// `resume` means that the leader takes writes again in the same term.
    Promote {
        term: u64,
        quorum: Quorum,
        resume: bool,
    },
    SetQuorum {
        term: u64,
        quorum: Quorum,
    },
    /// Prepares for a quick demotion, such as with a checkpoint.
    Prepare,
    /// Ends writes and sessions, and lets followers take the rest of the log.
    Demote,
    /// Ends writes and sessions at once.
    Suspend,

    /// Starts a consensus engine on the present data, as its only member.
    Rebuild,
    Join {
        id: String,
        members: Vec<EngineMember>,
        term_history: TermHistory,
    },
    AddMember {
        tablet: String,
    },
    PromoteMember {
        id: String,
    },
    RemoveMember {
        id: String,
    },
    MoveLeader {
        id: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// Carries notes on the conversion for users.
    Converted(String),
    /// `None` if the engine has lost its position.
    EndOfLog(Option<u64>),
    /// The data cannot be brought up to date, or cannot be opened without log that nobody is sending.
    NeedsReclone,
}

/// How an action ended, and what it left behind.
#[derive(Clone, Debug, PartialEq)]
pub struct Completion {
    pub result: Result<Outcome, String>,
    /// Whether the engine runs now.
    pub running: bool,
    /// Whether the volume has data now.
    pub has_data: bool,
}

impl Action {
    pub(super) fn initialize(record: &ShardRecord) -> Self {
        Self::Initialize { origin: record.backups.origin.clone().map(Box::new), source: record.first_data().0 }
    }

    pub fn describe(&self) -> &'static str {
        match self {
            Self::Save(_) => "saving its state",
            Self::Initialize { .. } => "creating the data",
            Self::Convert { .. } => "converting the data",
            Self::Link { .. } => "copying the converted catalog",
            Self::Rebuild => "rebuilding the membership",
            Self::SetAside => "setting its data aside",
            Self::Discard => "discarding an unfinished copy",
            Self::Start { .. } | Self::StartFollowing { .. } => "starting the engine",
            Self::Kill => "killing the engine",
            Self::Stop => "stopping the engine",
            Self::Exit => "exiting",
            Self::Clone { .. } => "cloning the data",
            Self::Rewind { .. } => "rewinding to the leader's history",
            Self::Follow { .. } => "following the leader",
            Self::CheckUpstream { .. } => "checking the leader's log",
            Self::ReadFinalPosition => "finding the end of its log",
            Self::Promote { .. } => "taking up writes",
            Self::SetQuorum { .. } => "changing the sync set",
            Self::Prepare => "preparing to hand over",
            Self::Demote => "handing over",
            Self::Suspend => "stopping writes",
            Self::Join { .. } => "joining the engine's membership",
            Self::AddMember { .. } => "adding a learner",
            Self::PromoteMember { .. } => "promoting a learner",
            Self::RemoveMember { .. } => "removing a member",
            Self::MoveLeader { .. } => "passing leadership on",
        }
    }

    /// Whether it can take long enough to be worth a line in status.
    pub fn is_slow(&self) -> bool {
        self.makes_data() || matches!(self, Self::Clone { .. } | Self::Rewind { .. } | Self::Join { .. })
    }

    pub fn may_stop_engine(&self) -> bool {
        self.makes_data()
            || matches!(self, Self::Kill | Self::Stop | Self::Demote | Self::Suspend | Self::Rewind { .. })
    }

    /// Whether its result begins a data set, and so has no history.
    pub fn makes_data(&self) -> bool {
        matches!(self, Self::Initialize { .. } | Self::Convert { .. } | Self::Link { .. })
    }

    /// Whether a failure is no fault of the tablet's and only means "not now".
    pub(super) fn is_advisory(&self) -> bool {
        matches!(
            self,
            Self::Prepare
                | Self::CheckUpstream { .. }
                | Self::AddMember { .. }
                | Self::PromoteMember { .. }
                | Self::RemoveMember { .. }
                | Self::MoveLeader { .. }
        )
    }

    /// Whether, after a failure, nobody knows what role the engine has.
    pub(super) fn leaves_engine_in_doubt(&self) -> bool {
        !self.is_advisory() && !matches!(self, Self::Save(_) | Self::SetAside | Self::Discard)
    }
}
