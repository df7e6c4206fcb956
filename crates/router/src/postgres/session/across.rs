//! Runs a statement on split tables whose rows are on several shards.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use postgres_protocol::escape::escape_identifier;
use tokio::time::timeout;

use super::Session;
use super::connections::Held;
use super::execute::Call;
use super::relay::Delivery;
use crate::postgres::Shard;
use crate::postgres::barrier::Barrier;
use crate::postgres::error::{Report, Result};
use crate::postgres::plan::catalog::Table;
use crate::postgres::plan::key::NULL_KEY;
use crate::postgres::plan::place::Placement;
use crate::postgres::plan::rewrite::{self, Insert};
use crate::postgres::plan::{Across, snapshot};
use crate::postgres::server::{Audience, Backend};
use crate::postgres::wire::{Arguments, Message, Tag};
use crate::topology::key_id;

/// A read that takes longer to begin is waiting for a lock, whose holder may be waiting for the barrier.
const BARRIER_PATIENCE: Duration = Duration::from_millis(500);
/// Cancelling costs a connection, so a query that is about to end is left to.
const CANCEL_PATIENCE: Duration = Duration::from_millis(20);

/// A shard's connection, and the SQL for it.
pub type Part<'a> = (usize, Cow<'a, [u8]>);

/// How a shard is made to take its snapshot.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    /// Its query is bound, and has yet to be executed.
    Query,
    /// Its statement declares this cursor.
    Cursor(&'a str),
}

impl Session {
    pub(super) async fn run_across(
        &mut self,
        call: &Call<'_>,
        placement: Placement<'_>,
        delivery: &mut Delivery,
    ) -> Result {
        let (shards, how, column) = match placement {
            Placement::Across { how: Across::Insert(table, parent), .. } => {
                return self.insert(call, Insert::new(call.text()?, table, parent.as_ref())?, delivery).await;
            }
            Placement::Across { shards, how, column } => (shards, how, column),
            Placement::Confined { shard, column } => (vec![shard], &Across::Write(None), Some(column)),
            Placement::One(shard) => (vec![shard], &Across::Write(None), None),
        };
        let shards: Vec<Arc<Shard>> = shards.into_iter().map(|place| self.layout.shards[place].clone()).collect();
        match how {
            Across::Gather => return self.gather(call, &shards, delivery).await,
            Across::CopyOut => return self.copy_out(call, &shards, delivery).await,
            _ => {}
        }
        let places = self.enlist_data(&shards).await?;
        let mut parts = Vec::new();
        for (shard, place) in shards.iter().zip(&places) {
            parts.push(match column.filter(|_| shard.is_trimming()) {
                Some(column) => (*place, rewrite::confine(call.text()?, column, &shard.range)?.into_bytes().into()),
                None => (*place, call.sql.into()),
            });
        }
        if let Some(name) = &call.plan().effects.declares_cursor {
            delivery.tag = Tag::of("DECLARE CURSOR");
            return self.declare(name, call, &shards, &parts).await;
        }
        if let Across::Concatenate { limit } = how {
            let unreadable = || Report::refusal("the router cannot read this LIMIT", "Give it as a whole number.");
            delivery.limit =
                limit.as_ref().map(|limit| call.values().count(limit).ok_or_else(unreadable)).transpose()?;
            return self.concatenate(call, &shards, &parts, delivery).await;
        }
        let table = if let Across::Write(table) = how { table.as_deref() } else { None };
        self.change(call, table.filter(|_| self.needs_barrier(&shards)), &shards, parts, delivery).await
    }

    /// Runs an `UPDATE` or a `DELETE`. With a table, it keeps to one [`snapshot`].
    async fn change(
        &mut self,
        call: &Call<'_>,
        table: Option<&Table>,
        shards: &[Arc<Shard>],
        mut parts: Vec<Part<'_>>,
        delivery: &mut Delivery,
    ) -> Result {
        let (places, mut types) = (Vec::from_iter(parts.iter().map(|(place, _)| *place)), call.types.to_vec());
        if let Some(table) = table {
            // The cursor may lack the only use of a parameter, which is what gives that its type.
            if !call.arguments.values.is_empty() {
                types = self.ask_about(call.sql, call.types).await?.parameters;
            }
            let mut cursors = Vec::new();
            for (place, sql) in &mut parts {
                let [cursor, write] = snapshot::keep_to_cursor(&String::from_utf8_lossy(sql), table)?;
                self.held[*place].lease.run_ahead(snapshot::HORIZON.as_bytes(), &[], &Arguments::default());
                cursors.push((*place, cursor.into_bytes().into()));
                *sql = write.into_bytes().into();
            }
            let arguments = Arguments { result_formats: Vec::new(), ..call.arguments.clone() };
            let declare = Call { types: &types, arguments: &arguments, ..*call };
            self.take_snapshots(&declare, shards, &cursors, Start::Cursor(snapshot::CURSOR)).await?;
        }
        let before = self.count_whole_writes(&places, &call.plan().effects, "").await?;
        // In the layout's order, so that two such statements do not deadlock.
        for (place, sql) in &parts {
            self.run(*place, sql, &Call { types: &types, ..*call }, delivery).await?;
        }
        if table.is_some() {
            self.on_places(&places, &format!("CLOSE {}", snapshot::CURSOR)).await?;
        }
        self.check_whole_writes(&places, &call.plan().effects, ("", 0), before).await
    }

    /// Runs a statement on several connections at once.
    pub(super) async fn on_places(&mut self, places: &[usize], sql: &str) -> Result {
        let chosen = self.held.iter_mut().enumerate().filter(|(place, _)| places.contains(place));
        let runs = chosen.map(|(_, held)| {
            held.lease.run(sql.as_bytes(), &[], &Arguments::default());
            held.lease.outcome()
        });
        join_all(runs).await.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    pub(super) async fn enlist_data(&mut self, shards: &[Arc<Shard>]) -> Result<Vec<usize>> {
        let places = self.enlist_all(shards).await?;
        places.iter().try_for_each(|place| self.use_data(*place))?;
        Ok(places)
    }

    async fn concatenate(
        &mut self,
        call: &Call<'_>,
        shards: &[Arc<Shard>],
        parts: &[Part<'_>],
        delivery: &mut Delivery,
    ) -> Result {
        self.start_together(call, shards, parts).await?;
        let (limit, places) =
            (delivery.limit.unwrap_or(u64::MAX), Vec::from_iter(parts.iter().map(|(place, _)| *place)));
        places.iter().for_each(|place| self.note(*place, &call.plan().effects));
        for place in &places {
            if let Err(error) = self.relay(*place, delivery).await {
                self.stop_reading(&places).await;
                return Err(error);
            }
        }
        delivery.tag.rows = delivery.tag.rows.min(Some(limit));
        Ok(())
    }

    /// After an error, the other shards need not finish their parts.
    pub(super) async fn stop_reading(&mut self, places: &[usize]) {
        let patiently = self.held.iter_mut().enumerate().filter(|(place, _)| places.contains(place));
        drop(timeout(CANCEL_PATIENCE, join_all(patiently.map(|(_, held)| held.lease.outcome()))).await);
        let busy = places.iter().map(|place| &self.held[*place].lease).filter(|lease| lease.backlog() > 0);
        let busy: Vec<Arc<Backend>> = busy.map(|lease| lease.backend.clone()).collect();
        if !busy.is_empty() {
            self.registration.client.cancel(|backend| busy.iter().any(|it| std::ptr::eq(&**it, backend))).await;
        }
    }

    fn needs_barrier(&self, shards: &[Arc<Shard>]) -> bool {
        shards.len() > 1 && !self.transaction.has_snapshot
    }

    /// Has each shard take a snapshot for its part, so that they agree on every transaction.
    pub(super) async fn take_snapshots(
        &mut self,
        call: &Call<'_>,
        shards: &[Arc<Shard>],
        parts: &[Part<'_>],
        start: Start<'_>,
    ) -> Result {
        let guarded = if self.needs_barrier(shards) { shards } else { &[] };
        loop {
            let mut barrier = Barrier::raise(&self.router.config, &self.identity.login.database, guarded).await?;
            let opened = self.held.iter_mut().enumerate().filter_map(|(place, Held { lease, .. })| {
                let (_, sql) = parts.iter().find(|(it, _)| *it == place)?;
                match start {
                    Start::Query => {
                        lease.open(sql, call.types, call.arguments);
                        lease.sync();
                    }
                    Start::Cursor(_) => lease.run(sql, call.types, call.arguments),
                }
                Some(lease.outcome())
            });
            let mut opened = Box::pin(join_all(opened));
            let in_time = timeout(BARRIER_PATIENCE, &mut opened).await.ok();
            barrier.lower().await;
            let is_consistent = in_time.is_some() || guarded.is_empty();
            let outcomes = match in_time {
                Some(outcomes) => outcomes,
                None => opened.as_mut().await,
            };
            drop(opened);
            outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))?;
            match start {
                _ if is_consistent => return Ok(()),
                Start::Query => {}
                Start::Cursor(name) => {
                    let places = Vec::from_iter(parts.iter().map(|(place, _)| *place));
                    self.on_places(&places, &format!("CLOSE {}", escape_identifier(name))).await?;
                }
            }
        }
    }

    /// Starts a query on each shard, with such snapshots.
    pub(super) async fn start_together(
        &mut self,
        call: &Call<'_>,
        shards: &[Arc<Shard>],
        parts: &[Part<'_>],
    ) -> Result {
        self.take_snapshots(call, shards, parts, Start::Query).await?;
        for (place, _) in parts {
            let lease = &mut self.held[*place].lease;
            lease.start(Audience::Router);
            lease.end();
            lease.push().await?;
        }
        Ok(())
    }

    /// The place in the layout of the shard that has the parent row for each value. A value without one goes to the first.
    async fn parents_shards(&mut self, query: &str, values: &[Option<&str>]) -> Result<Vec<usize>> {
        let (layout, values, mut owners) =
            (self.layout.clone(), protocol::json(&values).to_string(), vec![0; values.len()]);
        for place in self.enlist_all(&layout.shards).await? {
            let keys = self.held[place].lease.query(query, &[&values]).await?;
            for (owner, key) in owners.iter_mut().zip(keys.column()?) {
                *owner = key.map_or(*owner, |key| layout.place_of(key_id(key)));
            }
        }
        Ok(owners)
    }

    /// One shard computes the rows' keys, and then each shard is sent its own rows.
    async fn insert(&mut self, call: &Call<'_>, insert: Insert<'_>, delivery: &mut Delivery) -> Result {
        self.begin_implicitly().await?;
        // A part may lack the only use of a parameter, which is what gives that its type.
        let (types, layout) = (self.ask_about(call.sql, call.types).await?.parameters, self.layout.clone());
        // Ids from one shard's part of a sequence ascend.
        let computes =
            self.enlist(&if insert.uses_default { layout.first().clone() } else { self.any_shard() }).await?;
        if insert.uses_default {
            self.note(computes, &call.plan().effects);
        }
        let lease = &mut self.held[computes].lease;
        lease.run(
            insert.values()?.as_bytes(),
            &types,
            &Arguments { result_formats: Vec::new(), ..call.arguments.clone() },
        );
        let values = lease.outcome().await?;
        let values: Vec<Option<&str>> = values.column()?.into_iter().map(|value| str::from_utf8(value?).ok()).collect();
        let owners = match insert.parents_keys() {
            Some(query) => self.parents_shards(&query, &values).await?,
            None => {
                values.iter().map(|key| layout.place_of(key.map_or(NULL_KEY, |key| key_id(key.as_bytes())))).collect()
            }
        };
        let mut rows = BTreeMap::<usize, Vec<_>>::new();
        for (number, (owner, value)) in owners.iter().zip(values).enumerate() {
            rows.entry(*owner).or_default().push((number, value));
        }
        if rows.is_empty() {
            rows.insert(0, Vec::new());
        }

        let shards: Vec<Arc<Shard>> = rows.keys().map(|owner| layout.shards[*owner].clone()).collect();
        let places = self.enlist_data(&shards).await?;
        let before = self.count_whole_writes(&places, &call.plan().effects, "").await?;
        let mut returned: BTreeMap<usize, std::vec::IntoIter<Message>> = BTreeMap::new();
        for ((owner, own), place) in rows.iter().zip(&places) {
            self.note_direct(*place, call.plan());
            let lease = &mut self.held[*place].lease;
            lease.run(insert.part(own, &layout.shards[*owner].range)?.as_bytes(), &types, call.arguments);
            let outcome = lease.outcome().await?;
            let description = outcome.description.iter().filter(|_| std::mem::take(&mut delivery.describes));
            outcome.notices.iter().chain(description).try_for_each(|message| self.emit(message))?;
            delivery.tag.add(&outcome.tag);
            returned.insert(*owner, outcome.rows.into_iter());
        }
        self.check_whole_writes(&places, &call.plan().effects, ("", 0), before).await?;
        let last = rows.keys().zip(&places).find(|(owner, _)| Some(*owner) == owners.last()).map(|(_, place)| *place);
        self.note_draw(last.filter(|_| !insert.uses_default).unwrap_or(computes), &call.plan().effects);
        // Clients match the rows of `RETURNING` to their own by position.
        owners.iter().filter_map(|owner| returned.get_mut(owner)?.next()).try_for_each(|row| self.emit(&row))?;
        returned.into_values().flatten().try_for_each(|row| self.emit(&row))
    }
}
