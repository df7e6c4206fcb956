//! A member's state from `/metrics`, which needs no login. Later versions require a login for everything else, and
//! neither a learner nor a member without a quorum can serve one.

use agent::Result;
use agent::driver::statistics::Statistics;
use agent::tablet::Observation;

use super::gateway::LOCAL;

pub async fn read(out: &mut Statistics) -> Result {
    let metrics = Metrics(LOCAL.text("/metrics").await?);
    for (name, help, own) in [
        ("etcd_size_bytes", "The size of its database, which counts toward the quota", "mvcc_db_total_size_in_bytes"),
        ("etcd_size_in_use_bytes", "What defragmenting would leave of that", "mvcc_db_total_size_in_use_in_bytes"),
        ("etcd_quota_bytes", "The size at which it stops taking writes", "server_quota_backend_bytes"),
    ] {
        out.gauge(name, help, metrics.value(own));
    }
    Ok(())
}

pub struct Metrics(pub String);

impl Metrics {
    fn value(&self, name: &str) -> u64 {
        let value = self.0.lines().find_map(|line| line.strip_prefix("etcd_")?.strip_prefix(name)?.strip_prefix(' '));
        // Large counts are written with an exponent.
        value.and_then(|value| value.parse::<f64>().ok()).unwrap_or_default() as u64
    }

    /// How many old revisions have been compacted away since the member started.
    pub fn compacted_keys(&self) -> u64 {
        self.value("debugging_mvcc_db_compaction_keys_total")
    }

    pub fn can_log_in(&self) -> bool {
        self.value("server_has_leader") == 1 && self.value("server_is_learner") == 0
    }

    /// The metrics have no term, so the last that was seen stands.
    pub fn observation(&self, term: u64) -> Option<Observation> {
        let id = self.0.lines().find_map(|line| line.strip_prefix("etcd_server_id{server_id=\"")?.split('"').next())?;
        let (writable, applied) = (self.value("server_is_leader") == 1, self.value("server_proposals_applied_total"));
        Some(Observation {
            writable,
            streaming: !writable && self.can_log_in(),
            flushed: applied.max(self.value("server_proposals_committed_total")),
            applied,
            term,
            member_id: Some(id.into()),
            members: Vec::new(),
        })
    }
}
