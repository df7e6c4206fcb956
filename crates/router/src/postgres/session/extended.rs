//! The extended protocol: a client's statements and portals.
//!
//! Only a statement's values say where it runs. So a `PARSE` waits for its `BIND`, and goes to any shard only if the
//! client wants an answer before that.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use bytes::BufMut;

use super::Session;
use super::execute::Call;
use super::relay::{Delivery, Kept};
use crate::postgres::Shard;
use crate::postgres::error::{Error, Report, Result, sqlstate};
use crate::postgres::plan::{Across, Fetch, Plan, Route};
use crate::postgres::schema::Planned;
use crate::postgres::server::{Audience, BUFFER_LIMIT, Statement, columns};
use crate::postgres::wire::{self, Arguments, Malformed, Message, PORTAL, Reader, STATEMENT, Tag, reply};

/// What a statement or a portal takes beside its text, roughly.
const OVERHEAD: usize = 512;
const PORTAL_LIMIT: usize = 10_000;
const DEFERRED_LIMIT: usize = 1000;

/// Its key is secret, so that no client can make its statement pass for another's.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

#[derive(Default)]
pub struct Extended {
    statements: HashMap<Box<[u8]>, Prepared>,
    /// What `statements` take, in bytes.
    size: usize,
    portals: HashMap<Box<[u8]>, Portal>,
    deferred: VecDeque<Deferred>,
}

struct Prepared {
    statement: Arc<Statement>,
    /// With the id of the planner that made it.
    planned: Option<(u64, Arc<Planned>)>,
    /// The count of changes of schema at which its columns were last known to hold.
    checked: u64,
}

enum Deferred {
    Parse(Arc<Statement>),
    Describe(Arc<Statement>),
}

enum Portal {
    /// A server has it.
    On(Arc<Shard>, Arc<Planned>),
    /// The router carries it out when it is executed.
    Bound(Arc<Statement>, Message),
    /// Its rows are in this cursor, which several shards have.
    Cursor(Arc<Statement>, Message, String),
    /// It has run, and the client has yet to fetch these replies.
    Ran(Arc<Statement>, Message, VecDeque<Message>),
}

fn unknown(code: &'static str, what: &str, name: &[u8]) -> Error {
    Report::new(code, format!("{what} \"{}\" does not exist", String::from_utf8_lossy(name))).into()
}

fn too_much(what: &str) -> Error {
    Report::new(sqlstate::LIMIT_EXCEEDED, format!("the session has too many {what}")).into()
}

/// A `BIND`'s portal and statement, and the rest.
fn read_bind(message: &Message) -> Result<(&[u8], &[u8], Reader<'_>)> {
    let mut reader = message.reader();
    Ok((reader.string()?, reader.string()?, reader))
}

impl Extended {
    pub fn has_many_deferred(&self) -> bool {
        self.deferred.len() > DEFERRED_LIMIT
    }

    pub fn has(&self, name: &[u8]) -> bool {
        self.statements.contains_key(name)
    }

    pub fn forget(&mut self, name: &[u8]) {
        self.size -= self.statements.remove(name).map_or(0, |it| it.statement.sql.len() + OVERHEAD);
    }

    pub fn forget_unnamed(&mut self) {
        if !self.statements.is_empty() {
            self.forget(&[]);
        }
    }

    pub fn forget_all(&mut self) {
        (self.statements, self.size) = Default::default();
    }

    pub fn end_transaction(&mut self) {
        self.portals.clear();
        self.portals.shrink_to(2);
    }

    /// `unprepared` are the statements that a server has refused or skipped.
    pub fn on_error(&mut self, unprepared: impl Iterator<Item = Arc<Statement>>) {
        let deferred = std::mem::take(&mut self.deferred).into_iter();
        for statement in
            deferred.filter_map(|it| if let Deferred::Parse(it) = it { Some(it) } else { None }).chain(unprepared)
        {
            if self.statements.get(&statement.name).is_some_and(|it| it.statement.id == statement.id) {
                self.forget(&statement.name);
            }
        }
    }

    pub fn shard_of(&self, portal: &[u8]) -> Option<&Arc<Shard>> {
        if let Portal::On(shard, _) = self.portals.get(portal)? { Some(shard) } else { None }
    }

    pub fn shards(&self) -> impl Iterator<Item = &Arc<Shard>> {
        self.portals.keys().filter_map(|name| self.shard_of(name))
    }

    fn statement(&self, name: &[u8]) -> Result<Arc<Statement>> {
        let prepared = self
            .statements
            .get(name)
            .ok_or_else(|| unknown(sqlstate::UNKNOWN_STATEMENT, "prepared statement", name))?;
        Ok(prepared.statement.clone())
    }

    fn add_portal(&mut self, name: &[u8], portal: Portal) -> Result {
        let size = |portal: &Portal| match portal {
            Portal::On(..) => OVERHEAD,
            Portal::Bound(_, bind) | Portal::Cursor(_, bind, _) => OVERHEAD + bind.bytes().len(),
            Portal::Ran(.., replies) => OVERHEAD + replies.iter().map(|it| it.bytes().len()).sum::<usize>(),
        };
        if !name.is_empty()
            && (self.portals.len() >= PORTAL_LIMIT || self.portals.values().map(size).sum::<usize>() > BUFFER_LIMIT)
        {
            return Err(too_much("portals"));
        }
        self.portals.insert(name.into(), portal);
        Ok(())
    }

    pub fn close_portal(&mut self, name: &[u8]) {
        self.portals.remove(name);
    }
}

impl Session {
    pub(super) fn parse(&mut self, message: &Message) -> Result {
        let mut reader = message.reader();
        let (name, sql, types) = (reader.string()?, reader.string()?, reader.list(Reader::u32)?);
        let extended = &mut self.extended;
        if name.is_empty() {
            extended.forget_unnamed();
        }
        if extended.has(name) {
            let message = format!("prepared statement \"{}\" already exists", String::from_utf8_lossy(name));
            return Err(Report::new(sqlstate::DUPLICATE_STATEMENT, message).into());
        }
        if !name.is_empty() && extended.size + sql.len() > BUFFER_LIMIT {
            return Err(too_much("prepared statements"));
        }
        // Settings such as `TimeZone` bear on what a statement's literals mean.
        let hash = if name.is_empty() { 0 } else { HASHER.hash_one((sql, &types, &self.settings)) };
        let (id, columns, checked) = (crate::next_id(), Default::default(), self.router.schemas.changes());
        let statement = Arc::new(Statement { id, name: name.into(), sql: sql.into(), types, hash, columns });
        extended.size += sql.len() + OVERHEAD;
        extended.deferred.push_back(Deferred::Parse(statement.clone()));
        extended.statements.insert(name.into(), Prepared { statement, planned: None, checked });
        Ok(())
    }

    async fn plan_statement(&mut self, statement: &Statement) -> Result<Arc<Planned>> {
        let planner = self.planner().id;
        let is_it = |prepared: &&mut Prepared| prepared.statement.id == statement.id;
        let known = self.extended.statements.get_mut(&statement.name).filter(is_it).and_then(|it| it.planned.as_ref());
        if let Some((_, planned)) = known.filter(|(id, _)| *id == planner) {
            return Ok(planned.clone());
        }
        let planned = Arc::new(self.plan(&statement.sql).await?);
        let prepared = self.extended.statements.get_mut(&statement.name).filter(is_it);
        if let Some(prepared) = prepared.filter(|_| !matches!(planned.plan.route, Route::Refused(_))) {
            prepared.planned = Some((planner, planned.clone()));
        }
        Ok(planned)
    }

    /// Sends the requests that have waited, to the shard of the statement that follows them if there is one.
    pub(super) async fn send_deferred(&mut self, shard: Option<&Arc<Shard>>) -> Result {
        while let Some(Deferred::Parse(statement) | Deferred::Describe(statement)) = self.extended.deferred.front() {
            let (statement, is_parse) = (statement.clone(), matches!(self.extended.deferred[0], Deferred::Parse(_)));
            let place = match shard {
                Some(shard) if self.extended.deferred.len() <= 2 => Some(self.enlist(shard).await?),
                _ => Box::pin(self.connection_to_parse(&statement)).await?,
            };
            match (place, is_parse) {
                (Some(place), true) => self.held[place].lease.prepare(&statement, Audience::Client),
                (Some(place), false) => self.held[place].lease.describe(&statement),
                (None, true) => self.reply(reply::PARSE_COMPLETE, &[]).await?,
                (None, false) => {
                    self.reply(reply::PARAMETER_DESCRIPTION, &[0, 0]).await?;
                    self.reply(reply::NO_DATA, &[]).await?;
                }
            }
            self.extended.deferred.pop_front();
        }
        Ok(())
    }

    /// `None` for a statement that controls the transaction, which no shard need hear of.
    async fn connection_to_parse(&mut self, statement: &Statement) -> Result<Option<usize>> {
        if self.layout.is_sharded() {
            let planned = self.plan_statement(statement).await?;
            if matches!(planned.plan.route, Route::Control(_)) {
                return Ok(None);
            }
            self.get_ready_for(&planned.plan).await?;
            // Only the shard that has a cursor, or a statement from `PREPARE`, can describe its rows.
            match &planned.plan.route {
                Route::Cursor(name, _) => return self.enlist(&self.shard_of_cursor(name.as_bytes())).await.map(Some),
                Route::First(_) => return self.enlist(&self.layout.first().clone()).await.map(Some),
                _ => {}
            }
        }
        self.enlist(&self.any_shard()).await.map(Some)
    }

    /// A reply of the router's own, which has to come after the servers'.
    async fn reply(&mut self, tag: u8, body: &[u8]) -> Result {
        Box::pin(self.settle()).await?;
        wire::put(&mut self.client.output, tag, |output| output.put_slice(body));
        Ok(())
    }

    pub(super) async fn bind(&mut self, message: &Message) -> Result {
        let (portal, name, rest) = read_bind(message)?;
        let statement = self.extended.statement(name)?;
        if !portal.is_empty() && self.extended.portals.contains_key(portal) {
            let message = format!("cursor \"{}\" already exists", String::from_utf8_lossy(portal));
            return Err(Report::new(sqlstate::DUPLICATE_CURSOR, message).into());
        }
        let planned = self.plan_statement(&statement).await?;
        let arguments =
            if matches!(planned.plan.route, Route::Split(_)) { Arguments::read(rest)? } else { Arguments::default() };
        let call = Call {
            sql: &statement.sql,
            planned: &planned,
            types: &statement.types,
            arguments: &arguments,
            is_simple: false,
        };
        let may_differ = statement.columns.get().is_some()
            && (self.transaction.changed_schema
                || self.extended.statements.get(name).is_some_and(|it| it.checked != self.router.schemas.changes()));
        let Some(shard) = self.direct_shard(&call)? else {
            Box::pin(self.send_deferred(None)).await?;
            if may_differ {
                Box::pin(self.check_columns(&statement, None)).await?;
            }
            self.reply(reply::BIND_COMPLETE, &[]).await?;
            return self.extended.add_portal(portal, Portal::Bound(statement, message.detached()));
        };
        let place = self.enlist_for(&shard, &planned.plan).await?;
        let place = if self.extended.deferred.is_empty() {
            place
        } else {
            self.send_deferred(Some(&shard)).await?;
            self.enlist(&shard).await?
        };
        if may_differ {
            Box::pin(self.check_columns(&statement, Some(place))).await?;
        }
        self.prepare_to_draw(place, &planned.plan.effects);
        self.held[place].lease.bind(portal, &statement, rest.0);
        self.extended.add_portal(portal, Portal::On(shard, planned))
    }

    /// A driver reads rows by the columns that it was told of first, and a server may be parsing the statement anew.
    async fn check_columns(&mut self, statement: &Statement, place: Option<usize>) -> Result {
        let changes = self.router.schemas.changes();
        let outcome = match place {
            None => self.ask_about(&statement.sql, &statement.types).await?,
            Some(place) => {
                self.settle().await?;
                let lease = &mut self.held[place].lease;
                lease.describe_own(&statement.sql, &statement.types);
                // A `SYNC` would commit what the client's batch has done so far.
                lease.flush();
                lease.outcome().await?
            }
        };
        if outcome.description.as_ref().map(columns).transpose()?.as_ref() != statement.columns.get() {
            return Err(Error::result_type_changed());
        }
        self.extended.statements.get_mut(&statement.name).into_iter().for_each(|it| it.checked = changes);
        Ok(())
    }

    /// The connection that has a portal. One that the router does not know may be a cursor.
    async fn enlist_for_portal(&mut self, name: &[u8]) -> Result<usize> {
        let shard = self.shard_of_cursor(name);
        if !self.extended.deferred.is_empty() {
            Box::pin(self.send_deferred(None)).await?;
        }
        self.check_not_failed()?;
        self.enlist(&shard).await
    }

    pub(super) async fn describe(&mut self, message: &Message) -> Result {
        let mut reader = message.reader();
        let (kind, name) = (reader.u8()?, reader.string()?);
        match (kind, self.extended.portals.get(name)) {
            (STATEMENT, _) => {
                let statement = self.extended.statement(name)?;
                self.extended.deferred.push_back(Deferred::Describe(statement));
                Ok(())
            }
            (
                PORTAL,
                Some(
                    Portal::Bound(statement, bind)
                    | Portal::Cursor(statement, bind, _)
                    | Portal::Ran(statement, bind, _),
                ),
            ) => {
                let (statement, bind) = (statement.clone(), bind.clone());
                Box::pin(self.describe_bound(&statement, &bind)).await
            }
            (PORTAL, _) => self.enlist_for_portal(name).await.map(|place| self.held[place].lease.forward(message)),
            _ => Err(Malformed::Format.into()),
        }
    }

    async fn describe_bound(&mut self, statement: &Statement, bind: &Message) -> Result {
        self.send_deferred(None).await?;
        let description = match &self.plan_statement(statement).await?.plan.route {
            Route::Control(_) | Route::Deallocate(_) => None,
            Route::Cursor(name, _) => {
                let place = self.enlist(&self.shard_of_cursor(name.as_bytes())).await?;
                self.ask_at(place, &statement.sql, &statement.types).await?.description
            }
            _ => self.ask_about(&statement.sql, &statement.types).await?.description,
        };
        let Some(description) = description else { return self.reply(reply::NO_DATA, &[]).await };
        let (formats, mut fields) = (Arguments::read(read_bind(bind)?.2)?.result_formats, wire::fields(&description)?);
        fields.iter_mut().enumerate().for_each(|(index, field)| field.format = wire::format_at(&formats, index));
        self.reply(reply::ROW_DESCRIPTION, wire::row_description(&fields).body()).await
    }

    pub(super) async fn execute_portal(&mut self, message: &Message) -> Result {
        let mut reader = message.reader();
        let (name, limit) = (reader.string()?, reader.u32()?.cast_signed());
        let plan: Option<Arc<Plan>> = match self.extended.portals.get(name) {
            Some(Portal::On(_, planned)) => Some(planned.plan.clone()),
            Some(_) => {
                return Box::pin(self.execute_bound(name, usize::try_from(limit).ok().filter(|it| *it > 0))).await;
            }
            None if self.shards_of_cursor(name).is_some() => {
                return Err(
                    Report::refusal("a cursor of several shards cannot be executed as a portal", "Use FETCH.").into()
                );
            }
            None => None,
        };
        let place = self.enlist_for_portal(name).await?;
        plan.iter().for_each(|plan| self.note_direct(place, plan));
        self.held[place].lease.forward(message);
        let Some(plan) = plan else { return Ok(()) };
        // The client's next requests depend on how these end.
        if plan.effects.copies_in || plan.effects.forgets_statements {
            Box::pin(self.settle()).await?;
            self.after_success(place, &plan);
        }
        Ok(())
    }

    async fn execute_bound(&mut self, name: &[u8], limit: Option<usize>) -> Result {
        self.catch_up().await?;
        if limit.is_some() {
            self.make_cursor(name).await?;
        }
        if let Some(Portal::Cursor(statement, bind, cursor)) = self.extended.portals.get(name) {
            let (statement, bind, cursor) = (statement.clone(), bind.clone(), cursor.clone());
            return self.fetch_portal(&statement, &bind, &cursor, limit.map_or(u64::MAX, |it| it as u64)).await;
        }
        if let Some(Portal::Bound(statement, bind)) = self.extended.portals.get(name) {
            let (statement, bind) = (statement.clone(), bind.clone());
            let (planned, arguments) = (self.plan_statement(&statement).await?, Arguments::read(read_bind(&bind)?.2)?);
            let call = Call {
                sql: &statement.sql,
                planned: &planned,
                types: &statement.types,
                arguments: &arguments,
                is_simple: false,
            };
            // The data of a `COPY` does not come in parts.
            let copies = matches!(&planned.plan.route, Route::Split(it) if it.across == Ok(Across::CopyOut));
            let limit = limit.filter(|_| !copies);
            self.kept = limit.map(|_| Kept::default());
            self.execute(&call).await?;
            let replies = self.kept.take().unwrap_or_default().replies;
            self.extended.add_portal(name, Portal::Ran(statement, bind, replies))?;
            if limit.is_none() {
                return Ok(());
            }
        }
        let Some(Portal::Ran(.., replies)) = self.extended.portals.get_mut(name) else {
            return Err(unknown(sqlstate::UNKNOWN_CURSOR, "portal", name));
        };
        let (output, mut sent) = (&mut self.client.output, 0);
        while let Some(row) = replies.pop_front_if(|it| it.tag() != reply::COMMAND_COMPLETE && Some(sent) != limit) {
            output.put_slice(row.bytes());
            sent += 1;
        }
        match replies.front().map(Tag::read) {
            _ if Some(sent) == limit => wire::put(output, reply::PORTAL_SUSPENDED, |_| {}),
            Some(tag) if tag.command != "SELECT" => output.put_slice(tag.message().bytes()),
            _ => output.put_slice(Tag { command: "SELECT".into(), rows: Some(sent as u64) }.message().bytes()),
        }
        Ok(())
    }

    /// A portal whose shards' rows are concatenated needs none of them kept, however many the client takes at a time.
    async fn make_cursor(&mut self, name: &[u8]) -> Result {
        let Some(Portal::Bound(statement, bind)) = self.extended.portals.get(name) else { return Ok(()) };
        let (statement, bind) = (statement.clone(), bind.clone());
        let plan = self.plan_statement(&statement).await?.plan.clone();
        let streams = matches!(&plan.route, Route::Split(it) if it.across == Ok(Across::Concatenate { limit: None }));
        if !streams || plan.explain.is_some() || plan.effects.declares_cursor.is_some() {
            return Ok(());
        }
        let cursor = format!("shardwright_{}", crate::next_id());
        let sql = [format!("DECLARE {cursor} NO SCROLL CURSOR FOR ").as_bytes(), &statement.sql].concat();
        let arguments = Arguments { result_formats: Vec::new(), ..Arguments::read(read_bind(&bind)?.2)? };
        let call = Call {
            sql: &sql,
            planned: &self.plan(&sql).await?,
            types: &statement.types,
            arguments: &arguments,
            is_simple: false,
        };
        self.get_ready_for(call.plan()).await?;
        self.execute_on_shards(&call, &mut Delivery::silent()).await?;
        self.extended.add_portal(name, Portal::Cursor(statement, bind, cursor))
    }

    async fn fetch_portal(&mut self, statement: &Statement, bind: &Message, cursor: &str, count: u64) -> Result {
        self.check_not_failed()?;
        let (planned, arguments) = (self.plan_statement(statement).await?, Arguments::read(read_bind(bind)?.2)?);
        let call = Call { sql: &statement.sql, planned: &planned, types: &[], arguments: &arguments, is_simple: false };
        let mut delivery = Delivery::new(false);
        self.use_cursor(cursor, Fetch::Rows(count), &call, &mut delivery).await?;
        match delivery.tag.rows == Some(count) {
            true => self.reply(reply::PORTAL_SUSPENDED, &[]).await,
            false => self.emit(&Tag { command: "SELECT".into(), ..delivery.tag }.message()),
        }
    }

    pub(super) async fn close(&mut self, message: &Message) -> Result {
        let mut reader = message.reader();
        let (kind, name) = (reader.u8()?, reader.string()?);
        self.send_deferred(None).await?;
        let cursor = match self.extended.portals.get(name) {
            Some(Portal::Cursor(.., cursor)) => Some(cursor.clone()),
            _ => self.shards_of_cursor(name).map(|_| String::from_utf8_lossy(name).into()),
        };
        if let Some(cursor) = cursor.filter(|_| kind == PORTAL && !self.transaction.is_failed) {
            Box::pin(self.close_cursor(&cursor)).await?;
        }
        let shard = self.extended.shard_of(name).or(self.cursors.get(name).and_then(|it| it.first()));
        let shard = shard.filter(|_| kind == PORTAL).cloned();
        match shard.and_then(|shard| self.held.iter().any(|held| held.is_on(&shard)).then_some(shard)) {
            Some(shard) => {
                let place = self.enlist(&shard).await?;
                self.held[place].lease.forward(message);
            }
            None => self.reply(reply::CLOSE_COMPLETE, &[]).await?,
        }
        match kind {
            STATEMENT => self.extended.forget(name),
            _ => self.extended.close_portal(name),
        }
        Ok(())
    }
}
