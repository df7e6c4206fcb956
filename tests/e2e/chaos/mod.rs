//! Random faults and operations on every engine at once, under audited writes. Only `make chaos` runs this.
//!
//! `SHARDWRIGHT_SEED` fixes what is done to whom, though not the timing; `SHARDWRIGHT_FAULTS` says how many.

mod transfers;
mod watchers;

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use self::watchers::{Copies, watch_readiness};
use crate::conformance::described;
use crate::harness::*;

/// The writers' node, which no fault strikes.
const SAFE_NODE: &str = "node3";
/// Faults pile up this high before everything has to heal.
const BURST: usize = 4;
const LONG_OUTAGE: Duration = Duration::from_secs(30);
const TWIN: &str = "twin";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Move {
    KillEngine,
    KillAgent,
    DeletePod,
    Freeze,
    Cut,
    PowerOff,
    ApiOutage,
    KillOperator,
    Switchover,
    Scale,
    Rollout,
    Rebalance,
    FillDisk,
    FreezeDisk,
    SlowCommand,
    KillPooler,
}

impl Move {
    /// For the moves that need no Shard. Returns the fault, if it lasts.
    fn inflict(self, ns: &Namespace, victim: &Object) -> Option<Fault> {
        match self {
            Self::Freeze => return Some(freeze(processes(victim))),
            Self::ApiOutage => return Some(freeze_api()),
            Self::KillOperator => kill_operator(&active_operator()),
            Self::DeletePod => {
                drop(api(async |client| client.delete(&ns.name, &victim.key(), victim.uid(), None, false).await))
            }
            Self::KillEngine | Self::KillAgent => {
                let is_doomed = |it: &&Process| it.command.contains("shardwright agent") == (self == Self::KillAgent);
                processes(victim).iter().find(is_doomed)?.signal(Signal::KILL);
            }
            other => panic!("{other:?} needs a Shard"),
        }
        None
    }
}

struct Subject {
    shard: Shard,
    writer: Writer,
    /// The acknowledged writes that were missing after the last burst.
    lost: Cell<usize>,
    /// How often a client that held on to a tablet was compared with the writer.
    compared: Cell<usize>,
    copies: RefCell<Copies>,
}

struct Finally<F: Fn()>(F);

impl<F: Fn()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(format!("SHARDWRIGHT_{name}")).map_or(default, |value| value.parse().unwrap())
}

/// Prints when each long pause of writes began, to look up among the steps.
fn report_outages(name: &str, writer: &Writer) {
    let pauses = writer.pauses();
    println!("{name}: the longest pause took {:?}", pauses.iter().map(|(_, length)| length).max());
    for (start, length) in pauses.iter().filter(|(_, length)| *length > LONG_OUTAGE) {
        println!("{name}: OUTAGE of {length:?} from {start}");
    }
}

#[test]
fn a_hundred_random_faults_lose_no_write_make_no_second_writer_hide_no_outage_and_heal() {
    use Move::*;
    let (seed, count) = (setting("SEED", 1), setting("FAULTS", 100) as usize);
    let mut rng = Rng::with_seed(seed);
    let subjects = [Engine::Postgres, Engine::Valkey, Engine::Etcd, described()].map(|engine| {
        let (size, load): (_, &[&str]) = match engine {
            Engine::Postgres => ("4Gi", &["--heavy-kib=1000"]),
            Engine::Valkey => ("1Gi", &["--heavy-kib=500"]),
            Engine::Etcd => ("1Gi", &["--heavy-kib=20"]),
            Engine::Described(_) => ("1Gi", &[]),
        };
        let mut storage = sized(size);
        storage["whenRetired"] = "Delete".into();
        let pooler = (engine == Engine::Postgres).then(|| json!({"image": "pgbouncer:1"}));
        let spec = json!({"storage": storage, "tls": {"mode": "Required"}, "pooler": pooler});
        let shard = Shard::start("chaos", engine, spec);
        if engine == Engine::Postgres {
            for part in 0..10 {
                shard.sql(
                    &shard.leader(),
                    &format!("CREATE TABLE large{part} AS SELECT repeat('x', 1000) FROM generate_series(1, 90000)"),
                );
            }
            println!("postgres holds {}", shard.sql(&shard.leader(), "SELECT pg_size_pretty(pg_database_size('app'))"));
            shard.ready();
        }
        Subject {
            writer: Writer::start(
                &shard.ns,
                Shard::NAME,
                engine,
                "writer",
                Some(SAFE_NODE),
                &[&["--timeout-ms=1500"], load].concat(),
            ),
            copies: RefCell::new(Copies::of(&shard)),
            shard,
            lost: Cell::new(0),
            compared: Cell::new(0),
        }
    });
    let pooled = Writer::through_pooler(&subjects[0].shard.ns, "pooled", &[]);
    // A Rebalance needs a second shard to have anything to do.
    let balanced = &subjects[1];
    balanced.shard.ns.apply(&resource(Kind::Shard, TWIN, balanced.shard.engine.spec()));
    balanced.shard.ns.ready(Kind::Shard, TWIN);
    let moves = [
        KillEngine,
        KillAgent,
        DeletePod,
        Freeze,
        Cut,
        PowerOff,
        ApiOutage,
        KillOperator,
        Switchover,
        Scale,
        Rollout,
        Rebalance,
        FillDisk,
        FreezeDisk,
        SlowCommand,
        KillPooler,
    ];
    let (over, watched) =
        (&AtomicBool::new(false), subjects.each_ref().map(|subject| (&subject.shard, &subject.writer)));
    std::thread::scope(|scope| {
        let watcher = scope.spawn(|| watch_readiness(&watched, over));
        let _stop = Finally(|| over.store(true, Ordering::Relaxed));
        let mut unplanned = 0;
        for step in 1..=count {
            assert!(!watcher.is_finished(), "the watch on Ready has failed");
            let (choice, subject) = (rng.choice(moves).unwrap(), rng.choice(&subjects).unwrap());
            let subject = match choice {
                Rebalance => balanced,
                KillPooler => &subjects[0],
                _ => subject,
            };
            println!(
                "{} seed {seed}, step {step}: {choice:?} on {}",
                jiff::Timestamp::now(),
                subject.shard.engine.name()
            );
            unplanned += usize::from(
                ![DeletePod, Switchover, Scale, Rollout, Rebalance, SlowCommand, KillPooler].contains(&choice),
            );
            // Forked, so that what one step draws does not depend on how another turned out.
            subject.suffer(choice, step, rng.fork());
            if step % BURST == 0 || step == count {
                subjects.iter().for_each(|subject| drop(subject.shard.ready()));
                subjects.iter().for_each(|subject| subject.audit(unplanned));
                pooled.lost_nothing();
                let poolers = || subjects[0].shard.poolers();
                until("no pooler is paused", || poolers().iter().all(|pod| pooler_metric(pod, "paused") == Some(0.0)));
                unplanned = 0;
            }
        }
    });
    for Subject { shard, writer, lost, copies, .. } in &subjects {
        let (name, term, acknowledged) = (shard.engine.name(), shard.term(), writer.acked());
        report_outages(&name, writer);
        println!(
            "{name}: term {term}, lost {} of {acknowledged} acknowledged writes; {} diverged tablets were copied afresh",
            lost.get(),
            copies.borrow().diverged
        );
    }
    println!("through the pooler, none of {} acknowledged writes was lost", pooled.acked());
    let compared: usize = subjects.iter().map(|subject| subject.compared.get()).sum();
    let rebalances = balanced.shard.ns.list(Kind::Rebalance, "");
    let moved =
        rebalances.iter().filter(|request| request.text("/status/switchovers/0/phase") == Some("Succeeded")).count();
    println!("{compared} checks for a second writer; {moved} of {} Rebalances moved a leader", rebalances.len());
    assert!(count < 100 || (compared > 0 && moved > 0), "this run shows too little");
}

impl Subject {
    /// An asynchronous engine may lose its last moment to each fault that nobody planned.
    fn audit(&self, unplanned: usize) {
        self.writer.progresses();
        self.copies.borrow_mut().check(&self.shard);
        let (missing, allowed) =
            (self.writer.missing(), if self.shard.engine.is_synchronous() { 0 } else { 3 * unplanned });
        assert!(
            missing.len() <= self.lost.replace(missing.len()) + allowed,
            "acknowledged writes are missing: {missing:?}"
        );
    }

    fn suffer(&self, choice: Move, step: usize, mut rng: Rng) {
        let (shard, hold) = (&self.shard, Duration::from_secs(rng.u64(1..9)));
        let pods = eventually("a tablet runs", || {
            let mut pods = shard.ns.list(Kind::Pod, &format!("{},{}={}", keys::TABLET, keys::SHARD, Shard::NAME));
            pods.retain(|pod| pod.text("/status/podIP").is_some() && !pod.terminating() && !processes(pod).is_empty());
            pods.sort_by_key(|pod| pod.label(keys::ROLE) != Some("leader"));
            Some(pods).filter(|pods| !pods.is_empty())
        });
        let victim = &pods[if rng.u8(..3) > 0 { 0 } else { rng.usize(..pods.len()) }];
        let node =
            victim.text("/spec/nodeName").filter(|node| *node != SAFE_NODE).unwrap_or(["node1", "node2"][step % 2]);
        // A consensus engine's followers pass writes on, so no client can tell who took them.
        let watched = matches!(choice, Move::Freeze | Move::Cut | Move::Switchover) && !shard.engine.is_consensus();
        let pinned = watched.then(|| Writer::beside(shard, &pods[0], &format!("pinned-{step}")));
        // Some outages last long enough to show whether `Ready` hides them.
        let on_disk = matches!(choice, Move::FillDisk | Move::FreezeDisk);
        let hold = if on_disk { hold * 5 } else { hold };
        let fault = match choice {
            Move::FillDisk => Some(shard.volume(victim.name()).fill(0)),
            Move::FreezeDisk => Some(shard.volume(victim.name()).freeze()),
            Move::SlowCommand => {
                self.run_slow_command(pods[0].name(), hold.as_secs() + 4);
                None
            }
            Move::Cut => Some(cut_off(node)),
            Move::PowerOff => Some(power_off(node)),
            Move::Freeze
            | Move::ApiOutage
            | Move::KillOperator
            | Move::DeletePod
            | Move::KillEngine
            | Move::KillAgent => choice.inflict(&shard.ns, victim),
            _ => {
                self.operate(choice, step, &mut rng);
                None
            }
        };
        sleep(if fault.is_some() || watched { hold } else { hold / 4 });
        drop(fault);
        if let Some(pinned) = pinned {
            sleep(Duration::from_secs(1));
            self.had_one_writer(&pinned);
            shard.ns.delete(Kind::Pod, &format!("pinned-{step}"));
        }
    }

    fn operate(&self, choice: Move, step: usize, rng: &mut Rng) {
        let shard = &self.shard;
        match choice {
            Move::KillPooler => {
                let all: Vec<Process> = shard.poolers().iter().flat_map(processes).collect();
                rng.choice(all).into_iter().for_each(|process| process.signal(Signal::KILL));
            }
            Move::Switchover => drop(shard.request(json!({"timeout": "20s"}))),
            Move::Scale => shard
                .change(json!({"replicas": if shard.get().count("/spec/replicas") == 3 { rng.u8(4..=5) } else { 3 }})),
            Move::Rollout => shard.change(json!({"restartToken": step.to_string()})),
            _ => self.crowd_and_rebalance(&format!("step-{step}")),
        }
    }

    /// Earlier faults may still make it fail.
    fn run_slow_command(&self, tablet: &str, seconds: u64) {
        let password = self.shard.ns.secret("db-admin", "password");
        let (user, secret, limit) =
            (format!("--user=root:{password}"), format!("--password={password}"), seconds.to_string());
        let scan = format!("SET statement_timeout = '{seconds}s'; SELECT count(*) FROM large0 a, large1 b");
        let spin = "local t = redis.call('TIME')[1] while redis.call('TIME')[1] - t < 0 + ARGV[1] do for i = 1, 100000 do end end";
        let hash = format!("SET max_statement_time = {seconds}; SELECT BENCHMARK(1000000000, SHA2('a', 256))");
        let command: &[&str] = match self.shard.engine {
            Engine::Postgres => &["psql", "app", "-c", &scan],
            Engine::Valkey => &["valkey-cli", "--pass", &password, "EVAL", spin, "0", &limit],
            Engine::Etcd => &["etcdctl", TIME_TO_LOG_IN, &user, "defrag"],
            Engine::Described(_) => &["mariadb", "-h127.0.0.1", "-uroot", &secret, "-e", &hash],
        };
        drop(self.shard.ns.try_kubectl(&[&["exec", tablet, "--"], command].concat(), ""));
    }

    fn crowd_and_rebalance(&self, name: &str) {
        let (shard, ns) = (&self.shard, &self.shard.ns);
        let node = shard.node(&shard.leader());
        let twins = ns.list(Kind::Pod, &format!("{},{}={TWIN}", keys::TABLET, keys::SHARD));
        if let Some(neighbour) = twins.iter().find(|pod| pod.text("/spec/nodeName") == Some(&node)) {
            shard.outcome(&shard.request(json!({"shard": TWIN, "candidate": neighbour.name(), "timeout": "20s"})));
        }
        ns.apply(&resource(Kind::Rebalance, name, json!({"moveReplicas": true, "timeout": "1m"})));
    }

    /// A client that held on to one tablet may have had a write acknowledged only while that tablet led.
    fn had_one_writer(&self, pinned: &Writer) {
        let Some(last) = pinned.report()["stretches"].as_array().unwrap().last().cloned() else { return };
        self.compared.set(self.compared.get() + 1);
        self.writer.progresses();
        let stretches = self.writer.report()["stretches"].as_array().unwrap().clone();
        let then =
            stretches.iter().rposition(|stretch| stretch["firstAcked"].as_u64() < last["lastBegan"].as_u64()).unwrap();
        // The tablet may have come to lead just before the other client found it.
        let between = stretches[then]["lastBegan"].as_u64() < last["lastBegan"].as_u64() && then + 1 < stretches.len();
        assert!(
            stretches[then]["server"] == last["server"] || between,
            "two writers at once: {last} and {}",
            stretches[then]
        );
    }
}
