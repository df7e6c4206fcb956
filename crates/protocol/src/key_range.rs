//! Key ranges: half-open intervals of byte strings, written in hex as `40-80`, `-80` or `80-`.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// An empty bound is open. Lowercase hex sorts as the bytes do.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct KeyRange {
    start: String,
    end: String,
}

impl KeyRange {
    /// Splits the key space evenly, on one-byte bounds where that is exact and two-byte bounds otherwise.
    pub fn equal_parts(parts: u32) -> Vec<Self> {
        let bound = |index: u32| match index {
            0 => String::new(),
            _ if index == parts => String::new(),
            _ if 256 % parts == 0 => format!("{:02x}", index * 256 / parts),
            _ => format!("{:04x}", u64::from(index) * 65536 / u64::from(parts)),
        };
        (0..parts).map(|index| Self { start: bound(index), end: bound(index + 1) }).collect()
    }

    pub fn is_full(&self) -> bool {
        self.start.is_empty() && self.end.is_empty()
    }

    /// The range as it appears in names.
    pub fn slug(&self) -> String {
        [&self.start, &self.end].map(|bound| if bound.is_empty() { "x" } else { bound }).join("-")
    }

    /// The same range with `00` appended to a bound, so that its shard gets another name.
    pub fn respelt(&self) -> Self {
        match self.end.is_empty() {
            true => Self { start: format!("{}00", self.start), end: String::new() },
            false => Self { start: self.start.clone(), end: format!("{}00", self.end) },
        }
    }

    /// `id` is lowercase hex, and longer than any bound.
    pub fn contains(&self, id: &str) -> bool {
        self.start.as_str() <= id && (self.end.is_empty() || id < self.end.as_str())
    }

    /// The start and the end, in hex. A bound that excludes no key is `None`.
    pub fn bounds(&self) -> (Option<&str>, Option<&str>) {
        let start = Some(self.start.as_str()).filter(|start| !point(start).is_empty());
        (start, Some(self.end.as_str()).filter(|end| !end.is_empty()))
    }

    /// The ranges of `partition` that overlap this one, if there are several and together they equal it.
    pub fn subdivision_in(&self, partition: &[Self]) -> Option<Vec<Self>> {
        let mut parts: Vec<Self> = partition.iter().filter(|other| other.overlaps(self)).cloned().collect();
        parts.sort();
        let [first, .., last] = &parts[..] else { return None };
        (point(&first.start) == point(&self.start) && point(&last.end) == point(&self.end)).then_some(parts)
    }

    /// This range's part of `count` things that are spread evenly over `whole`, which contains it.
    pub fn share_of(&self, whole: &Self, count: u64) -> Range<u64> {
        let (own, whole) = (self.ids(), whole.ids());
        let before = |id: u128| {
            let share =
                u128::from(count) * (id.clamp(whole.start, whole.end) - whole.start) / (whole.end - whole.start);
            u64::try_from(share).unwrap_or(count)
        };
        before(own.start)..before(own.end)
    }

    /// The range as numbers, made of the first eight bytes of its key ids.
    pub fn ids(&self) -> Range<u128> {
        let number = |bound: &str| u128::from_str_radix(&format!("{bound:0<16}"), 16).unwrap_or_default();
        number(&self.start)..if self.end.is_empty() { 1 << 64 } else { number(&self.end) }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let before_end = |key: &str, range: &Self| range.end.is_empty() || point(key) < point(&range.end);
        before_end(&self.start, other) && before_end(&other.start, self)
    }

    /// Checks that every key falls in exactly one of `ranges`.
    pub fn check_partition<'a>(ranges: impl IntoIterator<Item = &'a Self>) -> Result<(), String> {
        let mut ranges: Vec<&Self> = ranges.into_iter().collect();
        ranges.sort();
        let gap = |from: &str, to: &str| Err(format!("no range covers {from}-{to}; add it or widen a neighbour"));
        let (Some(first), Some(last)) = (ranges.first(), ranges.last()) else { return gap("", "") };
        for (left, right) in ranges.iter().zip(ranges.iter().skip(1)) {
            if left.overlaps(right) {
                return Err(format!("{left} and {right} overlap; end one where the next starts"));
            }
            if point(&left.end) != point(&right.start) {
                return gap(&left.end, &right.start);
            }
        }
        match (point(&first.start), last.end.as_str()) {
            ("", "") => Ok(()),
            ("", end) => gap(end, ""),
            _ => gap("", &first.start),
        }
    }
}

/// Keys are fractions of the key space, so `80` and `8000` are the same bound.
fn point(bound: &str) -> &str {
    bound.trim_end_matches('0')
}

impl FromStr for KeyRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_bound = |bound: &str| {
            bound.len().is_multiple_of(2)
                && bound.len() <= 16
                && bound.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
        };
        match text.split_once('-') {
            Some((start, end)) if is_bound(start) && is_bound(end) => {
                if !end.is_empty() && point(start) >= point(end) {
                    return Err(format!("key range {text} is empty; its start must come before its end"));
                }
                Ok(Self { start: start.into(), end: end.into() })
            }
            _ => Err(format!(
                "{text:?} is not a key range; write up to 8 lowercase hex bytes a side, as in 40-80 or -80"
            )),
        }
    }
}

impl fmt::Display for KeyRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.start, self.end)
    }
}

impl TryFrom<String> for KeyRange {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<KeyRange> for String {
    fn from(range: KeyRange) -> Self {
        range.to_string()
    }
}

impl JsonSchema for KeyRange {
    fn schema_name() -> Cow<'static, str> {
        "KeyRange".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "maxLength": 33, "pattern": "^([0-9a-f]{2}){0,8}-([0-9a-f]{2}){0,8}$"})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(ranges: &[&str]) -> Result<(), String> {
        KeyRange::check_partition(&ranges.iter().map(|range| range.parse().unwrap()).collect::<Vec<_>>())
    }

    #[test]
    fn equal_parts_cover_every_key_once() {
        for parts in (1..=300).chain([1000, 1024, 4096]) {
            let ranges = KeyRange::equal_parts(parts);
            assert_eq!(ranges.len(), parts as usize);
            assert_eq!(KeyRange::check_partition(&ranges), Ok(()), "{parts} parts");
        }
        assert_eq!(KeyRange::equal_parts(2).iter().map(KeyRange::slug).collect::<Vec<_>>(), ["x-80", "80-x"]);
    }

    #[test]
    fn gaps_and_overlaps_are_named() {
        assert_eq!(check(&["80-", "-8000"]), Ok(()));
        assert!(check(&["-40", "80-"]).unwrap_err().contains("no range covers 40-80"));
        assert!(check(&["-40"]).unwrap_err().contains("no range covers 40-"));
        assert!(check(&["40-"]).unwrap_err().contains("no range covers -40"));
        assert!(check(&["-80", "40-"]).unwrap_err().contains("-80 and 40- overlap"));
        assert!(check(&["-", "-"]).unwrap_err().contains("overlap"));
    }

    #[test]
    fn only_ranges_that_make_up_exactly_another_subdivide_it() {
        let parts = |range: &str, count| {
            let parts = range.parse::<KeyRange>().unwrap().subdivision_in(&KeyRange::equal_parts(count));
            parts.map(|parts| parts.iter().map(KeyRange::to_string).collect::<Vec<_>>().join(" "))
        };
        assert_eq!(parts("-", 3).unwrap(), "-5555 5555-aaaa aaaa-");
        assert_eq!(parts("8000-", 4).unwrap(), "80-c0 c0-");
        assert_eq!([parts("-80", 3), parts("-80", 2), parts("-80", 1)], [None, None, None]);
    }

    #[test]
    fn malformed_ranges_are_refused() {
        for text in ["", "80", "8-", "80-40", "80-8000", "-00", "AB-", "-80-", "é-"] {
            assert!(text.parse::<KeyRange>().is_err(), "{text}");
        }
    }
}
