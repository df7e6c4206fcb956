//! The archived log. Each leader writes a stream of its own, and names the stream that it continues.

use std::ops::Range;

use jiff::Timestamp;
use protocol::TermHistory;

use crate::format::{Manifest, Parent, StreamHeader};
use crate::wal::Layout;

/// This many small partial segments of one WAL segment are merged into one object.
const MERGED_PARTIALS: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct WalStream {
    pub name: String,
    pub header: StreamHeader,
    /// In order. Partial segments are stored in order too, so a hole between two spans is a lost object.
    spans: Vec<Span>,
}

#[derive(Clone, Debug, PartialEq)]
struct Span {
    range: Range<u64>,
    written_at: Timestamp,
    /// The leader had written nothing beyond the span by this time, which heartbeats move on.
    complete_at: Timestamp,
}

impl WalStream {
    pub fn new(name: String, header: StreamHeader) -> Self {
        Self { name, header, spans: Vec::new() }
    }

    /// Adds a partial segment. They may come in any order, and overlap.
    pub fn add(&mut self, range: Range<u64>, time: Timestamp) {
        let touches = |span: &mut Span| span.range.start <= range.end && range.start <= span.range.end;
        let written_at = if range.is_empty() { Timestamp::MIN } else { time };
        let mut joined = Span { range: range.clone(), written_at, complete_at: time };
        for span in self.spans.extract_if(.., touches) {
            joined.range = joined.range.start.min(span.range.start)..joined.range.end.max(span.range.end);
            joined.written_at = joined.written_at.max(span.written_at);
            joined.complete_at = joined.complete_at.max(span.complete_at);
        }
        self.spans.insert(self.spans.partition_point(|span| span.range.start < joined.range.start), joined);
    }

    /// From its first stored byte to its last.
    pub fn extent(&self) -> Option<Range<u64>> {
        Some(self.spans.first()?.range.start..self.spans.last()?.range.end)
    }

    pub fn last_write(&self) -> Option<Timestamp> {
        self.spans.last().map(|span| span.written_at)
    }
}

/// Streams that continue one another, oldest first. Each supplies the log up to where the next begins.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain(Vec<WalStream>);

impl Chain {
    pub fn ending_in(last: &WalStream, streams: &[WalStream]) -> Self {
        let parent = |stream: &&WalStream| {
            let parent = stream.header.parent.as_ref()?;
            streams.iter().find(|other| other.name == parent.stream && other.name < stream.name)
        };
        let mut chain: Vec<WalStream> = std::iter::successors(Some(last), parent).cloned().collect();
        chain.reverse();
        Self(chain)
    }

    /// The stream that supplies a position.
    pub fn stream_at(&self, position: u64) -> Option<&WalStream> {
        self.0.iter().rfind(|stream| stream.header.from <= position)
    }

    /// The layout of the last stream, which includes every earlier timeline.
    pub fn layout(&self) -> Layout {
        self.0.last().map(|stream| stream.header.layout.clone()).unwrap_or_default()
    }

    /// Whether what a stream had written up to `position` is part of this history, and not of a tail that was given up.
    fn includes(&self, stream: &str, position: u64) -> bool {
        let Some(index) = self.0.iter().position(|other| other.name == stream) else { return false };
        let forks = self.0[index + 1..].iter().filter_map(|later| later.header.parent.as_ref()?.fork);
        forks.min().is_none_or(|fork| position <= fork)
    }

    /// How far the log goes on without a hole, and the last time that it is sure to cover.
    fn follow(&self, start: u64, mut until: Timestamp) -> (u64, Timestamp) {
        let mut position = start;
        while let Some(stream) = self.stream_at(position)
            && let Some(span) = stream.spans.iter().find(|span| span.range.contains(&position))
        {
            let next_stream = self.0.iter().map(|stream| stream.header.from).filter(|from| *from > position).min();
            position = span.range.end.min(next_stream.unwrap_or(u64::MAX));
            if position == span.range.end {
                until = until.max(span.complete_at);
            }
        }
        (position, until)
    }
}

/// The log that can be replayed on top of a backup.
#[derive(Clone, Debug, PartialEq)]
pub struct RecoverableRange {
    pub chain: Chain,
    pub range: Range<u64>,
    /// Replay cannot stop before this position, where the backup ended.
    pub consistent_at: u64,
    /// The last moment for which `range` is sure to hold every commit.
    pub until: Timestamp,
    /// Whether the branch has no later log.
    pub is_open: bool,
}

impl RecoverableRange {
    /// Replay stays on the timeline in which `range` ends.
    pub fn layout(&self) -> Layout {
        self.chain.layout().before(self.range.end)
    }
}

/// `None` if some of the log that makes the backup consistent is missing.
pub fn recoverable_range(streams: &[WalStream], backup: &Manifest) -> Option<RecoverableRange> {
    let needed = backup.log.as_ref()?;
    // A leader may have been lost before it stored anything.
    let newest_first = || streams.iter().rev().filter(|stream| stream.extent().is_some());
    let (last, chain) = newest_first()
        .map(|last| (last, Chain::ending_in(last, streams)))
        .find(|(_, chain)| chain.includes(&needed.stream, needed.range.end))?;
    let start = chain.layout().segment_start(needed.range.start);
    let (end, until) = chain.follow(start, backup.finished_at);
    let is_open = newest_first().next() == Some(last) && last.extent().is_some_and(|extent| extent.end == end);
    (end >= needed.range.end).then_some(RecoverableRange {
        chain,
        range: start..end,
        consistent_at: needed.range.end,
        until,
        is_open,
    })
}

/// The stream that a leader with this history should continue, and from where. That is before its own first write: the
/// log that it received as a follower may never have been archived.
pub fn continuation(streams: &[WalStream], term_history: &TermHistory, layout: &Layout) -> Option<(Parent, u64)> {
    streams.iter().rev().find_map(|stream| {
        let index = term_history.0.iter().position(|fork| fork.term == stream.header.term)?;
        let fork = term_history.0.get(index + 1).map(|next| next.offset);
        let from = layout.segment_start(stream.extent()?.end.min(fork.unwrap_or(u64::MAX)));
        (stream.header.from <= from).then(|| (Parent { stream: stream.name.clone(), fork }, from))
    })
}

/// How many of a segment's last partial segments the next one should absorb, and the level that it then has. A level
/// counts how often bytes were merged, so that a trickle of writes leaves few objects and is stored few times.
pub fn absorbed(levels: &[u8], completes_segment: bool) -> (usize, u8) {
    if completes_segment && levels.len() > 1 {
        return (levels.len(), 0);
    }
    let (mut count, mut level) = (0, 0);
    while levels.iter().rev().skip(count).take_while(|other| **other == level).count() >= MERGED_PARTIALS - 1 {
        count += MERGED_PARTIALS - 1;
        level += 1;
    }
    (count, level)
}
