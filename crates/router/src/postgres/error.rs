//! Why a statement or a connection ends early, and how the client is told.

use std::io;

use bytes::BufMut;

use super::wire::{Malformed, Message, Put, reply};
use crate::gate::Retired;

pub mod sqlstate {
    pub const ACTIVE_TRANSACTION: &str = "25001";
    pub const ADMIN_SHUTDOWN: &str = "57P01";
    pub const CANNOT_CONNECT_NOW: &str = "57P03";
    pub const CHECK_VIOLATION: &str = "23514";
    pub const CONNECTION_FAILURE: &str = "08006";
    pub const DATA_CORRUPTED: &str = "XX001";
    pub const DEADLOCK: &str = "40P01";
    pub const DUPLICATE_CURSOR: &str = "42P03";
    pub const DUPLICATE_STATEMENT: &str = "42P05";
    pub const IDLE_IN_TRANSACTION: &str = "25P03";
    pub const INVALID_TERMINATION: &str = "2D000";
    pub const FAILED_TRANSACTION: &str = "25P02";
    pub const INVALID_AUTHORIZATION: &str = "28000";
    pub const INVALID_PASSWORD: &str = "28P01";
    pub const INVALID_SAVEPOINT: &str = "3B001";
    pub const LIMIT_EXCEEDED: &str = "54000";
    pub const LOCK_NOT_AVAILABLE: &str = "55P03";
    pub const NOT_IN_PREREQUISITE_STATE: &str = "55000";
    pub const NOT_SUPPORTED: &str = "0A000";
    pub const NO_ACTIVE_TRANSACTION: &str = "25P01";
    pub const NO_PRIVILEGE: &str = "42501";
    pub const PROTOCOL_VIOLATION: &str = "08P01";
    pub const QUERY_CANCELED: &str = "57014";
    pub const SERIALIZATION_FAILURE: &str = "40001";
    pub const TOO_COMPLEX: &str = "54001";
    pub const TOO_MANY_CONNECTIONS: &str = "53300";
    pub const UNKNOWN_CURSOR: &str = "34000";
    pub const UNKNOWN_STATEMENT: &str = "26000";
}

/// An error or a warning of the router's own.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub code: &'static str,
    pub message: String,
    pub hint: Option<String>,
}

impl Report {
    pub fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), hint: None }
    }

    /// For what a single server could do, and a group of shards cannot.
    pub fn refusal(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(sqlstate::NOT_SUPPORTED, message).with_hint(hint)
    }

    pub fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    fn encode(&self, tag: u8, severity: &str) -> Message {
        let fields = [(b'S', severity), (b'V', severity), (b'C', self.code), (b'M', &self.message)];
        Message::new(tag, |body| {
            for (code, text) in fields.into_iter().chain(self.hint.as_deref().map(|hint| (b'H', hint))) {
                body.put_u8(code);
                body.put_string(text.replace('\0', ""));
            }
            body.put_u8(0);
        })
    }

    pub fn error(&self) -> Message {
        self.encode(reply::ERROR, "ERROR")
    }

    pub fn fatal(&self) -> Error {
        Error::Fatal(self.encode(reply::ERROR, "FATAL"))
    }

    pub fn warning(&self) -> Message {
        self.encode(reply::NOTICE, "WARNING")
    }

    pub fn notice(&self) -> Message {
        self.encode(reply::NOTICE, "NOTICE")
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The statement has failed, and the connection goes on.
    #[error("{}", .0.field(b'M').unwrap_or_default())]
    Statement(Message),
    /// The statement has done nothing yet, and has to be routed again.
    #[error("the shard has been split")]
    Moved,
    #[error("{}", .0.field(b'M').unwrap_or_default())]
    Fatal(Message),
    #[error(transparent)]
    Disconnected(#[from] io::Error),
}

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

impl Error {
    /// Drivers know this one by the server's routine, and prepare the statement again.
    pub fn result_type_changed() -> Self {
        let plain = Report::new(sqlstate::NOT_SUPPORTED, "cached plan must not change result type").error();
        Self::Statement(Message::new(reply::ERROR, |body| {
            body.put_string("RRevalidateCachedQuery");
            body.put_slice(plain.body());
        }))
    }

    pub fn code(&self) -> Option<&str> {
        match self {
            Self::Statement(message) | Self::Fatal(message) => message.field(b'C'),
            Self::Moved | Self::Disconnected(_) => None,
        }
    }
}

impl From<Report> for Error {
    fn from(report: Report) -> Self {
        Self::Statement(report.error())
    }
}

impl From<Malformed> for Error {
    fn from(malformed: Malformed) -> Self {
        let code = if malformed == Malformed::Format { sqlstate::PROTOCOL_VIOLATION } else { sqlstate::LIMIT_EXCEEDED };
        Report::new(code, malformed.to_string()).fatal()
    }
}

impl From<Retired> for Error {
    fn from(_: Retired) -> Self {
        Self::Moved
    }
}
