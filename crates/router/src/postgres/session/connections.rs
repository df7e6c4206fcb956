//! The connections that a session holds: for its transaction, or for longer if one has state that cannot be moved.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use super::Session;
use super::transaction::Block;
use crate::gate::{Priority, Wait};
use crate::lock;
use crate::postgres::Shard;
use crate::postgres::error::{Error, Report, Result, sqlstate};
use crate::postgres::peers;
use crate::postgres::plan::Effects;
use crate::postgres::pool::{self, Lease, Request};
use crate::postgres::server::Audience;
use crate::postgres::wire::{Arguments, Message, Put, request};

pub struct Held {
    pub lease: Lease,
    /// Whether it is within the session's transaction block.
    pub has_joined: bool,
    pub wrote: bool,
    /// Whether it has used a split table or written a whole one, which is what `SERIALIZABLE` would have to watch.
    pub has_data: bool,
    pub cannot_prepare: bool,
    /// What statements may have changed in its session, until that is read back.
    pub changed_settings: Vec<String>,
    pub may_pin: bool,
    pub pin: Pin,
}

/// Why a connection stays with its session between transactions.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Pin {
    pub has_temporary_objects: bool,
    /// Session locks, held cursors and the like.
    pub has_other_objects: bool,
    /// The router cannot tell what it has.
    pub is_for_good: bool,
}

impl Held {
    fn new(lease: Lease) -> Self {
        let (has_joined, wrote, has_data, cannot_prepare, changed_settings, may_pin, pin) = Default::default();
        Self { lease, has_joined, wrote, has_data, cannot_prepare, changed_settings, may_pin, pin }
    }

    /// Notes what a statement that is sent to it may do.
    pub fn note(&mut self, effects: &Effects) {
        self.wrote |= effects.writes;
        self.cannot_prepare |= effects.cannot_prepare;
        self.may_pin |= effects.may_pin;
        self.pin.is_for_good |= effects.pins;
        for name in &effects.settings {
            self.changed_settings.extend((!self.changed_settings.contains(name)).then(|| name.clone()));
        }
    }

    pub fn is_on(&self, shard: &Arc<Shard>) -> bool {
        Arc::ptr_eq(&self.lease.shard, shard)
    }
}

impl Session {
    /// For a statement that every shard answers alike.
    pub(super) fn any_shard(&self) -> Arc<Shard> {
        let own = self.held.iter().find(|held| held.pin.has_temporary_objects || held.cannot_prepare);
        let own = own.or(self.current.map(|place| &self.held[place])).map(|held| &held.lease.shard);
        own.unwrap_or_else(|| self.layout.any(self.registration.key.0.into())).clone()
    }

    /// Makes the connection to a shard the current one, within the session's transaction. Returns its place in `held`.
    pub(super) async fn enlist(&mut self, shard: &Arc<Shard>) -> Result<usize> {
        let is_in_block = self.transaction.block != Block::None;
        match self.current {
            Some(place) if self.held[place].is_on(shard) && (self.held[place].has_joined || !is_in_block) => {
                return Ok(place);
            }
            Some(_) => Box::pin(self.close_batch()).await?,
            None => {}
        }
        let place = self.hold(shard).await?;
        if self.transaction.block != Block::None && !self.held[place].has_joined {
            self.transaction.join(&mut self.held[place])?;
            if self.transaction.block == Block::Explicit && self.held.len() > 1 {
                Box::pin(self.take_over_idle_timeout()).await?;
            }
        }
        self.current = Some(place);
        Ok(place)
    }

    /// The same for several. Their places are in the order of `shards`.
    pub(super) async fn enlist_all(&mut self, shards: &[Arc<Shard>]) -> Result<Vec<usize>> {
        self.begin_implicitly().await?;
        let mut places = Vec::new();
        for shard in shards {
            // What makes a shard join is sent with its first statement.
            self.current = None;
            places.push(self.enlist(shard).await?);
        }
        self.current = None;
        Ok(places)
    }

    /// Gets the replies that are due, and leaves the current connection free to be sent a `SYNC`. Outside a block,
    /// that would commit what the client's batch has done so far, so a block is begun.
    pub(super) async fn close_batch(&mut self) -> Result {
        self.settle().await?;
        match self.current.map(|place| &mut self.held[place].lease) {
            // A single shard keeps track of the client's blocks itself.
            _ if !self.layout.is_sharded() => Ok(()),
            Some(lease) if lease.has_run => self.begin_implicitly().await,
            Some(lease) if lease.is_unsynced => {
                lease.sync();
                self.settle().await
            }
            _ => Ok(()),
        }
    }

    /// Holds a connection to a shard that has passed its gate, and has the session's settings.
    pub(super) async fn hold(&mut self, shard: &Arc<Shard>) -> Result<usize> {
        let place = self.held.iter().position(|held| held.is_on(shard));
        if let Some(place) = place.filter(|place| self.held[*place].lease.pass.is_some()) {
            return Ok(place);
        }
        let is_underway = self.held.iter().any(|held| held.lease.pass.is_some());
        let priority = if is_underway { Priority::Underway } else { Priority::New };
        let types = match self.layout.is_sharded() {
            true => {
                self.planning.generation(&self.router, &self.transaction).types(&self.identity.login.database, shard)
            }
            false => Some(None),
        };
        let at_once = (place.is_none() && types.is_some()).then(|| pool::try_lease(shard, &self.request(priority)));
        let place = match at_once.flatten() {
            Some(mut lease) => {
                lease.types = types.flatten();
                self.add(lease)
            }
            None => Box::pin(self.wait_for(shard, place, priority)).await?,
        };
        if is_underway {
            lock(&self.registration.client.activity).spans_since.get_or_insert_with(SystemTime::now);
        }
        if self.held[place].lease.settings != self.settings {
            Box::pin(self.apply_settings(place)).await?;
        }
        Ok(place)
    }

    fn request(&self, priority: Priority) -> Request<'_> {
        let (credential, same_as) = (Some(&self.identity.credential), self.drew.as_ref().map(|(_, used)| *used));
        Request { login: &self.identity.login, credential, settings: &self.settings, priority, same_as }
    }

    fn add(&mut self, mut lease: Lease) -> usize {
        // `currval` must give neither another client's value, nor an earlier one of this client's.
        if lease.has_drawn && self.drew.as_ref().is_none_or(|(_, used)| *used != lease.last_use()) {
            lease.has_drawn = false;
            lease.send_query("DISCARD SEQUENCES", Audience::Nobody);
        }
        lock(&self.registration.client.activity).backends.push(lease.backend.clone());
        self.held.push(Held::new(lease));
        self.held.len() - 1
    }

    /// `place` is that of a pinned connection to the shard.
    async fn wait_for(&mut self, shard: &Arc<Shard>, place: Option<usize>, priority: Priority) -> Result<usize> {
        let (router, client) = (self.router.clone(), self.registration.client.clone());
        let _waiting = crate::Counted::new(&router.clients.waiting);
        let wait = Arc::new(Wait(shard.gate.clone()));
        let open = self.held.iter().filter(|held| held.lease.pass.is_some());
        open.for_each(|held| held.lease.shard.gate.note_wait(&wait));
        let work = async {
            let (generation, database) =
                (self.planning.generation(&router, &self.transaction).clone(), &self.identity.login.database);
            let types = match generation.types(database, shard) {
                _ if !self.layout.is_sharded() => None,
                Some(types) => types,
                None => generation.load_types(&router.config, &self.layout, database, shard).await?,
            };
            let place = match place {
                Some(place) => pool::renew(&mut self.held[place].lease, priority).await.map(|()| place)?,
                None => {
                    let lease = pool::lease(&router.config, shard, &self.request(priority)).await?;
                    self.add(lease)
                }
            };
            self.held[place].lease.types = types;
            Ok(place)
        };
        tokio::select! {
            place = work => place,
            () = client.cancelled.notified() => Err(Report::new(sqlstate::QUERY_CANCELED, "canceling statement due to user request").into()),
        }
    }

    /// `currval` and `lastval` have to be asked on that connection.
    pub(super) fn note_draw(&mut self, place: usize, effects: &Effects) {
        if effects.draws {
            self.held[place].lease.has_drawn = true;
            self.drew = Some((self.held[place].lease.shard.clone(), 0));
        }
    }

    /// If another shard has drawn since this one did, its last values are no longer the session's.
    pub(super) fn prepare_to_draw(&mut self, place: usize, effects: &Effects) {
        let held = &mut self.held[place];
        if effects.draws && held.lease.has_drawn && self.drew.as_ref().is_some_and(|(shard, _)| !held.is_on(shard)) {
            held.lease.run_ahead(b"DISCARD SEQUENCES", &[], &Arguments::default());
        }
        self.note_draw(place, effects);
    }

    /// Notes what a statement that is sent to a connection may do.
    pub(super) fn note(&mut self, place: usize, effects: &Effects) {
        let held = &mut self.held[place];
        held.note(effects);
        self.transaction.changed_schema |= effects.changes_schema;
        self.transaction.changed_tables |= effects.changes_tables;
        self.transaction.changed_sessions |= effects.changes_sessions;
        if effects.changes_schema {
            self.planning.reset();
        }
        if let Some(cursor) = &effects.declares_cursor {
            self.cursors.insert(cursor.clone().into(), vec![held.lease.shard.clone()]);
        }
        self.prepare_to_draw(place, effects);
    }

    /// After an error: drops the replies that are due, and fails a transaction that only a server keeps track of.
    pub(super) async fn abandon_requests(&mut self) -> Result {
        let is_in_block = self.transaction.block != Block::None;
        for Held { lease, .. } in &mut self.held {
            lease.end_copy(&Message::new(request::COPY_FAIL, |body| body.put_string("another shard has failed")));
            if is_in_block && lease.is_unsynced {
                lease.sync();
            } else if !is_in_block && !lease.is_skipping && (lease.has_run || lease.status == b'T') {
                lease.abort();
            } else if lease.backlog() > 0 {
                lease.flush();
            }
            if let Err(error @ (Error::Fatal(_) | Error::Disconnected(_))) = lease.outcome().await {
                return Err(error);
            }
        }
        Ok(())
    }

    /// After a transaction: gives back the connections that the session need not keep.
    pub(super) async fn finish(&mut self) -> Result {
        if self.held.iter().any(|held| held.may_pin || !held.changed_settings.is_empty()) {
            Box::pin(self.read_state_back()).await?;
        }
        self.pass_asides_on();
        {
            let mut activity = lock(&self.registration.client.activity);
            (activity.spans_since, activity.is_victim, activity.is_committing) = Default::default();
            activity.backends.clear();
            let pinned = self.held.iter().filter(|held| held.pin != Pin::default());
            activity.backends.extend(pinned.map(|held| held.lease.backend.clone()));
        }
        self.router.counters.transactions.fetch_add(self.current.take().is_some().into(), Relaxed);
        for held in self.held.extract_if(.., |held| held.pin == Pin::default()) {
            let drew = self.drew.as_mut().filter(|(shard, _)| held.is_on(shard) && held.lease.has_drawn);
            let used = held.lease.release();
            drew.into_iter().for_each(|(_, last)| *last = used);
        }
        for held in &mut self.held {
            (held.lease.pass, held.has_joined, held.wrote, held.has_data, held.cannot_prepare) = Default::default();
        }
        self.cursors.retain(|_, shards| shards.iter().all(|shard| self.held.iter().any(|held| held.is_on(shard))));
        self.extended.end_transaction();
        let ended = std::mem::take(&mut self.transaction);
        if ended.changed_schema || ended.has_settings() {
            self.planning.reset();
        }
        // The client learns of its commit only once no router plans by the old schema.
        for (is_due, request) in
            [(ended.changed_schema, peers::Request::SchemaChanged), (ended.changed_sessions, peers::Request::CloseIdle)]
        {
            if is_due {
                Box::pin(self.router.broadcast(request)).await;
            }
        }
        Ok(())
    }
}
