//! Tells an engine that is slow from one that is stuck, by what the kernel says of its processes.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use rustix::process::Pid;
use tokio::time::{Instant, sleep};

use crate::{Error, Result};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
/// The kernel counts CPU time in hundredths of a second. An engine's background tasks use under a fifth of a CPU.
const BUSY_TICKS_PER_SECOND: f64 = 20.0;
const BUSY_BYTES_PER_SECOND: f64 = 1e6;

#[derive(Clone, Copy, Default)]
struct Sample {
    ticks: u64,
    bytes: u64,
    /// Whether a process is running, or waits for a processor or a disk.
    active: bool,
    /// Whether the main process was stopped by a signal.
    stopped: bool,
}

/// Watches a process and all that it has started.
pub struct Meter {
    root: Pid,
    /// The previous sample. Samples are taken on demand, since most work ends before anybody asks.
    last: Option<(Sample, Instant)>,
}

impl Meter {
    pub fn of(root: Pid) -> Self {
        Self { root, last: None }
    }

    fn sample(&self) -> Sample {
        let own = rustix::process::getpid();
        let mut sample = Sample::default();
        for pid in descendants(self.root).into_iter().chain([self.root]).filter(|pid| *pid != own) {
            let read = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
            let (stat, io) = (read("stat"), read("io"));
            let fields: Vec<&str> = stat.rsplit(") ").next().unwrap_or_default().split(' ').collect();
            let state = fields.first().copied();
            sample.active |= matches!(state, Some("R" | "D"));
            sample.stopped |= pid == self.root && state == Some("T");
            // User and system time, then the bytes read and written.
            sample.ticks += fields.iter().skip(11).take(2).filter_map(|field| field.parse::<u64>().ok()).sum::<u64>();
            sample.bytes +=
                io.lines().take(2).filter_map(|line| line.split_once(' ')?.1.parse::<u64>().ok()).sum::<u64>();
        }
        sample
    }

    /// How much the processes have read and written.
    pub fn bytes(&self) -> u64 {
        self.sample().bytes
    }

    /// Whether the processes are working now, or have been since the last call.
    pub fn is_working(&mut self) -> bool {
        let now = self.sample();
        let worked = self.last.replace((now, Instant::now())).is_some_and(|(before, at)| {
            let rate = |now: u64, before: u64| now.saturating_sub(before) as f64 / at.elapsed().as_secs_f64();
            rate(now.ticks, before.ticks) >= BUSY_TICKS_PER_SECOND
                || rate(now.bytes, before.bytes) >= BUSY_BYTES_PER_SECOND
        });
        !now.stopped && (now.active || worked)
    }

    /// Waits for `work`, unless the processes are idle for as long as `patience`.
    pub async fn while_working<T>(mut self, patience: Duration, work: impl Future<Output = T>) -> Result<T> {
        let stalled = async {
            let mut worked = Instant::now();
            while worked.elapsed() < patience {
                sleep(SAMPLE_INTERVAL).await;
                if self.is_working() {
                    worked = Instant::now();
                }
            }
        };
        tokio::select! {
            biased;
            result = work => Ok(result),
            () = stalled => Err(Error::Stalled(patience)),
        }
    }
}

pub fn descendants(ancestor: Pid) -> Vec<Pid> {
    let parent_of = |pid: i32| {
        fs::read_to_string(format!("/proc/{pid}/stat"))
            .ok()?
            .rsplit_once(") ")?
            .1
            .split(' ')
            .nth(1)?
            .parse::<i32>()
            .ok()
    };
    let pids =
        fs::read_dir("/proc").into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let parents: HashMap<i32, i32> = pids.filter_map(|pid| Some((pid, parent_of(pid)?))).collect();
    let own = ancestor.as_raw_nonzero().get();
    let is_ours = |pid: &&i32| {
        std::iter::successors(parents.get(pid), |parent| parents.get(parent))
            .take(parents.len())
            .any(|parent| *parent == own)
    };
    parents.keys().filter(is_ours).filter_map(|pid| Pid::from_raw(*pid)).collect()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Whether work that takes three times the patience is waited for, beside a process that runs `script`.
    async fn is_waited_for(script: &str) -> bool {
        let mut process = Command::new("sh").args(["-c", script]).spawn().unwrap();
        let (meter, patience) = (Meter::of(Pid::from_child(&process)), Duration::from_millis(600));
        let result = meter.while_working(patience, sleep(3 * patience)).await;
        process.kill().unwrap();
        process.wait().unwrap();
        result.is_ok()
    }

    #[tokio::test]
    async fn a_deadline_moves_with_a_process_that_works_and_not_with_one_that_waits() {
        assert!(is_waited_for("while :; do :; done").await);
        assert!(!is_waited_for("exec sleep 60").await);
    }
}
