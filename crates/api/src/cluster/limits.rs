//! How large one Cluster may be, so that its objects fit the API server and it leaves the operator memory for others.

use protocol::bytes;

use super::{MAX_MOUNTED, Part, Parts};
use crate::validate::{Invalid, Path};

/// Shards whose Secrets one job mounts, and the sum of those over all jobs.
const MAX_MOUNTED_BY_ONE: u64 = 1024;
const MAX_MOUNTED_IN_ALL: u64 = 8192;
/// The record notes each shard that each job has prepared.
const MAX_PREPARED: u64 = 1 << 18;

/// What the operator's memory grows by, rounded up from docs/benchmarks.md.
const BYTES_PER_SHARD: u64 = 50 << 10;
const BYTES_PER_POD: u64 = 20 << 10;
const BYTES_PER_MOUNT: u64 = 24 << 10;
const BYTES_PER_PREPARED: u64 = 1 << 10;
const BYTES_FOR_THE_REST: u64 = 32 << 20;

#[derive(Default)]
pub struct Size {
    shards: u64,
    pods: u64,
    mounted: u64,
    prepared: u64,
}

impl Size {
    /// Fails beyond the limits that hold for any operator.
    pub fn of(parts: &Parts) -> Result<Self, Invalid> {
        let shards_of = |name: &str| match parts.get(name) {
            Some(Part::Shards { ranges, .. }) => ranges.len() as u64,
            _ => 0,
        };
        let (mut size, jobs) = (Self::default(), Path::spec().field("jobs"));
        for (name, part) in parts.iter() {
            match part {
                Part::Shards { tablets, .. } => {
                    size.shards += shards_of(name);
                    size.pods +=
                        shards_of(name) * tablets.all_pools().iter().map(|pool| u64::from(pool.replicas)).sum::<u64>();
                }
                Part::Exec(process) | Part::Scheduler(process) => size.pods += u64::from(process.replicas.unwrap_or(1)),
                Part::Job(..) | Part::SchedulerJob(_) => {
                    let groups: Vec<u64> = parts.graph.ancestors(name).into_iter().map(shards_of).collect();
                    let own: u64 = groups.iter().filter(|shards| **shards <= MAX_MOUNTED as u64).sum();
                    let fix = format!(
                        "{name} would mount the Secrets of {own} shards, and the limit is {MAX_MOUNTED_BY_ONE}"
                    );
                    jobs.require(own <= MAX_MOUNTED_BY_ONE, fix + "; narrow its dependsOn")?;
                    size.mounted += own;
                    size.prepared += groups.iter().sum::<u64>();
                }
                Part::Skipped => {}
            }
        }
        for (count, limit, verb) in
            [(size.mounted, MAX_MOUNTED_IN_ALL, "mount the Secrets of"), (size.prepared, MAX_PREPARED, "depend on")]
        {
            jobs.require(
                count <= limit,
                format!("added up, they {verb} {count} shards, and the limit is {limit}; narrow their dependsOn"),
            )?;
        }
        Ok(size)
    }

    pub fn check_against(&self, memory: u64) -> Result<(), Invalid> {
        let needed = BYTES_FOR_THE_REST
            + self.shards * BYTES_PER_SHARD
            + self.pods * BYTES_PER_POD
            + self.mounted * BYTES_PER_MOUNT
            + self.prepared * BYTES_PER_PREPARED;
        let fix = format!(
            "{} shards and {} pods would take the operator {} of memory, and it has {}; lower those, or raise the \
             chart's resources.limits.memory",
            self.shards,
            self.pods,
            bytes(needed),
            bytes(memory)
        );
        Path::spec().require(needed <= memory, fix)
    }
}
