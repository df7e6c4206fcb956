//! What an Engine's `probe` prints. Output of any other form is an error, and says nothing about the engine.

use agent::tablet::{EngineMember, HealthCheck, Observation};
use agent::{Error, Result};
use protocol::{AgentStatus, Cause};
use serde::Deserialize;

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Probe {
    pub writable: bool,
    /// The end of the log that it has applied and holds durably.
    pub position: u64,
    #[serde(default)]
    streaming: bool,
    /// Whether the leader no longer has the log that it needs.
    #[serde(default)]
    pub stranded: bool,
    term: Option<u64>,
    member_id: Option<String>,
    #[serde(default)]
    members: Vec<Member>,
    /// Why a leader refuses writes.
    refusal: Option<String>,
    /// Whether an account differs from what `accounts` made it.
    #[serde(default)]
    accounts_changed: bool,
    /// Whether anybody has stored anything.
    written: Option<bool>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Member {
    id: String,
    tablet: String,
    started: bool,
    #[serde(default)]
    learner: bool,
}

impl Probe {
    pub fn parse(output: &[u8], consensus: bool) -> Result<Self> {
        let nonsense = |why: &dyn std::fmt::Display| {
            let shown: String = String::from_utf8_lossy(output).trim().chars().take(80).collect();
            let why: String = why.to_string().chars().take(200).collect();
            Error::Failed(format!("it printed {shown:?}, which is no state: {why}"))
        };
        // A list would be read as the fields in order.
        let object: serde_json::Map<_, _> = serde_json::from_slice(output).map_err(|error| nonsense(&error))?;
        let probe = Self::deserialize(object).map_err(|error| nonsense(&error))?;
        if probe.writable && probe.streaming {
            return Err(nonsense(&"a leader follows nobody"));
        }
        if consensus && (probe.term.is_none() || probe.member_id.is_none()) {
            return Err(nonsense(&"under Consensus it needs term and memberId"));
        }
        Ok(probe)
    }

    pub(super) fn health_check(&self) -> HealthCheck {
        let why = self.refusal.as_ref().filter(|why| !why.is_empty());
        let refusal = why.map(|why| Cause::EngineRefuses.because(why.chars().take(300).collect::<String>()));
        let status = AgentStatus { refusal, written: self.written, ..AgentStatus::default() };
        HealthCheck { status, accounts_drifted: self.accounts_changed, ..HealthCheck::default() }
    }

    pub fn writable(writable: bool) -> Self {
        Self { writable, ..Self::default() }
    }
}

impl From<Probe> for Observation {
    fn from(probe: Probe) -> Self {
        let members = if probe.writable { probe.members } else { Vec::new() };
        Self {
            writable: probe.writable,
            streaming: probe.streaming,
            flushed: probe.position,
            applied: probe.position,
            term: probe.term.unwrap_or(0),
            member_id: probe.member_id,
            members: members
                .into_iter()
                .map(|Member { id, tablet, started, learner }| EngineMember { id, tablet, started, learner })
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_role_is_read_into_anything_but_a_whole_state() {
        assert!(Probe::parse(b"{\"writable\": true, \"position\": 7}\n", false).unwrap().writable);
        for output in [
            "",
            "leader",
            "[true, 7]",
            r#"{"position": 7}"#,
            r#"{"writable": true}"#,
            r#"{"writable": "true", "position": 7}"#,
            r#"{"writable": true, "position": -1}"#,
            r#"{"writable": true, "position": 7, "streming": true}"#,
            r#"{"writable": true, "position": 7, "streaming": true}"#,
            r#"{"writable": true, "position": 7} {"writable": false, "position": 7}"#,
        ] {
            assert!(Probe::parse(output.as_bytes(), false).is_err(), "{output}");
        }
    }
}
