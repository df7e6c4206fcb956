//! Fetches the rows that a statement is to be given, from one moment on all shards.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::BufMut;
use futures::future::try_join_all;

use super::Session;
use super::across::Part;
use super::execute::Call;
use super::gather::{arguments, arrays};
use crate::postgres::Shard;
use crate::postgres::error::{Error, Report, Result, sqlstate};
use crate::postgres::plan::Effects;
use crate::postgres::plan::gather::rows::{self, Locking, Site, Source};
use crate::postgres::server::Server;
use crate::postgres::wire::{Arguments, BINARY, Malformed, Message, Oid, Reader, reply};

/// How often the first rows are looked for again, if others took them before they could be locked.
const LOCK_ATTEMPTS: usize = 20;

/// One source's rows from one shard, as the elements of an array for each column.
#[derive(Clone, Default)]
pub struct Rows {
    count: u32,
    columns: Vec<Vec<u8>>,
}

impl Rows {
    fn starts_with(&self, first: &Self) -> bool {
        self.columns.iter().zip(&first.columns).all(|(own, first)| own.starts_with(first))
    }

    /// A source's parameter, from its rows on each shard.
    pub fn array(parts: &[Self], parameter: usize, element: Oid) -> Vec<u8> {
        let mut array = Vec::new();
        // One dimension, which may have nulls, the elements' type, and the dimension's length and lower bound.
        [1, 1, element, parts.iter().map(|it| it.count).sum(), 1].into_iter().for_each(|word| array.put_u32(word));
        for (shard, part) in (0..).zip(parts) {
            match parameter.checked_sub(1) {
                Some(column) => array.put_slice(part.columns.get(column).map_or(&[], Vec::as_slice)),
                None => (0..part.count).for_each(|_| [4, shard].into_iter().for_each(|word| array.put_u32(word))),
            }
        }
        array
    }
}

/// Reads a shard's answer to [`rows::fetch`]. All shards' rows together may take `room` bytes.
async fn read(
    server: &mut Server,
    sources: &[&Source],
    room: &AtomicU64,
    limit: u64,
) -> Result<(Vec<Rows>, Vec<Message>)> {
    let empty = |source: &&Source| Rows { count: 0, columns: vec![Vec::new(); source.columns.len()] };
    let (mut fetched, mut notices): (Vec<Rows>, _) = (sources.iter().map(empty).collect(), Vec::new());
    while server.backlog() > 0 {
        let Some((message, _)) = server.try_next()? else {
            server.exchange().await?;
            continue;
        };
        let size = match message.tag() {
            reply::ERROR => return Err(Error::Statement(message)),
            reply::ROW => add(&mut fetched, message.reader())?,
            reply::NOTICE => notices.push_mut(message.detached()).bytes().len(),
            _ => 0,
        };
        if room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(size as u64)).is_err() {
            let message = format!("the statement needs over {} MiB of rows from the shards in one place", limit >> 20);
            let hint = "Filter, group or join by the key, or raise router.gatherLimit. EXPLAIN shows what each shard is asked.";
            return Err(Report::new(sqlstate::LIMIT_EXCEEDED, message).with_hint(hint).into());
        }
    }
    Ok((fetched, notices))
}

/// Returns how many bytes the row takes.
fn add(fetched: &mut [Rows], mut row: Reader) -> Result<usize, Malformed> {
    let (_, number) = (row.i16()?, Reader(row.value()?.unwrap_or_default()).u32()?);
    let mut size = 0;
    for (place, rows) in (0..).zip(fetched) {
        rows.count += u32::from(place == number);
        for column in &mut rows.columns {
            let before = row.0;
            row.value()?;
            if place == number {
                // An array has its elements in the form in which a row has its values.
                column.extend_from_slice(&before[..before.len() - row.0.len()]);
                size += before.len() - row.0.len();
            }
        }
    }
    Ok(size.max(8))
}

/// The client's values, with each column of the result in the format in which it travels.
fn fetching<'a>(given: &Arguments<'a>, sources: &[&Source]) -> Arguments<'a> {
    let formats = sources.iter().flat_map(|source| &source.columns).map(|column| column.is_binary().into());
    Arguments { result_formats: [BINARY].into_iter().chain(formats).collect(), ..given.clone() }
}

impl Session {
    /// For each source, its rows from each shard. A step has none yet. `types` has those of the arrays too.
    pub(super) async fn fetch(
        &mut self,
        call: &Call<'_>,
        types: &[Oid],
        sources: &[Source],
        shards: &[Arc<Shard>],
        places: &[usize],
    ) -> Result<Vec<Vec<Rows>>> {
        let asked: Vec<&Source> = sources.iter().filter(|source| source.site != Site::Step).collect();
        let call = Call { arguments: &fetching(call.arguments, &asked), ..*call };
        let by_shard = match asked[..] {
            [source @ Source { locking: Some(locking), .. }] => {
                let rows = self.lock_first(&call, types, sources, (source, locking), shards, places).await?;
                rows.into_iter().map(|rows| vec![rows]).collect()
            }
            _ => self.fetch_together(&call, &asked, shards, &parts(&asked, shards, places)?).await?,
        };
        let mut by_shard: Vec<_> = by_shard.into_iter().map(Vec::into_iter).collect();
        let of_source = |source: &Source| match source.site {
            Site::Step => Vec::new(),
            _ => by_shard.iter_mut().filter_map(Iterator::next).collect(),
        };
        Ok(sources.iter().map(of_source).collect())
    }

    /// For each part, the rows of each source.
    async fn fetch_together(
        &mut self,
        call: &Call<'_>,
        sources: &[&Source],
        shards: &[Arc<Shard>],
        parts: &[Part<'_>],
    ) -> Result<Vec<Vec<Rows>>> {
        self.start_together(call, shards, parts).await?;
        self.read_together(call, sources, &Vec::from_iter(parts.iter().map(|(place, _)| *place))).await
    }

    async fn read_together(
        &mut self,
        call: &Call<'_>,
        sources: &[&Source],
        places: &[usize],
    ) -> Result<Vec<Vec<Rows>>> {
        // The shards only read, whatever the rest of the statement does.
        let effects =
            Effects { declares_cursor: None, cannot_prepare: false, writes: false, ..call.plan().effects.clone() };
        places.iter().for_each(|place| self.held[*place].note(&effects));
        let limit = self.router.config.current().given.gather_limit;
        let (room, mut held) = (AtomicU64::new(limit), Vec::from_iter(self.held.iter_mut().map(Some)));
        let reads = places
            .iter()
            .filter_map(|place| held[*place].take())
            .map(|held| read(&mut held.lease, sources, &room, limit));
        match try_join_all(reads).await {
            Ok(answers) => {
                answers.iter().flat_map(|(_, notices)| notices).try_for_each(|notice| self.emit(notice))?;
                Ok(answers.into_iter().map(|(rows, _)| rows).collect())
            }
            Err(error) => {
                self.stop_reading(places).await;
                Err(error)
            }
        }
    }

    /// Runs a source that reads other sources, on the shard that has the group's sequences.
    pub(super) async fn step(&mut self, call: &Call<'_>, source: &Source) -> Result<Vec<Rows>> {
        let place = self.enlist(&self.layout.first().clone()).await?;
        self.note_draw(place, &call.plan().effects);
        let sql = rows::fetch(&[source], true, None)?;
        self.held[place].lease.run(sql.as_bytes(), call.types, &fetching(call.arguments, &[source]));
        Ok(self.read_together(call, &[source], &[place]).await?.concat())
    }

    /// Each shard has first rows of its own. Only those that are the first of all stay locked.
    async fn lock_first(
        &mut self,
        call: &Call<'_>,
        types: &[Oid],
        sources: &[Source],
        (source, locking): (&Source, &Locking),
        shards: &[Arc<Shard>],
        places: &[usize],
    ) -> Result<Vec<Rows>> {
        let mut unlocked = source.clone();
        unlocked.query.sql = locking.unlocked.clone().unwrap_or(unlocked.query.sql);
        let (unlocked, locked) = (parts(&[&unlocked], shards, places)?, parts(&[source], shards, places)?);
        self.on_places(places, "SAVEPOINT shardwright").await?;
        // Looking without locks waits for no row that loses. It misleads if a lock or a policy takes a winner away.
        let (mut attempts, mut looks_first) = (1..LOCK_ATTEMPTS, locking.unlocked.is_some());
        let rows = loop {
            let first = if looks_first { &unlocked } else { &locked };
            let mut rows = self.fetch_together(call, &[source], shards, first).await?.concat();
            let wins = self.count_winners(call, types, sources, locking, &rows, places[0]).await?;
            let is_settled = |shard: usize| wins[shard] == rows[shard].count && (!looks_first || wins[shard] == 0);
            let unsettled: Vec<usize> = (0..places.len()).filter(|shard| !is_settled(*shard)).collect();
            self.on_places(&Vec::from_iter(unsettled.iter().map(|it| places[*it])), "ROLLBACK TO shardwright").await?;
            let mut was_misled = false;
            for shard in unsettled {
                let ((place, sql), seen) = (&locked[shard], std::mem::take(&mut rows[shard]));
                if wins[shard] > 0 {
                    let sql = [sql, format!(" LIMIT {}", wins[shard]).as_bytes()].concat();
                    self.held[*place].lease.run(&sql, call.types, call.arguments);
                    rows[shard] =
                        self.read_together(call, &[source], &[*place]).await?.concat().pop().unwrap_or_default();
                    was_misled |= looks_first && !seen.starts_with(&rows[shard]);
                }
            }
            if (!was_misled && rows.iter().map(|rows| rows.count).eq(wins)) || attempts.next().is_none() {
                break rows;
            }
            looks_first = false;
            self.on_places(places, "ROLLBACK TO shardwright").await?;
        };
        self.on_places(places, "RELEASE shardwright").await?;
        Ok(rows)
    }

    /// How many of each shard's rows the whole query takes.
    async fn count_winners(
        &mut self,
        call: &Call<'_>,
        types: &[Oid],
        sources: &[Source],
        locking: &Locking,
        rows: &[Rows],
        place: usize,
    ) -> Result<Vec<u32>> {
        let fetched: Vec<Vec<Rows>> =
            sources.iter().map(|it| if it.locking.is_some() { rows.into() } else { Vec::new() }).collect();
        let (arrays, lease) = (arrays(&locking.winners, sources, &fetched), &mut self.held[place].lease);
        let arguments = Arguments { result_formats: vec![BINARY], ..arguments(call.arguments, &arrays) };
        lease.run(locking.winners.sql.as_bytes(), types, &arguments);
        let mut wins = vec![0; rows.len()];
        for shard in lease.outcome().await?.column()? {
            *wins.get_mut(Reader(shard.unwrap_or_default()).u32()? as usize).ok_or(Malformed::Format)? += 1;
        }
        Ok(wins)
    }
}

/// The first shard also gives the rows of whole tables.
fn parts<'a>(sources: &[&Source], shards: &[Arc<Shard>], places: &[usize]) -> Result<Vec<Part<'a>>> {
    let mut parts = Vec::new();
    for (shard, place) in shards.iter().zip(places) {
        let sql = rows::fetch(sources, *place == places[0], shard.is_trimming().then_some(&shard.range))?;
        parts.extend((!sql.is_empty()).then(|| (*place, sql.into_bytes().into())));
    }
    Ok(parts)
}
