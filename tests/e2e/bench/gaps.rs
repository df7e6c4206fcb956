//! The longest gap between acknowledged writes, for systems that meet the same faults under the same load.

use std::thread;
use std::time::{Duration, Instant};

use super::bare::Bare;
use super::patroni::Patroni;
use super::steps;
use crate::harness::*;

/// No node that the clients are on ever fails.
const CLIENT_NODE: &str = "node3";
const CLIENT: [&str; 2] = ["--pace-ms=10", "--timeout-ms=500"];
/// 300 MB, and 200 transactions a second. A change of leader ends pgbench, so it is started again.
const LOAD: &str = r#"pgbench --initialize --quiet --scale=20 --init-steps=dtGvp "$URI"
    for round in $(seq 1000); do
      PGCONNECT_TIMEOUT=2 timeout 20 pgbench --no-vacuum --client=4 --rate=200 --time=18 --progress=1 "$URI" || sleep 1
    done"#;

enum System {
    Shardwright(Shard),
    Patroni(Patroni),
    Bare(Bare),
}

struct Contender {
    system: System,
    writer: Writer,
    pooled: Option<Writer>,
}

impl Contender {
    fn new(system: System) -> Self {
        let ns = system.ns();
        let load = ClientPod::start(ns, "load", LOAD);
        until("the load runs", || load.log().contains("progress:"));
        let writer = Writer::start(ns, "db", Engine::Postgres, "writer", Some(CLIENT_NODE), &CLIENT);
        let pooled =
            matches!(system, System::Shardwright(_)).then(|| Writer::through_pooler(ns, "pooled", &CLIENT[..1]));
        Self { system, writer, pooled }
    }

    fn ours(failover_delay: &str) -> Self {
        let spec = json!({"failover": {"delay": failover_delay}, "storage": {"size": "4Gi"}});
        Self::new(System::Shardwright(Shard::pooled("gaps", spec)))
    }

    fn patroni(purpose: &str, timings: Value) -> Self {
        Self::new(System::Patroni(Patroni::start(purpose, timings)))
    }

    /// Waits until all is well and the leader is on `node`.
    fn lead_from(&self, node: &str) -> String {
        let tablet = self.system.tablet_on(node);
        let mut since = Instant::now();
        until("the leader is in place", || match self.system.healthy_leader() {
            None if since.elapsed() > Duration::from_secs(50)
                && let System::Patroni(patroni) = &self.system =>
            {
                patroni.rebuild_followers();
                since = Instant::now();
                false
            }
            Some(leader) if leader != tablet => {
                self.system.switch(&leader, &tablet);
                false
            }
            leader => leader.is_some(),
        });
        self.writer.progresses();
        tablet
    }

    /// The longest gap in seconds, directly and through any pooler.
    fn gaps(&self, since: i64) -> Vec<f64> {
        let writers = [&self.writer].into_iter().chain(&self.pooled);
        writers.map(|writer| longest_gap(writer, since)).map(|(start, end)| (end - start) as f64 / 1000.0).collect()
    }

    fn conclude(&self) {
        for writer in [&self.writer].into_iter().chain(&self.pooled) {
            let (name, missing) = (&self.system.ns().name, writer.missing().len());
            println!("| {name}: acknowledged writes lost | {missing} of {} |", writer.acked());
            assert!(missing == 0 || !matches!(self.system, System::Shardwright(_)));
        }
    }
}

/// Its start and end, from `since` until another server has acknowledged writes.
fn longest_gap(writer: &Writer, since: i64) -> (i64, i64) {
    until("another server has taken writes for a second", || {
        let (report, before) = (writer.report(), jiff::Timestamp::now().as_millisecond() - 1000);
        let mut firsts = report["stretches"].as_array().unwrap().iter().filter_map(|it| it["firstAcked"].as_i64());
        firsts.any(|first| (since..before).contains(&first))
    });
    let gaps: Vec<(i64, i64)> = serde_json::from_value(writer.report()["gaps"].take()).unwrap();
    let (began, length) =
        gaps.into_iter().filter(|(began, length)| began + length >= since).max_by_key(|gap| gap.1).unwrap();
    (began, began + length)
}

impl System {
    fn ns(&self) -> &Namespace {
        match self {
            Self::Shardwright(shard) => &shard.ns,
            Self::Patroni(patroni) => &patroni.ns,
            Self::Bare(bare) => &bare.ns,
        }
    }

    fn tablet_on(&self, node: &str) -> String {
        let is_server = |pod: &Object| pod.name().strip_prefix("db-").is_some_and(|rest| rest.parse::<u32>().is_ok());
        let is_it = |pod: &Object| is_server(pod) && pod.text("/spec/nodeName") == Some(node);
        eventually("the tablet is there", || self.ns().list(Kind::Pod, "").into_iter().find(is_it)).name().into()
    }

    fn healthy_leader(&self) -> Option<String> {
        match self {
            Self::Shardwright(shard) => Some(shard.get())
                .filter(|shard| shard.true_condition("Ready").is_some())?
                .text("/status/leader")
                .map(Into::into),
            Self::Patroni(patroni) => patroni.healthy_leader(),
            Self::Bare(bare) => bare.healthy_leader(),
        }
    }

    fn switch(&self, leader: &str, candidate: &str) {
        match self {
            Self::Shardwright(shard) => drop(shard.outcome(&shard.request(json!({"candidate": candidate})))),
            Self::Patroni(patroni) => patroni.switch(leader, candidate),
            Self::Bare(bare) => bare.switch(leader, candidate),
        }
    }
}

/// Lets kube-proxy's rate limit and the load recover, and returns the time.
fn calm() -> i64 {
    thread::sleep(Duration::from_secs(2));
    jiff::Timestamp::now().as_millisecond()
}

fn keep_operator_off(node: &str) {
    until("the operator is in place", || {
        let operator = active_operator();
        let placed = operator.text("/spec/nodeName") != Some(node);
        if !placed {
            sh(&format!("kubectl -n {OPERATOR} delete pod {}", operator.name()));
        }
        placed
    });
}

fn node(run: usize) -> &'static str {
    ["node1", "node2"][run % 2]
}

/// Prints the median and the worst of each figure that a run gives.
fn measure(contender: &Contender, scenario: &str, figures: &[&str], run: impl Fn(usize) -> Vec<f64>) {
    let count: usize = std::env::var("SHARDWRIGHT_RUNS").map_or(10, |runs| runs.parse().unwrap());
    let runs: Vec<Vec<f64>> = (0..count).map(run).inspect(|run| println!("{scenario}: {run:?}")).collect();
    for (index, figure) in figures.iter().enumerate().take(runs[0].len()) {
        let mut values: Vec<f64> = runs.iter().map(|run| run[index]).collect();
        values.sort_by(f64::total_cmp);
        let (name, median) = (&contender.system.ns().name, (values[(count - 1) / 2] + values[count / 2]) / 2.0);
        println!("| {name}: {scenario} | {figure} | {median:.2} s / {:.2} s |", values[count - 1]);
    }
}

const GAPS: [&str; 2] = ["The gap", "Through the pooler"];

/// Each system has the machine to itself: these gaps are short enough for a neighbour's load to double them.
fn planned_changes(contender: &Contender) {
    let system = &contender.system;
    let begin = |run: usize| {
        // Whichever of the two nodes leads already, which spares a switchover.
        let leader = eventually("it is healthy", || system.healthy_leader());
        let leader = if leader == system.tablet_on(CLIENT_NODE) { contender.lead_from(node(run)) } else { leader };
        (leader, calm())
    };
    measure(contender, "Switchover", &[&GAPS[..], &steps::STEPS].concat(), |run| {
        let (leader, since) = begin(run);
        let other = [0, 1].map(|run| system.tablet_on(node(run))).into_iter().find(|tablet| *tablet != leader);
        system.switch(&leader, &other.unwrap());
        let mut figures = contender.gaps(since);
        if let System::Shardwright(shard) = system {
            figures.extend(steps::of_last_switchover(shard, longest_gap(&contender.writer, since)));
        }
        figures
    });
    if !matches!(system, System::Bare(_)) {
        println!(
            "| Supervisor's resident memory | {:.1} MiB |",
            processes(&system.ns().get(Kind::Pod, "db-0"))[0].resident_mib()
        );
        measure(contender, "Leader's pod deleted", &GAPS, |run| {
            let (leader, since) = begin(run);
            system.ns().delete(Kind::Pod, &leader);
            contender.gaps(since)
        });
    }
    contender.conclude();
}

fn lose(contender: &Contender, node: &str, cut: bool) -> Vec<f64> {
    contender.lead_from(node);
    let since = calm();
    let _fault = if cut { cut_off(node) } else { power_off(node) };
    contender.gaps(since)
}

fn lose_nodes(contender: &Contender) {
    measure(contender, "Leader's node powered off or cut off", &GAPS, |run| {
        keep_operator_off(node(run));
        lose(contender, node(run), run % 4 < 2)
    });
}

#[test]
fn planned_changes_of_shardwright() {
    planned_changes(&Contender::ours("3s"));
}

#[test]
fn planned_changes_by_hand() {
    planned_changes(&Contender::new(System::Bare(Bare::start())));
}

#[test]
fn planned_changes_of_patroni() {
    planned_changes(&Contender::patroni("patroni", json!({})));
}

#[test]
fn lost_nodes_of_shardwright() {
    let ours = Contender::ours("1s");
    lose_nodes(&ours);
    measure(&ours, "The same, with the active operator on it", &GAPS, |run| {
        keep_operator_off(CLIENT_NODE);
        lose(&ours, active_operator().text("/spec/nodeName").unwrap(), run % 2 == 0)
    });
    ours.conclude();
}

/// With the fastest timings that it allows. It has no operator to lose.
#[test]
fn lost_nodes_of_patroni() {
    let patroni = Contender::patroni("fastest", json!({"ttl": 20, "loop_wait": 1, "retry_timeout": 3}));
    lose_nodes(&patroni);
    patroni.conclude();
}
