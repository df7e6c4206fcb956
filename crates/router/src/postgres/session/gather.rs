//! Carries out a statement whose rows have to be [brought together](gather) from several shards.

use std::sync::Arc;

use super::Session;
use super::execute::Call;
use super::fetch::Rows;
use super::relay::Delivery;
use crate::postgres::Shard;
use crate::postgres::error::{Error, Report, Result, sqlstate};
use crate::postgres::plan::copy::Format;
use crate::postgres::plan::copy_out::CopyOut;
use crate::postgres::plan::gather::rows::{self, Column, Query, Site, Source};
use crate::postgres::plan::gather::{Conditions, Described, Gather, Stop};
use crate::postgres::plan::{Across, KEY_SETTING, Route, WholeWrite};
use crate::postgres::schema::Gathering;
use crate::postgres::server::Audience;
use crate::postgres::wire::{self, Arguments, BINARY, Message, Oid, Tag, oid, reply};

/// Each round of lookups goes one view, or one subquery of a write, further.
const ROUNDS: usize = 200;

fn cannot_run(why: &str) -> Error {
    let hint = format!("Confine it to one key, or choose a shard with SET LOCAL {KEY_SETTING} = '<key>'.");
    Report::refusal(format!("the router cannot run this statement across shards: {why}"), hint).into()
}

/// A server has taken the client's own statement, so a fault that it finds in the router's SQL is not the client's.
fn not_the_clients(error: Error) -> Error {
    match error.code() {
        Some(code) if code.starts_with("42") && code != sqlstate::NO_PRIVILEGE => cannot_run(&error.to_string()),
        _ => error,
    }
}

fn fields(description: Option<&Message>) -> Result<Vec<wire::Field<'_>>> {
    Ok(description.map(wire::fields).transpose()?.unwrap_or_default())
}

fn names(description: Option<&Message>) -> Result<Vec<String>> {
    Ok(fields(description)?.iter().map(|field| String::from_utf8_lossy(field.name).into()).collect())
}

/// The client's values, and then those arrays that a query uses.
pub fn arguments<'a>(given: &Arguments<'a>, arrays: &'a [Option<Vec<u8>>]) -> Arguments<'a> {
    let formats = (0..given.values.len()).map(|place| wire::format_at(&given.formats, place));
    Arguments {
        formats: formats.chain(arrays.iter().map(|_| BINARY)).collect(),
        values: given.values.iter().copied().chain(arrays.iter().map(Option::as_deref)).collect(),
        result_formats: given.result_formats.clone(),
    }
}

/// `fetched` has, for each source, its rows from each shard.
pub fn arrays(query: &Query, sources: &[Source], fetched: &[Vec<Rows>]) -> Vec<Option<Vec<u8>>> {
    let of_source = |(source, parts): (&Source, &Vec<Rows>)| {
        let array = |(place, element)| {
            query.parameters.contains(&(source.first + place)).then(|| Rows::array(parts, place, element))
        };
        source.element_types().enumerate().map(array).collect::<Vec<_>>()
    };
    sources.iter().zip(fetched).flat_map(of_source).collect()
}

impl Session {
    pub(super) async fn gather(&mut self, call: &Call<'_>, shards: &[Arc<Shard>], delivery: &mut Delivery) -> Result {
        let places = self.enlist_data(shards).await?;
        // The shards take turns at doing the rest.
        let combines = &shards[self.registration.key.0 as usize % shards.len()];
        self.enlist(combines).await?;
        let gathering = self.plan_gather(call, shards).await?;
        let Gathering { gather: Gather { sources, statement }, types, description } = &*gathering;
        let own = Call { types: &types[..types.len() - rows::parameter_types(sources).len()], ..*call };
        if own.types.len() != call.arguments.values.len() {
            return Err(Report::new(
                sqlstate::PROTOCOL_VIOLATION,
                "the statement was given the wrong number of parameters",
            )
            .into());
        }
        let mut fetched = self.fetch(&own, types, sources, shards, &places).await?;
        for (number, source) in sources.iter().enumerate().filter(|(_, it)| it.site == Site::Step) {
            let arrays = arrays(&source.query, sources, &fetched);
            let step = Call { types, arguments: &arguments(call.arguments, &arrays), ..*call };
            fetched[number] = self.step(&step, source).await?;
        }
        let arrays = arrays(statement, sources, &fetched);
        drop(fetched);

        self.enlist(combines).await?;
        let (sql, arguments) = (statement.sql.as_bytes(), arguments(call.arguments, &arrays));
        let rest = Call { sql, planned: &self.plan(sql).await?, types, arguments: &arguments, ..*call };
        let gathers = match &rest.plan().route {
            Route::Split(split) => split.across == Ok(Across::Gather) && self.direct_shard(&rest)?.is_none(),
            route => *route == Route::Whole(WholeWrite::Gather),
        };
        if gathers {
            return Err(cannot_run("it does not say to which shard each row belongs, or uses what only one shard has"));
        }
        if let Some(description) = description.as_ref().filter(|_| std::mem::take(&mut delivery.describes)) {
            self.emit(description)?;
        }
        Box::pin(self.execute_on_shards(&rest, delivery)).await
    }

    pub(super) async fn plan_gather(&mut self, call: &Call<'_>, shards: &[Arc<Shard>]) -> Result<Arc<Gathering>> {
        let is_trimming = shards.iter().any(|shard| shard.is_trimming());
        let conditions = Conditions { is_trimming, has_snapshot: self.transaction.has_snapshot };
        let (planner, key) = (self.planner().clone(), (call.sql.to_vec(), call.types.to_vec(), conditions));
        if let Some(known) = planner.gathering(&key) {
            return Ok(known);
        }
        let given = self.ask_about(call.sql, call.types).await?;
        let mut described = Described { parameters: given.parameters.len(), ..Described::default() };
        for _ in 0..ROUNDS {
            let wanted = match planner.gather(call.text()?, &mut described, conditions).await {
                Err(Stop::Refused(report)) => return Err(report.into()),
                Err(Stop::Wants(wanted)) => wanted,
                Ok(gather) => {
                    let types = [given.parameters, rows::parameter_types(&gather.sources)].concat();
                    let gathering = Gathering { gather, types, description: given.description };
                    if call.plan().explain.is_none() {
                        self.check_result(&gathering).await?;
                    }
                    return Ok(planner.keep(self.planning.generation(&self.router, &self.transaction), key, gathering));
                }
            };
            self.look_up(&planner, wanted.catalog).await?;
            for sql in wanted.names {
                let outcome = self.ask_about(sql.as_bytes(), &given.parameters).await.map_err(not_the_clients)?;
                described.names.insert(sql, names(outcome.description.as_ref())?);
            }
            for (sql, arrays) in wanted.columns {
                let columns = self.columns_of(&sql, call, &given.parameters, &arrays).await.map_err(not_the_clients)?;
                described.columns.insert(sql, columns);
            }
        }
        Err(Report::new(sqlstate::TOO_COMPLEX, "the statement has too many parts to run across shards").into())
    }

    /// The client is told the columns of its own statement, so those of the router's have to be the same.
    async fn check_result(&mut self, Gathering { gather, types, description }: &Gathering) -> Result {
        let own = self.ask_about(gather.statement.sql.as_bytes(), types).await.map_err(not_the_clients)?;
        let (given, own) = (fields(description.as_ref())?, fields(own.description.as_ref())?);
        // A table's row has lost the name of its type, but not its form.
        let is_same = |(given, own): (&wire::Field, &wire::Field)| {
            [given.type_oid, oid::RECORD, oid::RECORD_ARRAY].contains(&own.type_oid)
        };
        let is_alike = given.len() == own.len() && given.iter().zip(&own).all(is_same);
        if is_alike { Ok(()) } else { Err(cannot_run("a column would have another type")) }
    }

    async fn columns_of(&mut self, sql: &str, call: &Call<'_>, own: &[Oid], arrays: &[Oid]) -> Result<Vec<Column>> {
        let types = [own, arrays].concat();
        let described = self.ask_about(sql.as_bytes(), &types).await?;
        let column = |field: wire::Field| Column::new(String::from_utf8_lossy(field.name).into(), field.type_oid);
        let mut columns: Vec<Column> = fields(described.description.as_ref())?.into_iter().map(column).collect();
        if columns.iter().all(Column::is_plain) {
            return Ok(columns);
        }
        let (place, nulls) = (self.enlist(&self.any_shard()).await?, vec![None; arrays.len()]);
        let mut arguments = Arguments { result_formats: Vec::new(), ..arguments(call.arguments, &nulls) };
        // `EXPLAIN` may be only described, and have no values.
        arguments.values.resize(types.len(), None);
        arguments.formats.resize(types.len(), 0);
        let lease = &mut self.held[place].lease;
        lease.run(rows::probe(sql, columns.len()).as_bytes(), &types, &arguments);
        let (probed, is_text_exact): (Vec<(String, Option<String>)>, bool) = lease.outcome().await?.json()?;
        columns.iter_mut().zip(probed).for_each(|(column, probed)| (column.sql_type, column.collation) = probed);
        match columns.iter().find(|column| !is_text_exact && !column.is_binary()) {
            Some(Column { sql_type, .. }) => Err(Report::refusal(
                format!("values of type {sql_type} might change on their way between shards"),
                "Set DateStyle to ISO, and extra_float_digits to 1.",
            )
            .into()),
            None => Ok(columns),
        }
    }

    pub(super) async fn copy_out(&mut self, call: &Call<'_>, shards: &[Arc<Shard>], delivery: &mut Delivery) -> Result {
        self.enlist_data(shards).await?;
        let text = call.text()?;
        let copy = self.with_catalog(|lookup| CopyOut::new(text, lookup)).await??;
        self.enlist(&shards[0]).await?;
        let names = names(self.ask_about(copy.query.as_bytes(), &[]).await?.description.as_ref())?;
        let place = self.enlist(&self.any_shard()).await?;
        let lease = &mut self.held[place].lease;
        lease.open(copy.frame.as_bytes(), &[], &Arguments::default());
        lease.start(Audience::Router);
        lease.end();
        let mut frame = lease.outcome().await?.copied;
        // The end marker of the binary format is in the same message as its header.
        let is_binary = matches!(copy.format, Format::Binary);
        let last = frame.pop_if(|it| is_binary && it.tag() == reply::COPY_DATA);
        let data = |part: &[u8]| Message::new(reply::COPY_DATA, |body| body.extend_from_slice(part));
        let (header, end) = last.as_ref().and_then(|it| it.body().split_last_chunk::<2>()).unzip();

        let (sql, result_formats) = (copy.query.clone().into_bytes(), vec![is_binary.into()]);
        let arguments = Arguments { result_formats, ..Arguments::default() };
        let query =
            Call { sql: &sql, planned: &self.plan(&sql).await?, types: &[], arguments: &arguments, is_simple: false };
        frame.iter().chain(header.map(data).as_ref()).try_for_each(|message| self.emit(message))?;
        let mut rows = Delivery { encoder: Some(copy.encoder(&names)), ..Delivery::new(false) };
        Box::pin(self.execute_on_shards(&query, &mut rows)).await?;
        let done = Message::new(reply::COPY_DONE, |_| {});
        end.map(|it| data(it)).iter().chain([&done]).try_for_each(|message| self.emit(message))?;
        delivery.tag = Tag { command: "COPY".into(), ..rows.tag };
        Ok(())
    }
}
