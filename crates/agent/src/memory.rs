//! The container's memory, as its cgroup tells it. Each file has one name under cgroup v2 and another under v1.

use std::fs;

fn read(names: [&str; 2]) -> Option<String> {
    names.iter().find_map(|name| fs::read_to_string(format!("/sys/fs/cgroup/{name}")).ok())
}

pub fn limit() -> Option<u64> {
    // For no limit, v2 has a word and v1 a huge number.
    read(["memory.max", "memory/memory.limit_in_bytes"])?.trim().parse().ok().filter(|limit| *limit < 1 << 60)
}

/// How many processes the kernel has killed for want of memory.
pub fn kills() -> u64 {
    let events = read(["memory.events", "memory/memory.oom_control"]).unwrap_or_default();
    events.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}
