//! Terms, quorums and positions in the log.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::is_default;
use crate::values::{Deadline, Duration};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Failover {
    /// Whether another tablet may take over from a failed leader.
    pub enabled: bool,
    /// How long the leader may be silent before it counts as failed; at least `1s`.
    pub delay: Duration,
    /// How long a tablet whose node was deleted may wait for a place, before a clone replaces it: `10m` if unset, or `Never`.
    #[serde(rename = "replaceAfter", skip_serializing_if = "is_default")]
    pub replace_after: Option<Deadline>,
}

impl Failover {
    pub fn replace_after(&self) -> Deadline {
        self.replace_after.unwrap_or(Deadline::After(Duration::seconds(600)))
    }
}

impl Default for Failover {
    fn default() -> Self {
        Self { enabled: true, delay: Duration::seconds(3), replace_after: None }
    }
}

/// How long a leader may accept writes after it sent the probe that confirmed its term.
pub const LEASE: std::time::Duration = std::time::Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "state")]
pub enum Leadership {
    /// No data exists yet, and `bootstrap_member` creates it.
    #[serde(rename = "Founding")]
    Bootstrapping {
        #[serde(rename = "founder")]
        bootstrap_member: Option<String>,
    },
    /// Only this incarnation of the leader's agent may enable writes.
    Led { leader: String, incarnation: String },
    /// The term is fenced: tablets stop following and report their positions.
    Electing {
        previous: Option<String>,
        cause: String,
        /// When the leader stopped voluntarily, if it did.
        #[serde(default)]
        planned: Option<Timestamp>,
    },
}

impl Default for Leadership {
    fn default() -> Self {
        Self::Bootstrapping { bootstrap_member: None }
    }
}

/// The followers that vouch for a leader: `acks` of `members` confirm its lease and, if `sync`, every commit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quorum {
    pub epoch: u64,
    pub leader: Option<String>,
    pub members: Vec<String>,
    pub acks: usize,
    pub sync: bool,
}

impl Quorum {
    /// Whether the tablets that pass `answered` include one of every possible set of acknowledgers: R + W > N.
    pub fn is_met_by(&self, answered: impl Fn(&str) -> bool) -> bool {
        self.members.iter().filter(|member| answered(member)).count() + self.acks > self.members.len()
    }
}

/// Where each term's writes begin in the log, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TermHistory(pub Vec<Fork>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fork {
    pub term: u64,
    pub leader: String,
    pub offset: u64,
}

/// How a tablet's log relates to the leader's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Divergence {
    Prefix,
    /// The tablet's log continues past the point where the leader's forked.
    Diverged,
    /// The tablet's last term is not in the leader's history: the leader never knew it, or has dropped it as too old.
    Unrelated,
}

impl TermHistory {
    const KEPT: usize = 16;

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn last_term(&self) -> u64 {
        self.0.last().map_or(0, |fork| fork.term)
    }

    /// The term of the last write in a log that ends at `offset`.
    pub fn term_at(&self, offset: u64) -> u64 {
        self.0.iter().rev().find(|fork| fork.offset < offset).map_or(0, |fork| fork.term)
    }

    /// This history, cut off at `fork`'s offset, with `fork` appended.
    pub fn extended(&self, fork: Fork) -> Self {
        let mut forks: Vec<Fork> = self.0.iter().filter(|earlier| earlier.offset <= fork.offset).cloned().collect();
        forks.push(fork);
        Self(forks.split_off(forks.len().saturating_sub(Self::KEPT)))
    }

    /// Compares the leader's history, `self`, with a log that has the history `own` and ends at `end`, if known.
    pub fn divergence_of(&self, own: &Self, end: Option<u64>) -> Divergence {
        let Some(shared) = self.0.iter().position(|fork| Some(fork) == own.0.last()) else {
            return Divergence::Unrelated;
        };
        match self.0.get(shared + 1) {
            Some(next) if end.is_none_or(|end| end > next.offset) => Divergence::Diverged,
            _ => Divergence::Prefix,
        }
    }
}

/// The end of a fenced tablet's durable log. The greater position holds everything acknowledged that the lesser does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    /// False if the engine lost its offset in a restart. Such a position ranks below every exact one.
    pub exact: bool,
    pub term: u64,
    pub offset: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn term_history(forks: &[(u64, u64)]) -> TermHistory {
        TermHistory(forks.iter().map(|&(term, offset)| Fork { term, offset, leader: "a".into() }).collect())
    }

    #[test]
    fn a_follower_that_holds_nothing_of_a_term_does_not_rank_in_it() {
        let history = term_history(&[(1, 10), (3, 50)]);
        assert_eq!([40, 50, 51].map(|end| history.term_at(end)), [1, 1, 3]);
    }

    #[test]
    fn a_log_past_the_fork_has_diverged_and_one_from_a_lost_term_is_unrelated() {
        let leader = term_history(&[(1, 10), (3, 50)]);
        assert_eq!(leader.divergence_of(&term_history(&[(1, 10)]), Some(50)), Divergence::Prefix);
        assert_eq!(leader.divergence_of(&term_history(&[(1, 10)]), Some(51)), Divergence::Diverged);
        assert_eq!(leader.divergence_of(&term_history(&[(1, 10)]), None), Divergence::Diverged);
        assert_eq!(leader.divergence_of(&term_history(&[(1, 10), (2, 50)]), Some(50)), Divergence::Unrelated);
        assert_eq!(leader.divergence_of(&leader, None), Divergence::Prefix);
    }
}
