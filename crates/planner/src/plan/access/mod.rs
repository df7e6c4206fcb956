//! Authorities and users' Secrets. A Cluster manages them for its groups, and a standalone Shard for itself.

pub mod authority;
pub mod users;

use api::{Condition, ConditionType, Explanation, Reason};

/// The condition for a resource whose spec states TLS, users, databases or rules.
pub fn applied(obstacle: Option<Explanation>) -> Condition {
    match obstacle {
        Some(why) => Condition::explained(ConditionType::AccessApplied, false, why),
        None => Condition::of(ConditionType::AccessApplied, true, Reason::Applied, ""),
    }
}

/// Whether somebody has to act on a reason of the condition `AccessApplied`.
pub fn is_failure(why: &Explanation) -> bool {
    !matches!(why.reason, Reason::AccessPending | Reason::OlderAgent)
}

/// The condition for a resource that has certificates, or needs them.
pub fn certificate_valid(problem: Option<Explanation>) -> Condition {
    match problem {
        Some(why) => Condition::explained(ConditionType::CertificateValid, false, why),
        None => Condition::of(ConditionType::CertificateValid, true, Reason::Checked, ""),
    }
}
