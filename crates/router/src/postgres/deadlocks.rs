//! Ends deadlocks across shards, of which each server sees only a part. Every router looks at the same waits, and
//! cancels a transaction of its own if that is the youngest of a cycle, or can simply try again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::clients::Spanning;
use super::error::Result;
use super::peers::Request;
use super::{Layout, Router};
use crate::lock;

/// As PostgreSQL's `deadlock_timeout`.
const PATIENCE: Duration = Duration::from_secs(1);
const WAITS: &str = "SELECT coalesce(json_agg(json_build_array(pid, blocker)), '[]') \
    FROM (SELECT DISTINCT pid FROM pg_locks WHERE NOT granted) waiting, unnest(pg_blocking_pids(pid)) blocker";

/// A shard's name, and a process there.
type Process = (String, u32);

/// Each process that waits for a lock, with one that it waits for.
type Waits = Vec<(Process, Process)>;

fn is_victim(transaction: &Spanning, all: &[Spanning], waits: &Waits) -> bool {
    let owners: BTreeMap<&Process, &Spanning> =
        all.iter().flat_map(|it| it.processes.iter().map(move |process| (process, it))).collect();
    let (mut open, mut seen) = (Vec::from_iter(&transaction.processes), BTreeSet::new());
    while let Some(process) = open.pop() {
        for (_, blocker) in waits.iter().filter(|(waiter, blocker)| waiter == process && seen.insert(blocker)) {
            match owners.get(blocker) {
                Some(owner) if *owner == transaction => return true,
                Some(owner) if *owner < transaction => open.extend(&owner.processes),
                Some(_) => {}
                None => open.push(blocker),
            }
        }
    }
    false
}

async fn read_waits(router: &Router, layout: &Layout) -> Result<Waits> {
    let mut waits = Vec::new();
    for shard in layout.shards.iter().filter(|shard| shard.gate.is_open()) {
        let pairs: Vec<(u32, u32)> = router.config.query(shard, "postgres", WAITS, &[]).await?.json()?;
        waits.extend(pairs.into_iter().map(|(one, other)| ((shard.name.clone(), one), (shard.name.clone(), other))));
    }
    Ok(waits)
}

pub async fn end_deadlocks(router: &Router, layout: Arc<Layout>) -> Result {
    let mut suspects = router.clients.spanning();
    suspects.retain(|(it, _)| it.since.elapsed().is_ok_and(|age| age >= PATIENCE));
    // The shards are asked one after another, so only a cycle that is seen twice is certain.
    let mut waits = Waits::new();
    for _ in 0..2 {
        if !suspects.is_empty() {
            let all = router.broadcast(Request::ListTransactions).await;
            waits = read_waits(router, &layout).await?;
            suspects.retain(|(it, _)| is_victim(it, &all, &waits));
        }
    }
    for (_, client) in suspects {
        lock(&client.activity).is_victim = true;
        router.counters.deadlocks.fetch_add(1, Relaxed);
        client.cancel(|it| waits.iter().any(|((shard, pid), _)| (shard, *pid) == (&it.shard, it.pid))).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn only_the_youngest_transaction_of_a_cycle_is_its_victim() {
        let process = |shard: &str, pid| (shard.to_owned(), pid);
        let all = [1, 2, 3].map(|pid| Spanning {
            can_retry: false,
            since: SystemTime::UNIX_EPOCH + Duration::from_secs(pid.into()),
            processes: vec![process("a", pid), process("b", pid)],
        });
        // 9 is on one shard only, and 3 waits for the cycle without being part of it.
        let waits = [("a", 1, 9), ("a", 9, 2), ("b", 2, 1), ("b", 3, 1)];
        let mut waits: Waits = waits.map(|(shard, one, other)| (process(shard, one), process(shard, other))).into();
        assert_eq!(all.each_ref().map(|it| is_victim(it, &all, &waits)), [false, true, false]);
        waits.remove(1);
        assert_eq!(all.each_ref().map(|it| is_victim(it, &all, &waits)), [false; 3]);
    }
}
