//! A transaction in a group of several shards. The router answers `BEGIN` itself, and a shard joins when it is first
//! needed, by running the settings and savepoints so far.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use futures::future::join_all;

use super::Session;
use super::connections::Held;
use super::execute::Call;
use crate::postgres::barrier::Barrier;
use crate::postgres::error::{Report, Result, sqlstate};
use crate::postgres::plan::catalog::Isolation;
use crate::postgres::plan::key::KeyType;
use crate::postgres::plan::{Control, KEY_SETTING, Plan};
use crate::postgres::server::{BUFFER_LIMIT, Settings};
use crate::postgres::wire::{Arguments, Oid, Reader, Tag};
use crate::topology::KeyId;
use crate::topology::key_id;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Block {
    /// The router has begun none. In a group of one shard it never does, and the server keeps track.
    #[default]
    None,
    /// The router has begun one, for a statement or a batch that needs several shards.
    Implicit,
    Explicit,
}

#[derive(Default)]
pub struct Transaction {
    pub block: Block,
    pub isolation: Isolation,
    pub is_failed: bool,
    /// Whether more statements of one `QUERY` may follow.
    pub is_in_script: bool,
    /// Whether it keeps one snapshot, and has taken it.
    pub has_snapshot: bool,
    pub changed_schema: bool,
    pub changed_tables: bool,
    pub changed_sessions: bool,
    pub may_write_whole: bool,
    /// Once it spans shards, the router enforces `idle_in_transaction_session_timeout`.
    pub idle_timeout: Option<Duration>,
    /// What a shard runs when it joins.
    log: Vec<Entry>,
    log_size: usize,
}

pub struct Entry {
    sql: Box<[u8]>,
    types: Vec<Oid>,
    arguments: BytesMut,
    plan: Option<Arc<Plan>>,
    savepoint: Option<String>,
    /// The session's settings after it, if it changes any that the router goes by.
    pub settings: Option<Settings>,
}

impl Entry {
    pub fn of(call: &Call) -> Self {
        let mut arguments = BytesMut::new();
        call.arguments.write(&mut arguments);
        let plan = Some(call.planned.plan.clone());
        Self { sql: call.sql.into(), types: call.types.into(), arguments, plan, savepoint: None, settings: None }
    }

    pub fn new(sql: &str) -> Self {
        let mut arguments = BytesMut::new();
        Arguments::default().write(&mut arguments);
        Self { sql: sql.as_bytes().into(), types: Vec::new(), arguments, plan: None, savepoint: None, settings: None }
    }
}

impl Transaction {
    pub fn join(&self, held: &mut Held) -> Result {
        for entry in &self.log {
            held.lease.run_ahead(&entry.sql, &entry.types, &Arguments::read(Reader(&entry.arguments))?);
            entry.plan.iter().for_each(|plan| held.note(&plan.effects));
        }
        held.has_joined = true;
        Ok(())
    }

    pub fn add(&mut self, entry: Entry) -> Result {
        // Setting a value for each of many rows is common, and only the last time counts.
        let is_repeated =
            |last: &mut Entry| last.savepoint.is_none() && last.sql == entry.sql && last.arguments == entry.arguments;
        self.log.pop_if(is_repeated);
        self.log_size += entry.sql.len() + entry.arguments.len();
        self.log.push(entry);
        if self.log_size > BUFFER_LIMIT {
            self.log_size = self.log.iter().map(|entry| entry.sql.len() + entry.arguments.len()).sum();
        }
        let too_long =
            || Report::new(sqlstate::LIMIT_EXCEEDED, "the transaction has too many settings and savepoints").into();
        if self.log_size > BUFFER_LIMIT { Err(too_long()) } else { Ok(()) }
    }

    /// The settings in force, if the session had `before` when the transaction began.
    pub fn settings<'a>(&'a self, before: &'a Settings) -> &'a Settings {
        self.log.iter().rev().find_map(|entry| entry.settings.as_ref()).unwrap_or(before)
    }

    pub fn has_settings(&self) -> bool {
        self.log.iter().any(|entry| entry.settings.is_some())
    }

    fn savepoint(&self, name: &str) -> Result<usize> {
        let place = self.log.iter().rposition(|entry| entry.savepoint.as_deref() == Some(name));
        place.ok_or_else(|| {
            Report::new(sqlstate::INVALID_SAVEPOINT, format!("savepoint \"{name}\" does not exist")).into()
        })
    }
}

impl Session {
    pub(super) fn check_not_failed(&self) -> Result {
        let message = "current transaction is aborted, commands ignored until end of transaction block";
        if self.transaction.is_failed { Err(Report::new(sqlstate::FAILED_TRANSACTION, message).into()) } else { Ok(()) }
    }

    /// The id of the key with which the client has chosen a shard.
    pub(super) fn chosen_key(&self, key_type: Option<KeyType>) -> Option<KeyId> {
        let key = self.transaction.settings(&self.settings).get(KEY_SETTING).filter(|key| !key.is_empty())?;
        Some(key_type.and_then(|it| it.id_of_text(key)).unwrap_or_else(|| key_id(key.as_bytes())))
    }

    /// Begins a block, unless one is open. It takes in what the client's batch has done so far.
    pub(super) async fn begin_implicitly(&mut self) -> Result {
        self.settle().await?;
        if self.transaction.block != Block::None {
            return Ok(());
        }
        self.transaction.isolation =
            self.planner().catalog().defaults.as_ref().map(|it| it.isolation).unwrap_or_default();
        (self.transaction.block, self.transaction.log) = (Block::Implicit, vec![Entry::new("BEGIN")]);
        if let Some(held) = self.current.map(|place| &mut self.held[place]).filter(|held| held.lease.has_run) {
            self.transaction.join(held)?;
        }
        self.settle().await
    }

    /// Under `REPEATABLE READ`, a shard that joined later would see later commits. So all join at once, unless the
    /// client has chosen one.
    pub(super) async fn take_snapshot(&mut self) -> Result {
        let Transaction { block, isolation, has_snapshot, .. } = self.transaction;
        if block != Block::Explicit || isolation == Isolation::ReadCommitted || has_snapshot {
            return Ok(());
        }
        if isolation == Isolation::RepeatableRead && self.chosen_key(None).is_none() {
            let shards = self.layout.shards.clone();
            self.enlist_all(&shards).await?;
            let mut barrier = Barrier::raise(&self.router.config, &self.identity.login.database, &shards).await?;
            let taken = self.on_each_participant(b"SELECT").await;
            barrier.lower().await;
            taken?;
        }
        self.planning.generation(&self.router, &self.transaction);
        self.transaction.has_snapshot = true;
        Ok(())
    }

    /// A shard would take the time that the transaction spends on another for idleness.
    pub(super) async fn take_over_idle_timeout(&mut self) -> Result {
        let timeout = self.planner().catalog().defaults.as_ref().map_or(0, |it| it.idle_timeout);
        if timeout > 0 {
            self.transaction.idle_timeout = Some(Duration::from_millis(timeout));
            self.on_each_participant(b"SET LOCAL idle_in_transaction_session_timeout = 0").await?;
        }
        Ok(())
    }

    /// Notes that the transaction uses rows of a connection's shard.
    pub(super) fn use_data(&mut self, place: usize) -> Result {
        self.held[place].has_data = true;
        let Transaction { isolation, has_snapshot, .. } = self.transaction;
        let spans_shards = self.held.iter().filter(|held| held.has_data).count() > 1;
        if isolation == Isolation::Serializable && spans_shards {
            return Err(Report::refusal(
                "a SERIALIZABLE transaction cannot span shards",
                "Keep it to the rows of one key, or use REPEATABLE READ.",
            )
            .into());
        }
        if has_snapshot
            && spans_shards
            && self.held.iter().filter(|held| held.has_joined).count() < self.layout.shards.len()
        {
            let message = format!("a REPEATABLE READ transaction that began under {KEY_SETTING} cannot span shards");
            return Err(Report::refusal(message, "Begin it without that setting.").into());
        }
        Ok(())
    }

    /// Runs a statement on all shards of the transaction at once.
    pub(super) async fn on_each_participant(&mut self, sql: &[u8]) -> Result {
        self.settle().await?;
        let runs = self.held.iter_mut().filter(|held| held.has_joined).map(|held| {
            held.lease.run(sql, &[], &Arguments::default());
            held.lease.outcome()
        });
        join_all(runs).await.into_iter().try_for_each(|outcome| outcome.map(drop))
    }

    pub(super) async fn control(&mut self, control: &Control, call: &Call<'_>) -> Result<Tag> {
        let is_explicit = self.transaction.block == Block::Explicit;
        let outside = |what: &str| {
            Report::new(sqlstate::NO_ACTIVE_TRANSACTION, format!("{what} can only be used in transaction blocks"))
        };
        if matches!(control, Control::Begin(_) | Control::Savepoint(_) | Control::Release(_)) {
            self.check_not_failed()?;
        }
        match control {
            Control::Begin(_) if is_explicit => {
                self.emit(
                    &Report::new(sqlstate::ACTIVE_TRANSACTION, "there is already a transaction in progress").warning(),
                )?;
            }
            Control::Begin(isolation) => {
                self.close_batch().await?;
                if self.held.iter().any(|held| held.has_joined) {
                    // They are in a block already, and take only its options.
                    self.on_each_participant(call.sql).await?;
                }
                let transaction = &mut self.transaction;
                (transaction.block, transaction.isolation) = (Block::Explicit, *isolation);
                transaction.log.splice(..transaction.log.len().min(1), [Entry::of(call)]);
            }
            Control::Commit { chain: true } if !is_explicit => return Err(outside("COMMIT AND CHAIN").into()),
            Control::Rollback { chain: true } if !is_explicit => return Err(outside("ROLLBACK AND CHAIN").into()),
            Control::Commit { chain } | Control::Rollback { chain } => {
                if !is_explicit {
                    self.emit(
                        &Report::new(sqlstate::NO_ACTIVE_TRANSACTION, "there is no transaction in progress").warning(),
                    )?;
                }
                self.close_batch().await?;
                let commits = matches!(control, Control::Commit { .. }) && !self.transaction.is_failed;
                let (isolation, log) = (self.transaction.isolation, &mut self.transaction.log);
                let is_characteristic =
                    |entry: &mut Entry| entry.plan.as_ref().is_some_and(|plan| plan.sets_characteristics());
                let log = if *chain { log.extract_if(.., is_characteristic).collect() } else { Vec::new() };
                self.end_transaction(commits).await?;
                if *chain {
                    self.transaction = Transaction { block: Block::Explicit, isolation, log, ..Transaction::default() };
                }
                return Ok(Tag::of(if commits { "COMMIT" } else { "ROLLBACK" }));
            }
            Control::Savepoint(_) if !is_explicit => return Err(outside("SAVEPOINT").into()),
            Control::Release(_) if !is_explicit => return Err(outside("RELEASE SAVEPOINT").into()),
            Control::RollbackTo(_) if !is_explicit => return Err(outside("ROLLBACK TO SAVEPOINT").into()),
            Control::Savepoint(name) => {
                self.on_each_participant(call.sql).await?;
                self.transaction.add(Entry { savepoint: Some(name.clone()), ..Entry::of(call) })?;
                return Ok(Tag::of("SAVEPOINT"));
            }
            Control::Release(name) => {
                let place = self.transaction.savepoint(name)?;
                self.on_each_participant(call.sql).await?;
                self.transaction.log.extract_if(place.., |entry| entry.savepoint.is_some()).for_each(drop);
                return Ok(Tag::of("RELEASE"));
            }
            Control::RollbackTo(name) => {
                let place = self.transaction.savepoint(name)?;
                self.on_each_participant(call.sql).await?;
                self.transaction.log.truncate(place + 1);
                self.transaction.is_failed = false;
                self.planning.reset();
                return Ok(Tag::of("ROLLBACK"));
            }
        }
        let is_start = call.sql.trim_ascii_start().first().is_some_and(|first| first.eq_ignore_ascii_case(&b's'));
        Ok(Tag::of(if is_start { "START TRANSACTION" } else { "BEGIN" }))
    }
}
