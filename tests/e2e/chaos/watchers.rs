//! What chaos checks beside the writes: that `Ready` hides no outage, and that no intact data is thrown away.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use crate::harness::*;

const LONGEST_HIDDEN_MS: u64 = 30_000;

pub fn watch_readiness(subjects: &[(&Shard, &Writer)], over: &AtomicBool) {
    let (mut longest, mut hidden) = (0, 0);
    while !over.load(Ordering::Relaxed) {
        for (shard, writer) in subjects {
            // Asked before and after, so that the silence is known to span the look at status.
            let silence = || writer.report()["silentMs"].as_u64().unwrap();
            let (before, ready) = (silence(), shard.get().true_condition("Ready").is_some());
            let silent = before.min(silence());
            longest = longest.max(silent);
            if ready {
                hidden = hidden.max(silent);
                assert!(
                    silent < LONGEST_HIDDEN_MS,
                    "{} is Ready after {silent} ms without a write",
                    shard.engine.name()
                );
            }
        }
        std::thread::sleep(Duration::from_secs(1));
    }
    println!("the longest outage took {longest} ms, and the longest that had lasted while Ready was true {hidden} ms");
}

/// When each tablet's copy of the data was made.
#[derive(Default)]
pub struct Copies {
    born: BTreeMap<String, SystemTime>,
    /// How often one was replaced because it held writes that the leader lacked.
    pub diverged: usize,
}

impl Copies {
    pub fn of(shard: &Shard) -> Self {
        let mut copies = Self::default();
        copies.check(shard);
        copies
    }

    /// A rewind keeps these files, and so does Valkey's own full copy.
    pub fn check(&mut self, shard: &Shard) {
        let file = match shard.engine {
            Engine::Postgres => "PG_VERSION",
            Engine::Valkey => "appendonlydir",
            Engine::Etcd => "member",
            Engine::Described(_) => "ibdata1",
        };
        for tablet in shard.tablets() {
            let Some(volume) = shard.ns.find(Kind::PersistentVolumeClaim, &tablet).as_ref().and_then(Volume::find)
            else {
                continue;
            };
            let Some(born) = volume.born(&format!("data/{file}")) else { continue };
            if let Some(before) = self.born.insert(tablet.clone(), born).filter(|before| *before != born) {
                let log = shard.ns.try_kubectl(&["logs", &tablet], "").unwrap_or_default();
                println!("{tablet} of {} was copied afresh:\n{log}", shard.engine.name());
                assert_eq!(volume.born(&format!("set-aside/{file}")), Some(before), "{tablet} discarded its data");
                self.diverged += 1;
            }
        }
    }
}
