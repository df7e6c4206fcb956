//! Decides where a request runs, and makes one reply of several shards', without I/O. A shard is its place in the layout.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use protocol::shard_map::hash_tag;

use super::commands::{Command, Kind, Merge};
use super::resp::{self, Request, items, number, text};
use crate::topology::{Layout, key_id};

pub fn shard_of<P>(key: &[u8], layout: &Layout<P>) -> usize {
    if layout.is_sharded() { layout.place_of(key_id(hash_tag(key).unwrap_or(key))) } else { 0 }
}

pub fn refusal(command: &Command, why: &str) -> Bytes {
    resp::error(format!("ERR the router does not run '{}': {why}", command.name))
}

pub fn cross_slot() -> Bytes {
    resp::error("CROSSSLOT Keys in request don't hash to the same shard; give them one hash tag, as in {user1}:cart")
}

/// The shard of all of these, if there are any.
pub fn same_shard(mut shards: impl Iterator<Item = usize>) -> Result<Option<usize>, Bytes> {
    let first = shards.next();
    if shards.all(|shard| Some(shard) == first) { Ok(first) } else { Err(cross_slot()) }
}

/// The one shard that can run a request. `None` if any can.
pub fn only_shard<P>(command: &Command, request: &Request, layout: &Layout<P>) -> Result<Option<usize>, Bytes> {
    let keys = || command.keys(request).map(|place| shard_of(request.word(place), layout));
    match command.kind {
        Kind::Refused(why) => Err(refusal(command, why)),
        Kind::Any | Kind::Channels => Ok(None),
        _ if !layout.is_sharded() => Ok(Some(0)),
        Kind::Everywhere(_) | Kind::Scan => {
            Err(resp::error(format!("CROSSSLOT '{}' needs every shard; run it outside MULTI", command.name)))
        }
        Kind::Sort => {
            same_shard(keys().take(1).chain(sorted_by(request)?.into_iter().map(|key| shard_of(key, layout))))
        }
        _ if !command.takes_keys() => {
            Err(refusal(command, "it names no key, and would see only one shard; connect to that"))
        }
        _ if ["eval", "fcall"].iter().any(|it| command.name.starts_with(it)) && request.word(2) == b"0" => {
            Err(refusal(command, "it would see only one shard; pass a key, which chooses that"))
        }
        _ => same_shard(keys()),
    }
}

/// The other keys of a `SORT`. A pattern stands for all of its own if it has a hash tag before its `*`.
fn sorted_by(request: &Request) -> Result<Vec<&[u8]>, Bytes> {
    let (mut keys, mut places) = (Vec::new(), 2..request.len());
    while let Some(place) = places.next() {
        let (is_pattern, key) = (request.is(place, "by") || request.is(place, "get"), request.word(place + 1));
        match key.iter().position(|byte| *byte == b'*') {
            Some(star) if is_pattern => keys.push(hash_tag(&key[..star]).map(|_| key).ok_or_else(cross_slot)?),
            _ if request.is(place, "store") => keys.push(key),
            _ if !is_pattern => continue,
            _ => {}
        }
        places.next();
    }
    Ok(keys)
}

/// For a command whose arguments are all keys: the shard of each, and each shard's request.
pub fn divide<P>(request: &Request, layout: &Layout<P>) -> (Vec<usize>, Vec<(usize, Request)>) {
    let owners: Vec<usize> = (1..request.len()).map(|place| shard_of(request.word(place), layout)).collect();
    let mut parts = BTreeMap::new();
    for (owner, place) in owners.iter().zip(1..) {
        parts.entry(*owner).or_insert_with(|| vec![request.word(0)]).push(request.word(place));
    }
    (owners, parts.into_iter().map(|(shard, words)| (shard, Request::of(&words))).collect())
}

/// What is done with the shards' replies to one request.
pub enum Combine {
    Merge(Merge),
    Sum,
    /// The values of keys that are on these shards.
    Values(Vec<usize>),
    /// With its server's [`Cursor::server`].
    Scan(u64),
}

/// A `SCAN` goes through one shard after another.
pub struct Cursor {
    pub shard: usize,
    /// Tells servers apart. A cursor means nothing to another than its own, so the scan then begins again.
    pub server: u64,
    pub position: u64,
}

impl Cursor {
    const SHARDS: u64 = 1 << 10;
    pub const SERVERS: u64 = 1 << 16;

    pub fn read(cursor: &[u8]) -> Option<Self> {
        let cursor: u64 = str::from_utf8(cursor).ok()?.parse().ok()?;
        let rest = cursor / Self::SHARDS;
        Some(Self {
            shard: (cursor % Self::SHARDS) as usize,
            server: rest % Self::SERVERS,
            position: rest / Self::SERVERS,
        })
    }

    fn text(&self) -> String {
        let rest = self.position.wrapping_mul(Self::SERVERS) + self.server;
        (rest.wrapping_mul(Self::SHARDS) + self.shard as u64).to_string()
    }
}

pub fn combine<P>(how: &Combine, replies: &[(usize, Bytes)], layout: &Layout<P>) -> Bytes {
    let frames = || replies.iter().map(|(_, reply)| reply);
    // Until it is trimmed, a split's child has its siblings' keys too.
    let own = |shard: usize, keys: &[u8]| {
        Vec::from_iter(
            items(keys).into_iter().filter(|key| shard_of(text(key), layout) == shard).map(Bytes::copy_from_slice),
        )
    };
    let (first, trimming) =
        (frames().next().cloned().unwrap_or_default(), || resp::error("TRYAGAIN a shard is being split"));
    match (how, frames().find(|it| resp::is_error(it))) {
        (Combine::Merge(Merge::Any), _) => frames().find(|it| !resp::is_error(it)).cloned().unwrap_or(first),
        (_, Some(error)) => error.clone(),
        (Combine::Merge(Merge::First), _) => first,
        (Combine::Merge(Merge::Size), _) if layout.shards.iter().any(|shard| shard.is_trimming()) => trimming(),
        (Combine::Sum | Combine::Merge(Merge::Size), _) => {
            resp::integer(frames().filter_map(|it| number(text(it))).sum())
        }
        (Combine::Merge(Merge::Keys), _) => {
            resp::aggregate('*', &Vec::from_iter(replies.iter().flat_map(|(shard, keys)| own(*shard, keys))))
        }
        (Combine::Merge(Merge::RandomKey), _) => {
            let found = Vec::from_iter(
                replies.iter().filter(|(shard, key)| !resp::is_null(key) && shard_of(text(key), layout) == *shard),
            );
            match found.iter().cycle().nth(crate::next_id() as usize % found.len().max(1)) {
                Some((_, key)) => key.clone(),
                None if frames().all(|it| resp::is_null(it)) => first,
                None => trimming(),
            }
        }
        (Combine::Merge(Merge::Scripts), _) => {
            let lists: Vec<Vec<&[u8]>> = frames().map(|it| items(it)).collect();
            let exists = |place| {
                resp::integer(
                    lists.iter().all(|list| list.get(place).is_some_and(|it: &&[u8]| text(it) == b"1")).into(),
                )
            };
            resp::aggregate('*', &Vec::from_iter((0..items(&first).len()).map(exists)))
        }
        (Combine::Merge(Merge::Info), _) => {
            info(&Vec::from_iter(frames().map(|it| String::from_utf8_lossy(text(it)))), first[0])
        }
        (Combine::Values(owners), _) => {
            let mut lists: BTreeMap<usize, _> =
                replies.iter().map(|(shard, values)| (*shard, items(values).into_iter())).collect();
            resp::aggregate('*', &Vec::from_iter(owners.iter().filter_map(|owner| lists.get_mut(owner)?.next())))
        }
        (&Combine::Scan(server), _) => {
            let (&[(shard, _)], &[position, keys]) = (replies, &items(&first)[..]) else { return first };
            let next = match str::from_utf8(text(position)).ok().and_then(|it| it.parse().ok()) {
                Some(position @ 1..) => Cursor { shard, server, position },
                _ => Cursor { shard: (shard + 1) % layout.shards.len(), server: 0, position: 0 },
            };
            resp::aggregate('*', &[resp::bulk(next.text()), resp::aggregate('*', &own(shard, keys))])
        }
    }
}

/// The first shard's, with the keys of all. `mark` is the type of its frame.
fn info(texts: &[impl AsRef<str>], mark: u8) -> Bytes {
    let mut databases = BTreeMap::<u32, [u64; 2]>::new();
    let counts = |line: &str| {
        let (database, rest) = line.strip_prefix("db")?.split_once(":keys=")?;
        let (keys, rest) = rest.split_once(",expires=")?;
        Some((database.parse().ok()?, [keys.parse::<u64>().ok()?, rest.split(',').next()?.parse().ok()?]))
    };
    for (database, counts) in texts.iter().flat_map(|text| text.as_ref().lines()).filter_map(counts) {
        databases.entry(database).or_default().iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
    }
    let keyspace = databases
        .iter()
        .map(|(database, [keys, expires])| format!("db{database}:keys={keys},expires={expires},avg_ttl=0\r\n"));
    let others: String = texts[0].as_ref().split_inclusive('\n').filter(|line| counts(line).is_none()).collect();
    let mut frame = Vec::from(resp::bulk(
        others.replace("# Keyspace\r\n", &format!("# Keyspace\r\n{}", String::from_iter(keyspace))),
    ));
    frame[0] = mark;
    frame.into()
}

/// Whether a command that can block is asked to, and if so for how long. Zero is for ever.
pub fn patience(command: &Command, request: &Request) -> Option<Duration> {
    let seconds = |place| str::from_utf8(request.word(place)).ok()?.parse::<f64>().ok();
    let seconds = match command.name.as_str() {
        "xread" | "xreadgroup" => {
            let mut options = (if command.name == "xread" { 1 } else { 4 }..request.len())
                .take_while(|it| !request.is(*it, "streams"));
            seconds(options.find(|place| request.is(*place, "block"))? + 1).map(|milliseconds| milliseconds / 1000.0)
        }
        "blmpop" | "bzmpop" => seconds(1),
        _ => seconds(request.len() - 1),
    };
    Some(seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()).unwrap_or_default())
}
