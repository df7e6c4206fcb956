//! Who may be promoted. Everything that keeps acknowledged writes safe through a change of leader is here.

use std::collections::BTreeMap;

use protocol::{Position, Quorum};

/// A tablet's answer to the fence: it has recorded the new term and will take nothing more from an old leader.
#[derive(Clone, Copy, Debug)]
pub struct FenceReply {
    pub position: Position,
    /// Whether every lease that the tablet confirmed before the fence has run out.
    pub waited: bool,
}

pub struct Ballot<'a> {
    pub quorums: &'a [Quorum],
    pub answers: BTreeMap<&'a str, FenceReply>,
    pub previous: Option<&'a str>,
    /// Whether the change was planned, so that even asynchronous replication may lose nothing.
    pub lossless: bool,
}

impl Ballot<'_> {
    /// Whether `candidate` holds every write that could have been acknowledged, and no old leader can add another.
    pub fn is_safe(&self, candidate: &str) -> bool {
        let Some(own) = self.answers.get(candidate) else { return false };
        // Where positions were forgotten, only the last leader can be presumed to have everything.
        let placed = own.position.exact || self.previous.is_none_or(|previous| previous == candidate);
        placed && self.binding(own.position).all(|quorum| self.satisfies(quorum, own.position))
    }

    /// The quorums that a tablet at `position` has to satisfy. If it has every write of some quorum's leader, earlier
    /// quorums no longer matter: that leader was elected with all of their writes.
    fn binding(&self, position: Position) -> impl Iterator<Item = &Quorum> {
        let vouches = |quorum: &Quorum| {
            let answer = quorum.leader.as_deref().and_then(|leader| self.answers.get(leader));
            answer.is_some_and(|answer| answer.position.exact && answer.position <= position)
        };
        self.quorums.iter().skip(self.quorums.iter().rposition(vouches).unwrap_or(0))
    }

    fn satisfies(&self, quorum: &Quorum, position: Position) -> bool {
        let covered = |name: &str| self.answers.get(name).filter(|answer| answer.position <= position);
        let leader = quorum.leader.as_deref();
        let leader_stopped = leader.is_some_and(|leader| self.answers.contains_key(leader));
        // A leader that lost its position in a restart counts only after followers have had time to report theirs.
        let by_leader = leader
            .and_then(covered)
            .is_some_and(|answer| answer.position.exact || answer.waited || quorum.members.is_empty());
        let by_followers = quorum
            .is_met_by(|member| covered(member).is_some_and(|answer| quorum.sync || leader_stopped || answer.waited));
        let complete = quorum.sync || !self.lossless || self.previous.and_then(covered).is_some();
        by_leader || (by_followers && complete)
    }

    /// Why no tablet can safely be promoted yet.
    pub fn obstacle(&self) -> String {
        let answered = |name: &str| self.answers.contains_key(name);
        let best = self.answers.values().map(|answer| answer.position).max().unwrap_or_default();
        let short = self
            .binding(best)
            .find(|quorum| !quorum.is_met_by(answered) && !quorum.leader.as_deref().is_some_and(answered));
        let Some(quorum) = short else {
            return match self.previous {
                Some(previous) if self.answers.values().all(|answer| !answer.position.exact) => {
                    format!("every tablet that answered has forgotten its position; waiting for {previous}")
                }
                Some(previous) if self.lossless => format!("waiting for a tablet that has every write of {previous}"),
                _ => "waiting for the old leader's lease to run out".into(),
            };
        };
        let silent: Vec<&str> = quorum.members.iter().map(String::as_str).filter(|member| !answered(member)).collect();
        let needed = (silent.len() + 1).saturating_sub(quorum.acks);
        let followers = (quorum.acks > 0).then(|| format!("{needed} more of {}", silent.join(", ")));
        let sources: Vec<String> = followers.into_iter().chain(quorum.leader.clone()).collect();
        format!(
            "acknowledged writes may exist only on tablets that have not answered; waiting for {}",
            sources.join(", or for ")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quorum(leader: &str, members: &[&str], acks: usize, sync: bool) -> Quorum {
        Quorum {
            epoch: 1,
            leader: Some(leader.into()),
            members: members.iter().map(|name| name.to_string()).collect(),
            acks,
            sync,
        }
    }

    fn at(offset: u64) -> FenceReply {
        FenceReply { position: Position { exact: true, term: 1, offset }, waited: false }
    }

    fn safe(quorums: &[Quorum], answers: &[(&'static str, FenceReply)]) -> Vec<&'static str> {
        let ballot =
            Ballot { quorums, answers: answers.iter().copied().collect(), previous: Some("a"), lossless: false };
        answers.iter().map(|(name, _)| *name).filter(|name| ballot.is_safe(name)).collect()
    }

    #[test]
    fn one_of_two_followers_is_never_enough() {
        let quorums = [quorum("a", &["b", "c"], 1, true)];
        assert!(safe(&quorums, &[("c", FenceReply { waited: true, ..at(9) })]).is_empty());
        assert_eq!(safe(&quorums, &[("b", at(5)), ("c", at(9))]), ["c"]);
    }

    #[test]
    fn the_last_leader_alone_is_enough() {
        assert_eq!(safe(&[quorum("a", &["b", "c"], 1, true)], &[("a", at(9)), ("b", at(5))]), ["a"]);
    }

    #[test]
    fn a_quorum_that_is_being_replaced_still_binds() {
        let quorums = [quorum("a", &["b", "c"], 1, true), quorum("a", &["b"], 1, true)];
        assert!(safe(&quorums, &[("b", at(5))]).is_empty());
    }

    #[test]
    fn a_leader_answers_for_the_quorums_before_its_own() {
        let quorums = [quorum("b", &["a", "c"], 1, true), quorum("a", &["b", "c"], 1, true)];
        assert_eq!(safe(&quorums, &[("a", at(9))]), ["a"]);
        assert_eq!(safe(&quorums, &[("a", at(9)), ("c", at(5))]), ["a"]);
        assert!(safe(&quorums, &[("a", FenceReply { position: Position::default(), waited: true })]).is_empty());
    }

    #[test]
    fn asynchronous_followers_wait_out_the_lease_unless_the_leader_has_stopped() {
        let quorums = [quorum("a", &["b"], 1, false)];
        assert!(safe(&quorums, &[("b", at(5))]).is_empty());
        assert_eq!(safe(&quorums, &[("b", FenceReply { waited: true, ..at(5) })]), ["b"]);
        assert_eq!(safe(&quorums, &[("a", at(5)), ("b", at(5))]), ["a", "b"]);
    }

    #[test]
    fn a_planned_handover_loses_nothing_even_without_synchronous_commits() {
        let (quorums, waited) = ([quorum("a", &["b"], 1, false)], FenceReply { waited: true, ..at(5) });
        for (leader, safe) in [(None, false), (Some(at(6)), false), (Some(at(5)), true)] {
            let answers = leader.map(|answer| ("a", answer)).into_iter().chain([("b", waited)]).collect();
            assert_eq!(Ballot { quorums: &quorums, answers, previous: Some("a"), lossless: true }.is_safe("b"), safe);
        }
    }

    #[test]
    fn a_leader_that_restarted_empty_handed_ranks_below_a_live_follower() {
        let restarted = FenceReply { position: Position::default(), waited: false };
        let quorums = [quorum("a", &["b", "c"], 1, false)];
        assert!(safe(&quorums, &[("a", restarted)]).is_empty());
        assert_eq!(safe(&quorums, &[("a", restarted), ("b", at(5)), ("c", at(5))]), ["b", "c"]);
    }
}
