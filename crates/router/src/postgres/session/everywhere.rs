//! Runs DDL and the like on every shard, and refuses what leaves a schema that shards cannot hold.

use std::collections::BTreeSet;

use engines::postgres::split::{CHECKSUM, SchemaCheck, add_range_constraint};
use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::Session;
use super::execute::Call;
use super::relay::Delivery;
use super::transaction::Block;
use crate::lock;
use crate::postgres::error::{Error, Report, Result, sqlstate};
use crate::postgres::plan::catalog::Relation;
use crate::postgres::plan::rewrite::{AddColumns, hash_password};
use crate::postgres::plan::{NewIndex, Review};

/// An object exists already, or is gone already: a table or an index, a database, or any other.
const ALREADY_DONE: [&str; 6] = ["42P07", "42P01", "42P04", "3D000", "42710", "42704"];
const RETRIES: usize = 8;

impl Session {
    pub(super) async fn run_everywhere(
        &mut self,
        call: &Call<'_>,
        review: Option<&Review>,
        delivery: &mut Delivery,
    ) -> Result {
        let places = self.enlist_all(&self.layout.shards.clone()).await?;
        self.check_reads(places[0], &call.plan().effects.reads).await?;
        let rewritten = match review.map_or(&[][..], |it| &it.stable_defaults) {
            _ if call.plan().effects.sets_password => hash_password(call.text()?)?,
            [] => None,
            columns => Some(self.with_defaults_computed(call, columns, places[0]).await?),
        };
        let sql = rewritten.as_ref().map_or(call.sql, String::as_bytes);
        let table = match review {
            Some(Review { name, is_new: false, .. }) => {
                self.held[places[0]].lease.query("SELECT $1::regclass::oid", &[name]).await?.text()?
            }
            _ => review.map(|it| it.name.clone()).unwrap_or_default(),
        };
        self.run_giving_way(&places, sql, call, delivery).await?;
        match review {
            Some(review) => self.review(review, &table, &places).await,
            None if call.plan().effects.needs_review => self.review_locked_tables(&places).await,
            None => Ok(()),
        }
    }

    /// Code that looks at a split table's rows could take another course on each shard.
    async fn check_reads(&mut self, place: usize, words: &[String]) -> Result {
        if words.is_empty() {
            return Ok(());
        }
        let find = "SELECT coalesce(json_agg(oid::regclass), '[]') FROM pg_class \
            WHERE oid >= 16384 AND lower(relname) IN (SELECT json_array_elements_text($1::json))";
        let named = self.held[place].lease.query(find, &[&protocol::json(&words).to_string()]).await?;
        for name in named.json::<Vec<String>>()? {
            match self.relation(place, &name).await? {
                Relation::Table(table) if table.key.is_none() => {}
                Relation::Table(_) | Relation::View(_) => {
                    let message = format!("code that changes the schema runs on each shard, and cannot read {name}");
                    return Err(Report::refusal(message, "Read the rows with a statement of their own.").into());
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn with_defaults_computed(&mut self, call: &Call<'_>, columns: &[String], place: usize) -> Result<String> {
        let mut statement = AddColumns::new(call.text()?)?;
        for column in columns {
            let constant = self.held[place].lease.query(&statement.value_of(column)?, &[]).await?.text()?;
            statement.fill(column, &constant)?;
        }
        Ok(statement.sql()?)
    }

    /// The statement takes its locks shard by shard, and so can deadlock with a transaction that a single server would
    /// have let finish. Then it lets go of them, and begins again.
    async fn run_giving_way(
        &mut self,
        places: &[usize],
        sql: &[u8],
        call: &Call<'_>,
        delivery: &mut Delivery,
    ) -> Result {
        self.on_each_participant(b"SAVEPOINT shardwright").await?;
        let (client, mut retries, mut answered) = (self.registration.client.clone(), 0..RETRIES, false);
        loop {
            lock(&client.activity).can_retry = true;
            let mut outcome = Ok(0);
            for place in places {
                let mut silent = Delivery::silent();
                outcome = self.run(*place, sql, call, if answered { &mut silent } else { &mut *delivery }).await;
                if outcome.is_err() {
                    break;
                }
                answered = true;
            }
            lock(&client.activity).can_retry = false;
            let is_cancelled = outcome.as_ref().is_err_and(|error| error.code() == Some(sqlstate::QUERY_CANCELED));
            if !(is_cancelled && retries.next().is_some() && std::mem::take(&mut lock(&client.activity).is_victim)) {
                outcome?;
                return self.on_each_participant(b"RELEASE shardwright").await;
            }
            self.on_each_participant(b"ROLLBACK TO shardwright").await?;
        }
    }

    /// What each shard says to one query.
    async fn answers(&mut self, places: &[usize], sql: &str) -> Result<Vec<String>> {
        let mut answers = Vec::new();
        for place in places {
            answers.push(self.held[*place].lease.query(sql, &[]).await?.text()?);
        }
        Ok(answers)
    }

    /// After code that may have done anything to the tables that it has locked.
    async fn review_locked_tables(&mut self, places: &[usize]) -> Result {
        let locked = self.answers(places, include_str!("../sql/locked_tables.sql")).await?;
        let names = locked.iter().flat_map(|it| serde_json::from_str::<Vec<String>>(it).unwrap_or_default());
        for name in BTreeSet::from_iter(names) {
            let columns = format!(
                "SELECT array_agg((attname, format_type(atttypid, atttypmod), attnotnull) ORDER BY attnum) \
                 FROM pg_attribute WHERE attrelid = to_regclass({}) AND attnum > 0 AND NOT attisdropped",
                escape_literal(&name)
            );
            if self.answers(places, &columns).await?.windows(2).any(|pair| pair[0] != pair[1]) {
                let hint = "Each shard runs the code on its own rows. Change the table with a statement of its own.";
                return Err(Report::refusal(format!("{name} would have different columns on two shards"), hint).into());
            }
            let Relation::Table(table) = self.relation(places[0], &name).await? else { continue };
            let key_before = table.key.clone().filter(|_| table.is_guarded);
            self.review(&Review { key_before, may_differ: true, ..Review::default() }, &name, places).await?;
        }
        Ok(())
    }

    /// `table` is its name, or its OID on the first shard.
    async fn review(&mut self, review: &Review, table: &str, places: &[usize]) -> Result {
        let Relation::Table(table) = self.relation(places[0], table).await? else { return Ok(()) };
        let name = &table.name;
        match &table.key {
            Some(key) if table.key != review.key_before => {
                if self
                    .answers(places, &format!("SELECT EXISTS (SELECT FROM {name})"))
                    .await?
                    .iter()
                    .any(|it| it == "t")
                {
                    let message = format!("{name} would be split by {key}, and its rows are not on their keys' shards");
                    return Err(Report::refusal(
                        message,
                        "Create a new table with the key, and insert the rows into it.",
                    )
                    .into());
                }
                for place in places.iter().filter(|_| !table.is_guarded) {
                    let lease = &mut self.held[*place].lease;
                    let constrain = format!(
                        "ALTER TABLE ONLY {name} {}",
                        add_range_constraint(&escape_identifier(key), &lease.shard.range)
                    );
                    lease.query(&constrain, &[]).await?;
                }
            }
            None if review.is_new && table.is_guarded => {
                let copied = "SELECT string_agg(format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname), ';') \
                    FROM pg_constraint WHERE conrelid = $1::regclass AND starts_with(conname, 'shardwright_range_')";
                for place in places {
                    let lease = &mut self.held[*place].lease;
                    let drop = lease.query(copied, &[name]).await?.text()?;
                    lease.script(&drop).await?;
                }
            }
            None if review.may_differ || review.key_before.is_some() => {
                let checksum = format!("SELECT {CHECKSUM} FROM {name} t");
                if self.answers(places, &checksum).await?.windows(2).any(|pair| pair[0] != pair[1]) {
                    let hint = match review.key_before {
                        Some(_) => "Keep the table's key, and the name that sharding knows it by.",
                        None => "Add the column without a default, set the default, and fill the rows with UPDATE.",
                    };
                    return Err(Report::refusal(
                        format!("{name} would be whole, with different rows on each shard"),
                        hint,
                    )
                    .into());
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Before a commit: refuses the tables and constraints of the transaction that would have held a split.
    pub(super) async fn check_tables(&mut self) -> Result {
        let Some(place) = self.held.iter().position(|held| held.has_joined && held.wrote) else { return Ok(()) };
        self.check_with_related(place, "").await
    }

    /// Checks the tables that the transaction has changed, and `table` unless that is empty.
    async fn check_with_related(&mut self, place: usize, table: &str) -> Result {
        let held = &mut self.held[place];
        let changed = held.lease.query(include_str!("../sql/changed_tables.sql"), &[table]).await?.json()?;
        let check = SchemaCheck::of(changed);
        let mut answers = Vec::new();
        // Compiling the queries would take longer than running them. The transaction ends next.
        held.lease.script("SET LOCAL jit = off").await?;
        for query in check.queries() {
            answers.push(held.lease.query(&query, &[]).await?.text()?);
        }
        let blocker = check.first_blocker(&answers, &self.router.config.current().given.sharding);
        blocker.map_or(Ok(()), |why| {
            Err(Report::refusal(why, "The group has several shards, and nothing has changed. Any statements above belong in the same transaction.").into())
        })
    }

    /// If this fails on some shard, the client can repeat it: a shard on which it is done already is passed over.
    pub(super) async fn run_separately(
        &mut self,
        call: &Call<'_>,
        index: Option<&NewIndex>,
        delivery: &mut Delivery,
    ) -> Result {
        self.close_batch().await?;
        if self.transaction.block != Block::None {
            return self.run_everywhere(call, None, delivery).await;
        }
        let (mut first_error, mut has_run) = (None, false);
        for shard in self.layout.shards.clone() {
            let place = self.enlist(&shard).await?;
            if let Some(index) = index {
                self.drop_invalid_index(place, &index.name).await?;
            }
            let table = index.filter(|_| !has_run && call.plan().effects.changes_tables).map(|index| &index.table[..]);
            let before = self.indexes(place, table).await?;
            let mut silent = Delivery::silent();
            match self.run(place, call.sql, call, if has_run { &mut silent } else { &mut *delivery }).await {
                Ok(_) => {
                    has_run = true;
                    if let Some((table, new)) = table.zip(self.indexes(place, table).await?.difference(&before).next())
                    {
                        self.check_index(place, table, new).await?;
                    }
                }
                Err(error @ Error::Statement(_)) if error.code().is_some_and(|code| ALREADY_DONE.contains(&code)) => {
                    first_error.get_or_insert(error);
                }
                Err(error) => return Err(error),
            }
            // A drain of this shard need not wait for the others.
            self.finish().await?;
        }
        first_error.filter(|_| !has_run).map_or(Ok(()), Err)
    }

    async fn indexes(&mut self, place: usize, table: Option<&str>) -> Result<BTreeSet<String>> {
        let Some(table) = table else { return Ok(BTreeSet::new()) };
        let names =
            "SELECT coalesce(json_agg(indexrelid::regclass), '[]') FROM pg_index WHERE indrelid = to_regclass($1)";
        self.held[place].lease.query(names, &[table]).await?.json()
    }

    /// Drops a new index again if it would have held a split.
    async fn check_index(&mut self, place: usize, table: &str, index: &str) -> Result {
        self.held[place].lease.script("BEGIN").await?;
        let checked = self.check_with_related(place, table).await;
        let lease = &mut self.held[place].lease;
        lease.script("ROLLBACK").await?;
        if checked.is_err() {
            lease.script(&format!("DROP INDEX CONCURRENTLY {index}")).await?;
        }
        checked
    }

    /// A build that has failed leaves an index that only takes up the name.
    async fn drop_invalid_index(&mut self, place: usize, name: &str) -> Result {
        let find = "SELECT indexrelid::regclass FROM pg_index JOIN pg_class c ON c.oid = indexrelid \
            WHERE relname = $1 AND NOT indisvalid AND pg_table_is_visible(indexrelid)";
        let lease = &mut self.held[place].lease;
        match lease.query(find, &[name]).await?.text()? {
            index if index.is_empty() => Ok(()),
            index => lease.query(&format!("DROP INDEX CONCURRENTLY {index}"), &[]).await.map(drop),
        }
    }
}
