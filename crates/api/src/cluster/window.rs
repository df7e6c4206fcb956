//! The times at which a Cluster's updates may begin.

use jiff::Timestamp;
use protocol::{Duration, is_default};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::backup::schedule::Schedule;
use crate::validate::{Invalid, Path};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// When it opens, as in a crontab: `0 2 * * sun`.
    #[schemars(length(max = 128))]
    pub schedule: String,
    /// How long it stays open, such as `4h`.
    pub duration: Duration,
    /// The schedule's zone, such as `Europe/Paris`; UTC if unset.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub time_zone: Option<String>,
}

impl Window {
    pub(super) fn validate(&self) -> Result<Schedule, Invalid> {
        let path = Path::spec().field("update.window");
        path.field("duration").require(self.duration >= Duration::seconds(60), "allow at least 1m")?;
        Schedule::parse(&self.schedule, self.time_zone.as_deref(), &path)
    }

    /// When it opens next, unless it is open.
    pub fn closed_until(&self, now: Timestamp) -> Option<Timestamp> {
        let opening = self.validate().ok()?.next_after(now.checked_sub(self.duration.0).ok()?)?;
        (opening > now).then_some(opening)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_is_open_from_its_time_in_its_zone_for_its_duration() {
        let (schedule, time_zone) = ("0 2 * * Sun".into(), Some("Europe/Paris".into()));
        let window = Window { schedule, duration: Duration::seconds(4 * 3600), time_zone };
        let closed_until = |now: &str| window.closed_until(now.parse().unwrap()).map(|time| time.to_string());
        assert_eq!(closed_until("2027-01-03T00:59:59Z").unwrap(), "2027-01-03T01:00:00Z");
        assert_eq!([closed_until("2027-01-03T01:00:00Z"), closed_until("2027-01-03T04:59:59Z")], [None, None]);
        assert_eq!(closed_until("2027-01-03T05:00:00Z").unwrap(), "2027-01-10T01:00:00Z");
    }
}
