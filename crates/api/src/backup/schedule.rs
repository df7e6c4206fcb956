//! Schedules as in a crontab, for backups and for update windows.

use croner::Cron;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use sha2::{Digest, Sha256};

use crate::validate::{Invalid, Path};

pub struct Schedule {
    cron: Cron,
    zone: TimeZone,
}

impl Schedule {
    pub(super) fn new(line: Option<&str>, zone: Option<&str>, shard: &str, path: &Path) -> Result<Self, Invalid> {
        let staggered = format!("{} 3 * * *", Sha256::digest(shard)[0] % 60);
        Self::parse(line.unwrap_or(&staggered), zone, path)
    }

    /// `path` has the fields `schedule` and `timeZone`.
    pub fn parse(line: &str, zone: Option<&str>, path: &Path) -> Result<Self, Invalid> {
        let line = line.trim();
        let usage = "write it as in a crontab, like \"0 3 * * *\" or @daily";
        // A sixth field would be taken for seconds.
        path.field("schedule").require(line.split_whitespace().count() <= 5, usage)?;
        let cron =
            line.parse().map_err(|_| path.field("schedule").invalid(format!("{line:?} is no schedule; {usage}")))?;
        let zone = TimeZone::get(zone.unwrap_or("UTC").trim())
            .map_err(|_| path.field("timeZone").invalid("there is no such zone; write it like Europe/Paris"))?;
        let schedule = Self { cron, zone };
        let comes = schedule.next_after(Timestamp::UNIX_EPOCH).is_some();
        path.field("schedule").require(comes, format!("that day never comes; {usage}")).map(|()| schedule)
    }

    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        let whole_second = Timestamp::from_second(time.as_second()).ok()?;
        Some(self.cron.find_next_occurrence(&whole_second.to_zoned(self.zone.clone()), false).ok()?.timestamp())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(line: Option<&str>, zone: Option<&str>, shard: &str) -> Result<String, String> {
        let schedule = Schedule::new(line, zone, shard, &Path::spec()).map_err(|invalid| invalid.path)?;
        Ok(schedule.next_after("2026-07-01T12:00:00.5Z".parse().unwrap()).unwrap().to_string())
    }

    #[test]
    fn a_schedule_follows_its_time_zone_and_the_default_differs_between_shards() {
        assert_eq!(next(Some("0 3 * * *"), Some("Europe/Paris"), "a").unwrap(), "2026-07-02T01:00:00Z");
        assert_eq!(next(Some("@hourly"), None, "a").unwrap(), "2026-07-01T13:00:00Z");
        let [a, b] = ["a", "b"].map(|shard| next(None, None, shard).unwrap());
        assert!(a != b && [a, b].iter().all(|time| time.starts_with("2026-07-02T03:")));
    }

    #[test]
    fn a_bad_schedule_or_zone_names_its_field() {
        for line in ["daily", "61 * * * *", "0 0 3 * * *", "0 3 31 2 *", ""] {
            assert_eq!(next(Some(line), None, "a"), Err("spec.schedule".into()), "{line}");
        }
        assert_eq!(next(None, Some("Paris"), "a"), Err("spec.timeZone".into()));
    }
}
