//! Tells the statements that go to one shard as they are from those that the router carries out itself.

use std::sync::Arc;

use postgres_protocol::escape::escape_literal;

use super::Session;
use super::relay::Delivery;
use super::state::read_settings;
use super::transaction::{Block, Entry};
use crate::postgres::Shard;
use crate::postgres::error::{Error, Report, Result, sqlstate};
use crate::postgres::peers::Request;
use crate::postgres::plan::catalog::Isolation;
use crate::postgres::plan::key::Values;
use crate::postgres::plan::place::{Placement, place};
use crate::postgres::plan::{Across, KEY_SETTING, Plan, Route, Setting, WholeWrite, explain, own_objects};
use crate::postgres::schema::{PLANNED_SETTINGS, Planned};
use crate::postgres::server::{Audience, Outcome};
use crate::postgres::wire::{self, Arguments, Oid, Tag};

/// One run of a statement.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub sql: &'a [u8],
    pub planned: &'a Planned,
    pub types: &'a [Oid],
    pub arguments: &'a Arguments<'a>,
    /// Whether it came in the simple protocol, in which rows are described without being asked for.
    pub is_simple: bool,
}

impl Call<'_> {
    pub fn plan(&self) -> &Plan {
        &self.planned.plan
    }

    pub fn values(&self) -> Values<'_> {
        Values { sql: self.sql, literals: &self.planned.literals, types: self.types, arguments: self.arguments }
    }

    pub fn text(&self) -> Result<&str> {
        str::from_utf8(self.sql)
            .map_err(|_| Report::new(sqlstate::NOT_SUPPORTED, "the statement is not in UTF-8").into())
    }
}

impl Session {
    pub(super) fn shard_of_cursor(&self, name: &[u8]) -> Arc<Shard> {
        self.extended
            .shard_of(name)
            .or(self.cursors.get(name).and_then(|it| it.first()))
            .cloned()
            .unwrap_or_else(|| self.any_shard())
    }

    fn shard_of_last_draw(&self) -> Arc<Shard> {
        let last = self.drew.as_ref().map(|(shard, _)| self.layout.shard_of(shard.start).clone());
        last.filter(|_| self.layout.is_sharded() || self.held.is_empty()).unwrap_or_else(|| self.any_shard())
    }

    /// The one shard that runs a statement unchanged, if there is one.
    fn only_shard(&self, call: &Call) -> Result<Option<Arc<Shard>>> {
        let (layout, plan) = (&self.layout, call.plan());
        Ok(Some(match &plan.route {
            Route::Any => self
                .chosen_key(None)
                .filter(|_| self.held.is_empty())
                .map_or_else(|| self.any_shard(), |it| layout.shard_of(it).clone()),
            Route::Deallocate(name) if self.extended.has(name.as_bytes()) => return Ok(None),
            Route::First(_) | Route::Deallocate(_) => layout.first().clone(),
            Route::Last => self.shard_of_last_draw(),
            Route::Cursor(name, _) if self.shards_of_cursor(name.as_bytes()).is_none() => {
                self.shard_of_cursor(name.as_bytes())
            }
            Route::Split(split) => {
                match place(split, &plan.effects, &call.values(), layout, self.chosen_key(split.key_type)) {
                    Ok(Placement::One(shard)) => layout.shards[shard].clone(),
                    _ => return Ok(None),
                }
            }
            Route::CopyIn(table) if table.key.is_some() => {
                match self.chosen_key(table.key_column().and_then(|key| key.key_type)) {
                    Some(key) => layout.shard_of(key).clone(),
                    None => return Ok(None),
                }
            }
            _ => return Ok(None),
        }))
    }

    /// Only the shard that has drawn a value knows it.
    fn check_last_value(&self, call: &Call) -> Result {
        let is_whole = matches!(call.plan().route, Route::Whole(WholeWrite::Replay(_)));
        let shard = self.only_shard(call)?.or_else(|| is_whole.then(|| self.layout.first().clone()));
        if self.drew.is_none() || shard.is_some_and(|shard| shard.id == self.shard_of_last_draw().id) {
            return Ok(());
        }
        let message = "currval or lastval would run on another shard than the one that has drawn the value";
        Err(Report::refusal(message, "Get the id with RETURNING, or with a SELECT of its own.").into())
    }

    /// The shard to which a statement is passed on, unless the router has more to do for it.
    pub(super) fn direct_shard(&self, call: &Call) -> Result<Option<Arc<Shard>>> {
        let Plan { effects, explain, .. } = call.plan();
        if effects.reads_last_value && !effects.calls_nextval && self.layout.is_sharded() {
            self.check_last_value(call)?;
        }
        let needs_router = self.layout.is_sharded()
            && (effects.may_write_whole || !effects.copied_settings.is_empty() || explain.is_some());
        if needs_router { Ok(None) } else { self.only_shard(call) }
    }

    /// What has to happen before a server sees a statement.
    pub(super) async fn get_ready_for(&mut self, plan: &Plan) -> Result {
        self.check_not_failed()?;
        if self.transaction.isolation != Isolation::ReadCommitted && !plan.effects.takes_no_snapshot {
            Box::pin(self.take_snapshot()).await?;
        }
        if plan.effects.changes_sessions {
            Box::pin(self.router.broadcast(Request::CloseIdle)).await;
        }
        Ok(())
    }

    pub(super) async fn enlist_for(&mut self, shard: &Arc<Shard>, plan: &Plan) -> Result<usize> {
        self.get_ready_for(plan).await?;
        let is_held = self.held.iter().any(|held| held.is_on(shard));
        let place = self.enlist(shard).await?;
        // The connection that drew the value may pass to another client between two transactions.
        self.held[place].pin.is_for_good |= plan.effects.reads_last_value && !is_held;
        if matches!(plan.route, Route::Split(_) | Route::CopyIn(_)) {
            self.use_data(place)?;
        }
        Ok(place)
    }

    pub(super) fn note_direct(&mut self, place: usize, plan: &Plan) {
        self.note(place, &plan.effects);
        self.held[place].wrote |= plan.effects.writes_rows;
    }

    pub(super) fn after_success(&mut self, place: usize, plan: &Plan) {
        if plan.effects.forgets_statements {
            self.extended.forget_all();
            self.held[place].lease.forget_prepared();
        }
    }

    /// Passes a statement on in the simple protocol.
    pub(super) async fn query_on(&mut self, shard: &Arc<Shard>, call: &Call<'_>) -> Result {
        let place = self.enlist_for(shard, call.plan()).await?;
        self.note_direct(place, call.plan());
        let lease = &mut self.held[place].lease;
        if call.plan().effects.forgets_statements {
            // One statement of several may have done so, even if a later one fails.
            lease.forget_prepared();
        }
        lease.send_query(call.sql, Audience::Client);
        self.settle().await?;
        self.after_success(place, call.plan());
        Ok(())
    }

    /// Has a server parse and describe a statement.
    pub(super) async fn ask_about(&mut self, sql: &[u8], types: &[Oid]) -> Result<Outcome> {
        self.check_not_failed()?;
        self.close_batch().await?;
        let place = self.enlist(&self.any_shard()).await?;
        self.ask_at(place, sql, types).await
    }

    pub(super) async fn ask_at(&mut self, place: usize, sql: &[u8], types: &[Oid]) -> Result<Outcome> {
        let lease = &mut self.held[place].lease;
        lease.describe_own(sql, types);
        lease.sync();
        lease.outcome().await
    }

    /// Runs SQL in the place of a client's statement, with its values. Returns how many rows its tag counts.
    pub(super) async fn run(
        &mut self,
        place: usize,
        sql: &[u8],
        call: &Call<'_>,
        delivery: &mut Delivery,
    ) -> Result<u64> {
        let before = delivery.tag.rows.unwrap_or(0);
        self.note(place, &call.plan().effects);
        self.held[place].lease.run(sql, call.types, call.arguments);
        self.relay(place, delivery).await?;
        let rows = delivery.tag.rows.unwrap_or(0).saturating_sub(before);
        self.held[place].wrote |= call.plan().effects.writes_rows && rows > 0;
        Ok(rows)
    }

    /// Carries a statement out, and sends the client all of its replies.
    pub(super) async fn execute(&mut self, call: &Call<'_>) -> Result {
        self.settle().await?;
        let tag = match &call.plan().route {
            Route::Control(control) => self.control(control, call).await?,
            Route::Script => return self.run_script(call).await,
            Route::Deallocate(name) if self.extended.has(name.as_bytes()) => {
                self.check_not_failed()?;
                self.extended.forget(name.as_bytes());
                Tag::of("DEALLOCATE")
            }
            _ => {
                self.get_ready_for(call.plan()).await?;
                if call.is_simple || self.extended.shard_of(b"").is_none() {
                    self.held.iter_mut().for_each(|held| held.lease.close_unnamed_portal());
                }
                let mut delivery = Delivery::new(call.is_simple);
                self.execute_on_shards(call, &mut delivery).await?;
                delivery.tag
            }
        };
        // A server reports a failed commit in the place of its statement's tag.
        if call.is_simple && self.transaction.block == Block::Implicit && !self.transaction.is_in_script {
            self.end_transaction(true).await?;
        }
        self.emit(&tag.message())
    }

    pub(super) async fn execute_on_shards(&mut self, call: &Call<'_>, delivery: &mut Delivery) -> Result {
        let (plan, layout) = (call.plan(), self.layout.clone());
        let placement = match &plan.route {
            Route::Split(split) => {
                Some(place(split, &plan.effects, &call.values(), &layout, self.chosen_key(split.key_type)))
            }
            _ => None,
        };
        if let Some(explain) = plan.explain {
            return self.explain(call, explain, placement, delivery).await;
        }
        if let Some(shard) = self.only_shard(call)? {
            self.begin_implicitly().await?;
            let place = self.enlist_for(&shard, plan).await?;
            let before = self.count_whole_writes(&[place], &plan.effects, "").await?;
            match &plan.route {
                Route::CopyIn(_) => self.copy_to(&[place], call, None, delivery).await?,
                _ => _ = self.run(place, call.sql, call, delivery).await?,
            }
            self.copy_settings(place, &plan.effects.copied_settings).await?;
            return self.check_whole_writes(&[place], &plan.effects, ("", 0), before).await;
        }
        match (&plan.route, placement) {
            (_, Some(Ok(placement))) => self.run_across(call, placement, delivery).await,
            (Route::Refused(refusal), _) => Err(self.refuse(call, refusal.clone()).await),
            (_, Some(Err(refusal))) => Err(self.refuse(call, refusal).await),
            (Route::Whole(write), _) => self.write_whole(call, write, delivery).await,
            (Route::Cursor(name, fetch), _) => self.use_cursor(name, *fetch, call, delivery).await,
            (Route::Catalogs, _) => {
                self.begin_implicitly().await?;
                let (place, sql) = (self.enlist(layout.first()).await?, own_objects::hide(call.text()?)?);
                self.run(place, sql.as_bytes(), call, delivery).await.map(drop)
            }
            (Route::CopyIn(table), _) => self.copy_across(call, table, delivery).await,
            (Route::Everywhere(review), _) => self.run_everywhere(call, review.as_ref(), delivery).await,
            (Route::Separately(index), _) => self.run_separately(call, index.as_ref(), delivery).await,
            (Route::Setting(setting), _) => self.change_settings(call, setting, delivery).await,
            _ => self.run_on_held(call, delivery).await,
        }
    }

    /// If a single server would not take the statement either, its error is the better one.
    async fn refuse(&mut self, call: &Call<'_>, refusal: Report) -> Error {
        let is_over_limit = [sqlstate::LIMIT_EXCEEDED, sqlstate::TOO_COMPLEX].contains(&refusal.code);
        let checked = if is_over_limit { Ok(()) } else { self.ask_about(call.sql, call.types).await.map(drop) };
        checked.err().unwrap_or(refusal.into())
    }

    /// One shard explains its part, under a line that says where the statement goes.
    async fn explain(
        &mut self,
        call: &Call<'_>,
        options: crate::postgres::plan::Explain,
        placement: Option<std::result::Result<Placement<'_>, Report>>,
        delivery: &mut Delivery,
    ) -> Result {
        let (plan, layout) = (call.plan(), self.layout.clone());
        let only = self.only_shard(call)?;
        let (shards, why) =
            explain::describe(&plan.route, placement.as_ref(), layout.shards.len(), self.chosen_key(None).is_some());
        let shards: Vec<Arc<Shard>> =
            only.map_or_else(|| shards.iter().map(|it| layout.shards[*it].clone()).collect(), |it| vec![it]);
        let is_whole_answer = shards.len() == 1
            && !plan.effects.may_write_whole
            && !matches!(placement, Some(Ok(Placement::Across { .. })));
        if options.runs && (shards.is_empty() || (plan.effects.writes && !is_whole_answer)) {
            let refusal = Report::refusal(
                format!("EXPLAIN ANALYZE would run this on one shard alone: {why}"),
                "Leave ANALYZE out.",
            );
            return Err(self.refuse(call, refusal).await);
        }
        let names = shards.iter().map(|shard| shard.name.as_str()).collect::<Vec<_>>().join(", ");
        let line = if names.is_empty() { format!("Router: {why}") } else { format!("Router: {names} ({why})") };
        self.begin_implicitly().await?;
        let mut lines = vec![line];
        if matches!(placement, Some(Ok(Placement::Across { how: Across::Gather, .. })))
            || plan.route == Route::Whole(WholeWrite::Gather)
        {
            lines.extend(explain::steps(&Box::pin(self.plan_gather(call, &shards)).await?.gather));
        }
        match options.is_text {
            true => delivery.heading = lines.iter().map(|line| wire::row(&[Some(line.as_bytes())])).collect(),
            false => self.emit(&Report::new("00000", lines.join("\n")).notice())?,
        }
        let place = self.enlist(&shards.first().cloned().unwrap_or_else(|| self.any_shard())).await?;
        self.run(place, call.sql, call, delivery).await.map(drop)
    }

    /// The statements of one `QUERY` form a transaction, unless they say otherwise.
    async fn run_script(&mut self, script: &Call<'_>) -> Result {
        let unreadable = |error: pg_query::Error| Report::new(sqlstate::NOT_SUPPORTED, error.to_string());
        let statements = pg_query::split_with_parser(script.text()?).map_err(unreadable)?;
        for sql in statements.into_iter().map(str::as_bytes) {
            while let Err(error) = Box::pin(self.run_in_script(sql)).await {
                let Error::Moved = error else { return Err(error) };
                self.follow_move()?;
            }
        }
        Ok(())
    }

    async fn run_in_script(&mut self, sql: &[u8]) -> Result {
        let (planned, arguments) = (self.plan(sql).await?, Arguments::default());
        let call = Call { sql, planned: &planned, types: &[], arguments: &arguments, is_simple: true };
        self.begin_implicitly().await?;
        self.transaction.is_in_script = true;
        match self.direct_shard(&call)? {
            Some(shard) => self.query_on(&shard, &call).await,
            None => self.execute(&call).await,
        }
    }

    async fn change_settings(&mut self, call: &Call<'_>, setting: &Setting, delivery: &mut Delivery) -> Result {
        self.begin_implicitly().await?;
        let first = self.enlist(&self.any_shard()).await?;
        self.run(first, call.sql, call, delivery).await?;
        for place in 0..self.held.len() {
            if place != first && self.held[place].has_joined {
                self.run(place, call.sql, call, &mut Delivery::silent()).await?;
            }
        }
        let is_named = |name: &&str| setting.names.as_ref().is_none_or(|names| names.iter().any(|it| it == name));
        let names: Vec<&str> = PLANNED_SETTINGS.into_iter().chain([KEY_SETTING]).filter(is_named).collect();
        let mut entry = Entry::of(call);
        if !names.is_empty() {
            let before = self.transaction.settings(&self.settings);
            entry.settings = Some(read_settings(&mut self.held[first].lease, before, names).await?);
            self.planning.reset();
        }
        self.transaction.isolation = setting.isolation.unwrap_or(self.transaction.isolation);
        self.transaction.add(entry)
    }

    /// Gives the transaction's other shards the values that these settings have on one.
    async fn copy_settings(&mut self, from: usize, names: &[String]) -> Result {
        if names.is_empty() {
            return Ok(());
        }
        let (before, list) = (self.transaction.settings(&self.settings), names.iter().map(String::as_str).collect());
        let settings = read_settings(&mut self.held[from].lease, before, list).await?;
        let copies = names.iter().filter_map(|name| {
            Some(format!(
                "pg_catalog.set_config({}, {}, true)",
                escape_literal(name),
                escape_literal(settings.get(name)?)
            ))
        });
        let sql = format!("SELECT {}", Vec::from_iter(copies).join(", "));
        self.on_each_participant(sql.as_bytes()).await?;
        self.planning.reset();
        let mut entry = Entry::new(&sql);
        entry.settings = Some(settings);
        self.transaction.add(entry)
    }

    async fn run_on_held(&mut self, call: &Call<'_>, delivery: &mut Delivery) -> Result {
        self.close_batch().await?;
        let mut shards: Vec<Arc<Shard>> = self.held.iter().map(|held| held.lease.shard.clone()).collect();
        shards.extend(shards.is_empty().then(|| self.any_shard()));
        for shard in shards {
            let place = self.enlist(&shard).await?;
            self.run(place, call.sql, call, delivery).await?;
            self.after_success(place, call.plan());
        }
        Ok(())
    }
}
