//! Keeps the copies of whole tables equal.

use std::collections::BTreeMap;

use bytes::BytesMut;

use super::Session;
use super::execute::Call;
use super::relay::Delivery;
use crate::postgres::barrier::AWAIT_COMMITS;
use crate::postgres::error::{Error, Report, Result, sqlstate};
use crate::postgres::plan::catalog::Table;
use crate::postgres::plan::rewrite::Replay;
use crate::postgres::plan::{Effects, WholeWrite};
use crate::postgres::wire::oid::TEXT;
use crate::postgres::wire::{self, Arguments, BINARY, Put};

/// For each connection, what `whole_writes.sql` has counted.
pub type WholeWrites = Vec<BTreeMap<String, u64>>;

/// A binary `text[]`.
fn text_array(texts: &[&[u8]]) -> BytesMut {
    let mut array = BytesMut::new();
    // One dimension, no nulls, the elements' type, and the dimension's length and lower bound.
    [1, 0, TEXT, texts.len() as u32, 1].into_iter().for_each(|word| bytes::BufMut::put_u32(&mut array, word));
    texts.iter().for_each(|text| array.put_value(Some(text)));
    array
}

fn copies_differ(table: &Table, shard: &str) -> Error {
    let message = format!("the write would leave shard {shard} with other rows in {} than the first shard", table.name);
    match table.triggers.is_empty() {
        true => Report::new(sqlstate::DATA_CORRUPTED, message)
            .with_hint("Its copies differ; see kubectl shardwright sharding."),
        false => Report::refusal(
            message,
            "A trigger runs on each shard. Have the statement or a default compute what differs.",
        ),
    }
    .into()
}

impl Session {
    /// The first shard goes first, so its locks put concurrent writes in one order on all.
    pub(super) async fn write_whole(&mut self, call: &Call<'_>, write: &WholeWrite, delivery: &mut Delivery) -> Result {
        if *write == WholeWrite::Gather {
            let chosen = self.chosen_key(None).map(|key| vec![self.layout.shard_of(key).clone()]);
            return self.gather(call, &chosen.unwrap_or_else(|| self.layout.shards.clone()), delivery).await;
        }
        let places = self.enlist_data(&self.layout.shards.clone()).await?;
        let WholeWrite::Replay(table) = write else { return self.repeat(call, &places, delivery).await };
        let before = self.count_whole_writes(&places[..1], &call.plan().effects, &table.name).await?;
        let replay = Replay::new(call.text()?, table)?;
        let mut arguments = call.arguments.clone();
        if arguments.result_formats.len() > 1 {
            arguments.result_formats.push(0);
        }
        self.note(places[0], &call.plan().effects);
        let lease = &mut self.held[places[0]].lease;
        lease.run(replay.first.as_bytes(), call.types, &arguments);
        let first = lease.outcome().await?;
        self.check_whole_writes(&places[..1], &call.plan().effects, (&table.name, first.rows.len() as u64), before)
            .await?;

        let mut rows = first.rows.iter().map(|row| row.values()).collect::<std::result::Result<Vec<_>, _>>()?;
        // The last column is text, which is the same in both formats.
        let mut written: Vec<&[u8]> = rows.iter_mut().filter_map(|row| row.pop().flatten()).collect();
        if !written.is_empty() {
            self.held[places[0]].wrote = true;
            self.replay(call, table, &replay, &mut written, &places[1..]).await?;
        }
        self.note_draw(places[0], &call.plan().effects);
        first.notices.iter().try_for_each(|notice| self.emit(notice))?;
        if replay.returns_rows {
            if let Some(description) = first.description.as_ref().filter(|_| delivery.describes) {
                self.emit(&wire::row_description(wire::fields(description)?.split_last().map_or(&[], |(_, own)| own)))?;
            }
            rows.iter().try_for_each(|row| self.emit(&wire::row(row)))?;
        }
        delivery.tag = first.tag.clone();
        Ok(())
    }

    async fn replay(
        &mut self,
        call: &Call<'_>,
        table: &Table,
        replay: &Replay,
        written: &mut [&[u8]],
        places: &[usize],
    ) -> Result {
        let array = text_array(written);
        let arguments = Arguments { formats: vec![BINARY], values: vec![Some(&array)], result_formats: Vec::new() };
        for place in places {
            self.note_direct(*place, call.plan());
            let lease = &mut self.held[*place].lease;
            // The first shard may have seen a commit that has yet to reach this one.
            lease.run_ahead(AWAIT_COMMITS.as_bytes(), &[], &Arguments::default());
            lease.run(replay.others.as_bytes(), &[], &arguments);
            lease.push().await?;
        }
        written.sort_unstable();
        for place in places {
            let lease = &mut self.held[*place].lease;
            let outcome = lease.outcome().await?;
            let mut rows: Vec<&[u8]> = outcome.column()?.into_iter().flatten().collect();
            rows.sort_unstable();
            if rows != written {
                return Err(copies_differ(table, &lease.shard.name));
            }
        }
        Ok(())
    }

    async fn repeat(&mut self, call: &Call<'_>, places: &[usize], delivery: &mut Delivery) -> Result {
        if call.plan().effects.may_write_whole {
            let message = "this write to a whole table runs a trigger that could give each shard different rows";
            return Err(Report::refusal(message, "Give the table a primary key, and leave that key alone.").into());
        }
        let rows = self.run(places[0], call.sql, call, delivery).await?;
        for place in &places[1..] {
            self.held[*place].lease.run_ahead(AWAIT_COMMITS.as_bytes(), &[], &Arguments::default());
            if self.run(*place, call.sql, call, &mut Delivery::silent()).await? != rows {
                let message = "the statement has found different rows of a whole table on two shards";
                let hint = "Try again. If the copies differ, kubectl shardwright sharding says so.";
                return Err(Report::new(sqlstate::SERIALIZATION_FAILURE, message).with_hint(hint).into());
            }
        }
        Ok(())
    }

    /// `own` is the whole table that the statement itself writes, if there is one.
    pub(super) async fn count_whole_writes(
        &mut self,
        places: &[usize],
        effects: &Effects,
        own: &str,
    ) -> Result<WholeWrites> {
        let (config, mut counts) = (self.router.config.current(), Vec::new());
        self.transaction.may_write_whole |= effects.may_write_whole;
        for place in places.iter().filter(|_| effects.may_write_whole) {
            let values = [config.sharding.as_str(), own];
            counts.push(self.held[*place].lease.query(include_str!("../sql/whole_writes.sql"), &values).await?.json()?);
        }
        Ok(counts)
    }

    /// A function or a trigger writes only the shard that it runs on. The statement has written `rows` of `own`.
    pub(super) async fn check_whole_writes(
        &mut self,
        places: &[usize],
        effects: &Effects,
        (own, rows): (&str, u64),
        before: WholeWrites,
    ) -> Result {
        for (after, before) in self.count_whole_writes(places, effects, own).await?.iter().zip(&before) {
            let allowed = |what: &String| before.get(what).unwrap_or(&0) + if what.is_empty() { rows } else { 0 };
            if let Some((what, _)) = after.iter().find(|(what, count)| **count > allowed(what)) {
                let what = if what.is_empty() { &format!("written more rows of whole table {own}") } else { what };
                let message = format!("a function, a trigger or a rule has {what} on one shard alone");
                return Err(Report::refusal(
                    message,
                    "Do that with a statement of its own, or give the table the sharding key.",
                )
                .into());
            }
        }
        Ok(())
    }

    /// Before a commit: the same for deferred triggers.
    pub(super) async fn check_deferred_triggers(&mut self) -> Result {
        let places = Vec::from_iter((0..self.held.len()).filter(|it| self.held[*it].has_joined));
        let effects = Effects { may_write_whole: true, ..Effects::default() };
        let before = self.count_whole_writes(&places, &effects, "").await?;
        self.on_each_participant(b"SET CONSTRAINTS ALL IMMEDIATE").await?;
        self.check_whole_writes(&places, &effects, ("", 0), before).await
    }
}
