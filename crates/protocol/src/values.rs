//! Durations, times and sizes, as people write them.

use std::borrow::Cow;
use std::{fmt, time};

use jiff::Timestamp;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A Go-style duration such as `30s` or `1h30m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Duration(pub time::Duration);

impl Duration {
    pub const fn seconds(seconds: u64) -> Self {
        Self(time::Duration::from_secs(seconds))
    }
}

impl TryFrom<String> for Duration {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // Short numbers keep all later arithmetic on deadlines in range.
        let modest =
            (1..=32).contains(&text.len()) && text.split(|c: char| !c.is_ascii_digit()).all(|digits| digits.len() <= 6);
        // Go takes the units in any order, each with a fraction. So jiff gets one at a time.
        let parts = text.as_bytes().chunk_by(|a, b| !a.is_ascii_alphabetic() || b.is_ascii_alphabetic());
        let parse =
            |part| time::Duration::try_from(str::from_utf8(part).ok()?.parse::<jiff::SignedDuration>().ok()?).ok();
        let sum = modest.then(|| parts.map(parse).sum::<Option<time::Duration>>()).flatten();
        sum.map(Self).ok_or_else(|| format!("{text:?} is not a duration; write it like 500ms, 30s or 1h30m"))
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let millis = self.0.as_millis();
        let parts =
            [(millis / 3_600_000, "h"), (millis / 60_000 % 60, "m"), (millis / 1000 % 60, "s"), (millis % 1000, "ms")];
        if millis == 0 {
            return f.write_str("0s");
        }
        parts.iter().filter(|(count, _)| *count > 0).try_for_each(|(count, unit)| write!(f, "{count}{unit}"))
    }
}

impl From<Duration> for String {
    fn from(duration: Duration) -> Self {
        duration.to_string()
    }
}

impl JsonSchema for Duration {
    fn schema_name() -> Cow<'static, str> {
        "Duration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "maxLength": 32, "pattern": format!("^{DURATION_PATTERN}$")})
    }
}

pub const DURATION_PATTERN: &str = r"([0-9]{1,6}(\.[0-9]{1,3})?(ms|s|m|h))+";

/// A duration that may begin with days, such as `7d` or `1d12h`, or be a bare 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "serde_json::Value", into = "String")]
pub struct LongDuration(pub Duration);

const DAY: u64 = 24 * 3600;

impl TryFrom<serde_json::Value> for LongDuration {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        let (days, rest) = text.split_once('d').unwrap_or(("0", &text));
        let rest = if text == "0" || text.ends_with('d') && rest.is_empty() { "0s" } else { rest };
        let parts = days.parse::<u16>().ok().zip(Duration::try_from(rest.to_owned()).ok());
        let sum = parts.map(|(days, rest)| Duration(rest.0 + time::Duration::from_secs(u64::from(days) * DAY)));
        sum.map(Self).ok_or_else(|| format!("{value} is not a duration; write it like 7d, 12h or 0"))
    }
}

impl From<LongDuration> for String {
    fn from(LongDuration(duration): LongDuration) -> Self {
        let days = duration.0.as_secs() / DAY;
        if duration == Duration::seconds(days * DAY) { format!("{days}d") } else { duration.into() }
    }
}

impl JsonSchema for LongDuration {
    fn schema_name() -> Cow<'static, str> {
        "LongDuration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"x-kubernetes-int-or-string": true, "pattern": format!("^(0|([0-9]{{1,4}}d)?({DURATION_PATTERN})?)$")})
    }
}

/// A duration, or `Never`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Deadline {
    After(Duration),
    Never,
}

impl TryFrom<String> for Deadline {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("never") {
            return Ok(Self::Never);
        }
        Duration::try_from(text).map(Self::After).map_err(|fix| format!("{fix}, or Never"))
    }
}

impl From<Deadline> for String {
    fn from(deadline: Deadline) -> Self {
        match deadline {
            Deadline::After(duration) => duration.into(),
            Deadline::Never => "Never".into(),
        }
    }
}

impl JsonSchema for Deadline {
    fn schema_name() -> Cow<'static, str> {
        "Deadline".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "maxLength": 32, "pattern": format!("^([Nn]ever|{DURATION_PATTERN})$")})
    }
}

/// A size for people.
pub fn bytes(count: u64) -> String {
    match count {
        1..0x10_0000 => format!("{} KiB", count.div_ceil(1 << 10)),
        _ if count < 10 << 30 => format!("{} MiB", count >> 20),
        _ => format!("{} GiB", count >> 30),
    }
}

/// A moment with its time zone, in RFC 3339 or as PostgreSQL prints it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Time(pub Timestamp);

impl Time {
    /// Rounds up to the second, so that a restore to the printed time includes the exact one.
    pub fn rounded_up(self) -> String {
        format!("{:.0}", self.0.checked_add(std::time::Duration::from_nanos(999_999_999)).unwrap_or(self.0))
    }
}

impl TryFrom<String> for Time {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let spelt = text.trim().replace(" UTC", "Z").replace(" +", "+").replace(" -", "-");
        let fix = format!("{text:?} is not a time with its zone; write it like 2026-12-26T09:30:00Z");
        spelt.parse().map(Self).map_err(|_| fix)
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        time.0.to_string()
    }
}

impl JsonSchema for Time {
    fn schema_name() -> Cow<'static, str> {
        "Time".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "maxLength": 64})
    }
}

/// The pattern of a Kubernetes object's name.
pub const OBJECT_NAME: &str = "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_back_as_written() {
        for text in ["0s", "500ms", "3s", "1h30m", "2m1s5ms"] {
            assert_eq!(Duration::try_from(text.to_owned()).unwrap().to_string(), text);
        }
        assert_eq!(Duration::try_from("1.5s0.5m".to_owned()).unwrap().to_string(), "31s500ms");
        for text in ["", "3", "-3s", "three", "99999999999999999999h"] {
            assert!(Duration::try_from(text.to_owned()).is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_is_taken_as_people_and_databases_write_it_but_never_without_its_zone() {
        let read = |text: &str| Time::try_from(text.to_owned()).map(String::from);
        for text in ["2026-12-26T09:30:00Z", "2026-12-26 09:30:00+00", "2026-12-26 10:30 +0100", "2026-12-26 09:30 UTC"]
        {
            assert_eq!(read(text).as_deref(), Ok("2026-12-26T09:30:00Z"), "{text}");
        }
        for text in ["2026-12-26 09:30:00", "2026-12-26", "yesterday", ""] {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
