//! Ends a transaction on all of its shards, or on none. [`two_phase`] has the decisions.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use futures::future::join_all;
use postgres_protocol::escape::escape_literal;

use super::Session;
use super::connections::Held;
use crate::lock;
use crate::postgres::error::{Error, Report, Result, sqlstate};
use crate::postgres::recovery::{self, Gid, READ_CLOCK, wait_until};
use crate::postgres::server::{Audience, Outcome};
use crate::postgres::{barrier, socket_closed};
use crate::two_phase::{self, Answer, Step};

/// Whatever the session has chosen, the shards must not lose different parts of one transaction.
const DURABLY: &str = "SET LOCAL synchronous_commit = on";

/// Runs a script on the connections for which there is one, all at once. Each outcome comes with its place.
async fn on_each(held: &mut [Held], script: impl Fn(usize, &Held) -> Option<String>) -> Vec<(usize, Result<Outcome>)> {
    let runs = held.iter_mut().enumerate().filter_map(|(place, held)| {
        let script = script(place, held)?;
        if held.lease.is_unsynced {
            held.lease.sync();
        }
        Some(async move { (place, held.lease.script(&script).await) })
    });
    join_all(runs).await
}

impl Session {
    /// Whether or not it fails, the session is outside a transaction afterwards.
    pub(super) async fn end_transaction(&mut self, commits: bool) -> Result {
        self.current = None;
        let mut committed = Ok(());
        let commits = commits && !self.transaction.is_failed;
        if commits {
            committed = self.commit_writes().await;
        }
        if let Err(Error::Fatal(_) | Error::Disconnected(_)) = committed {
            return committed;
        }
        // Shards that were only read keep their locks until the writes are in.
        let last = if commits && committed.is_ok() { "COMMIT" } else { "ROLLBACK" };
        let is_open = |held: &Held| held.has_joined && held.lease.pass.is_some() && !held.lease.is_idle();
        let wrote = last == "COMMIT" && self.held.iter().any(|held| held.wrote);
        for (place, ended) in
            on_each(&mut self.held, |_, held| is_open(held).then(|| last.into())).await.into_iter().rev()
        {
            match ended {
                Err(error @ Error::Statement(_)) if !wrote => committed = committed.and(Err(error)),
                Err(error @ (Error::Fatal(_) | Error::Disconnected(_)))
                    if self.held[place].pin != Default::default() =>
                {
                    return Err(error);
                }
                _ => {}
            }
        }
        // A connection that is lost has nothing to read back.
        self.held.retain(|held| held.lease.is_idle());
        self.current = self.held.len().checked_sub(1);
        self.finish().await?;
        committed
    }

    async fn commit_writes(&mut self) -> Result {
        if self.transaction.may_write_whole {
            self.check_deferred_triggers().await?;
        }
        if self.transaction.changed_tables {
            self.check_tables().await?;
        }
        let mut writers: Vec<usize> =
            (0..self.held.len()).filter(|it| self.held[*it].has_joined && self.held[*it].wrote).collect();
        // The coordinator comes first. It does not prepare, so it may have done what forbids that.
        writers.sort_by_key(|place| (!self.held[*place].cannot_prepare, self.held[*place].lease.shard.start));
        match writers[..] {
            [] => Ok(()),
            [only] => {
                let outcome = on_each(&mut self.held, |place, _| (place == only).then(|| "COMMIT".into())).await;
                outcome.into_iter().try_for_each(|(_, it)| it?.notices.iter().try_for_each(|notice| self.emit(notice)))
            }
            [coordinator, ..] => {
                writers.remove(0);
                writers.sort_by_key(|place| self.held[*place].lease.shard.start);
                self.commit_across(coordinator, &writers).await
            }
        }
    }

    async fn commit_across(&mut self, coordinator: usize, others: &[usize]) -> Result {
        lock(&self.registration.client.activity).is_committing = true;
        let began = Instant::now();
        let gid = Gid::new(&self.held[coordinator].lease.shard).ok_or_else(socket_closed)?;
        // Readers take the barrier's locks in the same order.
        for place in &others[..others.len() - 1] {
            self.held[*place].lease.script(barrier::JOIN).await?;
        }
        let prepare = format!("{}; PREPARE TRANSACTION {}", barrier::JOIN, escape_literal(&gid.0));
        let first_step = |place: usize, _: &Held| {
            let step = if others.contains(&place) {
                Some(prepare.clone())
            } else {
                (place == coordinator).then(|| gid.decide())
            };
            step.map(|step| format!("{DURABLY}; {step}; {READ_CLOCK}"))
        };
        let (mut answers, mut prepared, mut error) = (Vec::new(), Vec::new(), None);
        for (place, outcome) in on_each(&mut self.held, first_step).await {
            answers.push(answer(&outcome));
            prepared.extend((place != coordinator && outcome.is_ok()).then_some(place));
            error = error.or(outcome.err().map(explained));
        }
        let mut step = two_phase::after_preparing(&answers, began.elapsed());
        if let Step::Commit { not_before } = step {
            let lease = &mut self.held[coordinator].lease;
            lease.send_query(format!("{}; COMMIT", wait_until(not_before)), Audience::Router);
            // It is a request of its own, so that its failure is not taken for the commit's.
            lease.send_query(READ_CLOCK, Audience::Router);
            let (committed, clock) = (lease.outcome_leaving(1).await, lease.outcome().await);
            step = two_phase::after_commit(match answer(&clock) {
                _ if committed.is_err() => answer(&committed),
                Answer::Done(clock) => Answer::Done(clock),
                Answer::Refused | Answer::Lost => Answer::Done(not_before),
            });
            error = committed.err();
        }
        let Step::Finish { commits, not_before } = step else { return Err(error.unwrap_or_else(socket_closed)) };
        for place in &prepared {
            self.held[*place].lease.send_query(wait_until(not_before), Audience::Nobody);
        }
        let finished = on_each(&mut self.held, |place, _| prepared.contains(&place).then(|| gid.finish(commits))).await;
        let database = &self.identity.login.database;
        for (place, _) in finished.into_iter().filter(|(_, outcome)| outcome.is_err()) {
            // The session's role has changed back, or the shard's leader has. If this fails too, recovery goes on trying.
            let lease = &mut self.held[place].lease;
            if !lease.is_idle() {
                lease.pass = None;
            }
            drop(recovery::finish(&self.router, &lease.shard, database, &gid, (commits, not_before)).await);
        }
        if commits {
            self.router.counters.commits_across_shards.fetch_add(1, Relaxed);
            let mut databases = lock(&self.router.databases_with_decisions);
            if !databases.contains(database) {
                databases.insert(database.clone());
            }
        }
        if commits { Ok(()) } else { Err(error.unwrap_or_else(too_slow)) }
    }
}

/// The last statement has read the clock.
fn answer(outcome: &Result<Outcome>) -> Answer {
    match outcome {
        Ok(outcome) => {
            let clock =
                outcome.column().ok().and_then(|column| str::from_utf8(column.last().copied()??).ok()?.parse().ok());
            Answer::Done(clock.unwrap_or_default())
        }
        Err(Error::Statement(_)) => Answer::Refused,
        Err(_) => Answer::Lost,
    }
}

fn too_slow() -> Error {
    Report::new(sqlstate::SERIALIZATION_FAILURE, "the shards took too long to prepare the commit")
        .with_hint("Try again.")
        .into()
}

fn explained(error: Error) -> Error {
    match &error {
        // Recovery has taken the transaction for an orphan, and decided against it.
        Error::Statement(message) if message.field(b'n') == Some("decisions_pkey") => too_slow(),
        Error::Statement(message)
            if message.field(b'R') == Some("MarkAsPreparing") && message.field(b'C') == Some("55000") =>
        {
            let hint = "Restart the group's tablets, and leave max_prepared_transactions out of its config.";
            Report::new(sqlstate::NOT_IN_PREREQUISITE_STATE, "a shard does not take prepared transactions")
                .with_hint(hint)
                .into()
        }
        _ => error,
    }
}
