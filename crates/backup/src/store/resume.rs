//! Finds where a leader resumes archiving the log, in a time that does not depend on the archive's size.

use std::ops::Range;
use std::pin::pin;

use futures::{StreamExt, TryStreamExt, stream};
use protocol::TermHistory;

use super::{Result, Store};
use crate::format::{Parent, PartialSegment, StreamHeader};
use crate::history::{self, WalStream};
use crate::wal::Layout;

const LISTINGS_AT_ONCE: usize = 8;

/// Where the next stream begins.
#[derive(Debug, PartialEq)]
pub enum Resumption {
    /// The branch has no log yet.
    First,
    /// It continues an earlier stream, from this position.
    After(Parent, u64),
    /// The stored log ends before the leader's own begins.
    Gap,
}

/// For a leader that has this history, and the log in `kept` on its volume. Only those segments are looked for.
pub async fn find(branch: &Store, term_history: &TermHistory, layout: &Layout, kept: Range<u64>) -> Result<Resumption> {
    let log = branch.below("log");
    let (streams, _) = log.children().await?;
    // A stream that ends with a whole segment is continued from the next.
    let lowest = kept.start.saturating_sub(layout.segment_size);
    for name in streams.iter().rev() {
        let header = log.find(&format!("{name}.json")).await?;
        let header = header.and_then(|content| serde_json::from_slice::<StreamHeader>(&content).ok());
        let is_ours = |header: &StreamHeader| term_history.0.iter().any(|fork| fork.term == header.term);
        let Some(header) = header.filter(|header| header.layout.is_valid() && is_ours(header)) else { continue };
        let began = header.from;
        let stream = last_segment(&log, WalStream::new(name.clone(), header), lowest.max(began)..kept.end).await?;
        match history::continuation(&[stream], term_history, layout) {
            Some((parent, from)) if from >= kept.start => return Ok(Resumption::After(parent, from)),
            // Earlier streams end no later than this one.
            _ if began < kept.start => break,
            _ => {}
        }
    }
    Ok(if streams.is_empty() { Resumption::First } else { Resumption::Gap })
}

/// Gives `stream` the partial segments of the last segment within `range` that has any.
async fn last_segment(log: &Store, mut stream: WalStream, range: Range<u64>) -> Result<WalStream> {
    let (directory, layout) = (log.below(&stream.name), stream.header.layout.clone());
    let size = layout.segment_size;
    let list = |number: u64| {
        let segment = directory.below(&layout.segment_name(number * size));
        async move { Result::Ok((number * size, segment.children().await?.1)) }
    };
    let numbers = (range.start / size..=range.end / size).rev();
    let mut segments = pin!(stream::iter(numbers).map(list).buffered(LISTINGS_AT_ONCE));
    while stream.extent().is_none()
        && let Some((start, files)) = segments.try_next().await?
    {
        for PartialSegment { bytes, written_at, .. } in files.iter().filter_map(|file| PartialSegment::parse("", file))
        {
            stream.add(start + bytes.start..start + bytes.end, written_at);
        }
    }
    Ok(stream)
}

#[cfg(test)]
mod tests {
    use protocol::Fork;

    use super::*;
    use crate::store::catalog;
    use crate::store::mock::Mock;

    const SEGMENT: u64 = 1 << 20;

    fn layout() -> Layout {
        Layout { segment_size: SEGMENT, timeline: 1, history: String::new() }
    }

    fn add_stream(mock: &Mock, term: u64, stored: Range<u64>) {
        let header = StreamHeader { term, from: stored.start, layout: layout(), ..StreamHeader::default() };
        let mut bucket = mock.bucket();
        bucket.objects.insert(format!("v1/log/{term}.json"), protocol::json(&header).to_string().into());
        for start in stored.clone().step_by(SEGMENT as usize) {
            let (segment, bytes) = (layout().segment_name(start), 0..SEGMENT.min(stored.end - start));
            let partial = PartialSegment { segment, bytes, written_at: Default::default() };
            bucket.objects.insert(format!("v1/log/{term}/{}.zst", partial.name()), "".into());
        }
    }

    fn term_history(forks: &[(u64, u64)]) -> TermHistory {
        TermHistory(forks.iter().map(|&(term, offset)| Fork { term, offset, leader: "a".into() }).collect())
    }

    #[tokio::test]
    async fn a_large_archive_takes_no_more_requests_than_a_small_one() {
        for segments in [10, 50_000] {
            let ((mock, branch), end) = (Mock::start(None).await, segments * SEGMENT + 5);
            add_stream(&mock, 1, 0..end);
            let found =
                find(&branch, &term_history(&[(1, 0), (2, end + 9)]), &layout(), end - 5 - SEGMENT..end + 20).await;
            assert_eq!(found, Ok(Resumption::After(Parent { stream: "1".into(), fork: Some(end + 9) }, end - 5)));
            assert!(mock.count(|_| true) <= 5);
        }
    }

    #[tokio::test]
    async fn it_finds_what_reading_the_whole_archive_would() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mock, branch) = Mock::start(None).await;
        for _ in 0..100 {
            mock.bucket().objects.clear();
            let mut position = |within: Range<u64>| rng.u64(within) * SEGMENT / 2;
            let (first_end, fork) = (position(1..12), position(1..12));
            let second_from = layout().segment_start(first_end.min(fork));
            let (second_end, next_fork) = (second_from + position(0..6), fork + position(0..6));
            add_stream(&mock, 1, 0..first_end);
            add_stream(&mock, 2, second_from..second_end);
            let forks = [(1, 0), (2, fork), (3, next_fork)];
            let term_history =
                term_history(&if position(0..3) == 0 { vec![forks[0], (3, fork)] } else { forks.to_vec() });
            let end = term_history.0.last().unwrap().offset + position(0..3);
            let kept = layout().segment_start(end.saturating_sub(position(0..8)))..end;

            let whole = history::continuation(&catalog::streams(&branch).await.unwrap(), &term_history, &layout());
            let whole = whole.filter(|(_, from)| *from >= kept.start);
            let expected = whole.map_or(Resumption::Gap, |(parent, from)| Resumption::After(parent, from));
            assert_eq!(
                find(&branch, &term_history, &layout(), kept.clone()).await,
                Ok(expected),
                "{term_history:?} {kept:?}"
            );
        }
    }
}
