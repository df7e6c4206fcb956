//! The health check of a running server: whether it takes writes, what it is busy with, and its users.

use agent::Result;
use agent::tablet::HealthCheck;
use protocol::{AgentStatus, Cause, Problem, ReplicationInfo, bytes};

use super::{Info, Valkey, config, is, is_on_disk, number};

impl Valkey {
    pub(super) async fn check_health(&mut self) -> Result<HealthCheck> {
        let info = self.info_on(&["replication", "persistence", "keyspace", "errorstats"]).await?;
        let leading = is(&info, "role", "master");
        let mut health_check = HealthCheck {
            replication_info: ReplicationInfo { account: true, ..ReplicationInfo::default() },
            activity: activity(&info),
            ..HealthCheck::default()
        };
        if is(&info, "loading", "1") {
            return Ok(health_check);
        }
        self.rewrite_after_failure(&info).await?;
        let listed: Vec<String> = self.query(&["ACL", "LIST"]).await?;
        health_check.accounts_drifted = !config::users(&self.accounts).iter().all(|(account, _)| {
            let (start, password) = (format!("user {} on ", account.username), config::hashed(&account.password));
            listed.iter().any(|line| line.starts_with(&start) && line.contains(&password))
        });
        health_check.status = AgentStatus {
            refusal: if leading { self.refusal(&info).await? } else { None },
            written: leading.then(|| info.keys().any(|field| field.starts_with("db"))),
            restart_for: self.restart_for.clone(),
            ..AgentStatus::default()
        };
        Ok(health_check)
    }

    /// A full disk can leave half a command in the file, which would show only at the next start.
    async fn rewrite_after_failure(&mut self, info: &Info) -> Result {
        if is(info, "aof_last_write_status", "err") {
            self.write_failed = true;
        } else if self.write_failed && is_on_disk(info) {
            self.command(&["BGREWRITEAOF"]).await?;
            self.write_failed = false;
        }
        Ok(())
    }

    async fn refusal(&mut self, info: &Info) -> Result<Option<Problem>> {
        // At the memory limit our small test write may still fit, so also count the refusals of clients' writes.
        let refused = info.get("errorstat_OOM").cloned();
        let refuses_others = std::mem::replace(&mut self.refused, refused.clone()) != refused;
        // This passes through every check that a write does, and changes nothing, since no such key exists.
        let error = self.attempt::<redis::Value>(&["SET", "shardwright:no-such-key", "", "XX"]).await?.err();
        Ok(match error.as_ref().and_then(|error| error.code()) {
            Some("NOREPLICAS") => Some(Cause::NoQuorum.because("too few followers receive from it")),
            Some("OOM") | None if error.is_some() || refuses_others => Some(Cause::MemoryFull.because(
                "it is at maxmemory and may evict nothing; delete keys, or raise maxmemory or the memory limit",
            )),
            _ => error.map(|error| {
                Cause::EngineRefuses.because(error.detail().unwrap_or_default().chars().take(300).collect::<String>())
            }),
        })
    }
}

fn activity(info: &Info) -> Option<String> {
    if is(info, "loading", "1") {
        return Some(format!("loading a full copy: {} read", bytes(number(info, "loading_loaded_bytes"))));
    }
    is(info, "master_sync_in_progress", "1").then(|| {
        format!("taking a full copy from the leader: {} received", bytes(number(info, "master_sync_read_bytes")))
    })
}
