//! PostgreSQL's log, and how it names its files. A position is a count of bytes, as an LSN is.

pub mod changes;
pub mod pages;
pub mod records;

use serde::{Deserialize, Serialize};

/// What it takes to find the file for a position.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Layout {
    pub segment_size: u64,
    pub timeline: u32,
    /// The timeline's history file; empty for the first timeline.
    pub history: String,
}

/// A line of a history file: an earlier timeline, and where it ended.
fn switch(line: &str) -> Option<(u32, u64)> {
    let mut words = line.split_whitespace();
    Some((words.next()?.parse().ok()?, parse_lsn(words.next()?)?))
}

pub fn parse_lsn(text: &str) -> Option<u64> {
    let (high, low) = text.trim().split_once('/')?;
    Some(u64::from(u32::from_str_radix(high, 16).ok()?) << 32 | u64::from(u32::from_str_radix(low, 16).ok()?))
}

impl Layout {
    /// Whether PostgreSQL allows this segment size. The other methods rely on that.
    pub fn is_valid(&self) -> bool {
        self.segment_size.is_power_of_two() && (1 << 20..=1 << 30).contains(&self.segment_size)
    }

    pub fn segment_start(&self, position: u64) -> u64 {
        position - position % self.segment_size
    }

    /// A segment in which timelines change has a copy on each, and only the newest is whole.
    pub fn segment_name(&self, position: u64) -> String {
        let end = self.segment_start(position).saturating_add(self.segment_size);
        let earlier = self.history.lines().filter_map(switch).find(|(_, ended)| *ended >= end);
        let timeline = earlier.map_or(self.timeline, |(timeline, _)| timeline);
        format!("{timeline:08X}{:08X}{:08X}", position >> 32, (position & 0xffff_ffff) / self.segment_size)
    }

    /// Where the segment with this name starts.
    pub fn position_of(&self, name: &str) -> Option<u64> {
        let field = |range| u64::from_str_radix(name.get(range)?, 16).ok();
        if name.len() != 24 {
            return None;
        }
        (field(8..16)? << 32).checked_add(field(16..24)? * self.segment_size)
    }

    /// The layout of the log before `end`, which leaves out the timelines that began later.
    pub fn before(&self, end: u64) -> Self {
        let Some((timeline, _)) = self.history.lines().filter_map(switch).find(|(_, ended)| *ended >= end) else {
            return self.clone();
        };
        let history = self.history_file(&format!("{timeline:08X}.history")).unwrap_or_default();
        Self { timeline, history, ..*self }
    }

    /// The history file with this name, if it is of this timeline or an earlier one that led to it.
    pub fn history_file(&self, name: &str) -> Option<String> {
        let wanted = u32::from_str_radix(name.strip_suffix(".history")?, 16).ok()?;
        let switches = || self.history.lines().filter_map(|line| Some((switch(line)?.0, line)));
        if wanted != self.timeline && switches().all(|(timeline, _)| timeline != wanted) {
            return None;
        }
        Some(switches().filter(|(timeline, _)| *timeline < wanted).flat_map(|(_, line)| [line, "\n"]).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn third() -> Layout {
        let history = "1\t0/2000100\tno recovery target specified\n\n2\t1/1000000\tno recovery target specified\n";
        Layout { segment_size: 1 << 24, timeline: 3, history: history.into() }
    }

    #[test]
    fn a_segment_is_read_from_the_timeline_that_finished_it() {
        let names =
            [0x1ff_ffff, 0x200_0000, 0x1_00ff_ffff, 0x1_0100_0000].map(|position| third().segment_name(position));
        assert_eq!(
            names,
            [
                "000000010000000000000001",
                "000000020000000000000002",
                "000000020000000100000000",
                "000000030000000100000001"
            ]
        );
        assert_eq!(third().position_of(&names[3]), Some(0x1_0100_0000));
    }

    #[test]
    fn every_earlier_history_file_comes_with_the_last() {
        assert_eq!(third().history_file("00000002.history").unwrap(), "1\t0/2000100\tno recovery target specified\n");
        assert_eq!(third().history_file("00000003.history").unwrap().lines().count(), 2);
        assert_eq!(third().history_file("00000004.history"), None);
    }
}
