//! The longest gap between acknowledged writes. The three systems run side by side and meet the same faults.

use std::{thread, time::Duration};

use super::patroni::Patroni;
use crate::harness::*;

/// No node that the clients are on ever fails.
const CLIENT_NODE: &str = "node3";
const CLIENT: [&str; 2] = ["--pace-ms=10", "--timeout-ms=500"];

enum System {
    Shardwright(Shard),
    Patroni(Patroni),
}

struct Contender {
    system: System,
    writer: Writer,
}

impl Contender {
    fn new(system: System) -> Self {
        Self {
            writer: Writer::start(system.ns(), "db", Engine::Postgres, "writer", Some(CLIENT_NODE), &CLIENT),
            system,
        }
    }

    /// Waits until all is well and the leader is on `node`.
    fn lead_from(&self, node: &str) -> String {
        let tablet = self.system.tablet_on(node);
        until("the leader is in place", || match self.system.healthy_leader() {
            Some(leader) if leader != tablet => {
                self.system.switch(&leader, &tablet);
                false
            }
            leader => leader.is_some(),
        });
        self.writer.progresses();
        tablet
    }

    /// The longest gap, in seconds, from `since` until another server has acknowledged writes.
    fn gap(&self, since: i64) -> f64 {
        until("another server takes writes", || {
            self.writer.report()["stretches"]
                .as_array()
                .unwrap()
                .iter()
                .any(|stretch| stretch["firstAcked"].as_i64() > Some(since))
        });
        thread::sleep(Duration::from_secs(1));
        let gaps: Vec<(i64, i64)> = serde_json::from_value(self.writer.report()["gaps"].take()).unwrap();
        gaps.iter().filter(|(began, length)| began + length >= since).map(|(_, length)| *length).max().unwrap() as f64
            / 1000.0
    }
}

impl System {
    fn ns(&self) -> &Namespace {
        match self {
            Self::Shardwright(shard) => &shard.ns,
            Self::Patroni(patroni) => &patroni.ns,
        }
    }

    fn tablet_on(&self, node: &str) -> String {
        let is_it = |pod: &Object| pod.name().starts_with("db-") && pod.text("/spec/nodeName") == Some(node);
        eventually("the tablet is there", || self.ns().list(Kind::Pod, "").into_iter().find(is_it)).name().into()
    }

    fn healthy_leader(&self) -> Option<String> {
        match self {
            Self::Shardwright(shard) => {
                Some(shard.get()).filter(|shard| shard.holds("Ready").is_some())?.text("/status/leader").map(Into::into)
            }
            Self::Patroni(patroni) => patroni.healthy_leader(),
        }
    }

    fn switch(&self, leader: &str, candidate: &str) {
        match self {
            Self::Shardwright(shard) => drop(shard.outcome(&shard.request(json!({"candidate": candidate})))),
            Self::Patroni(patroni) => patroni.switch(leader, candidate),
        }
    }
}

/// Lets kube-proxy's rate limit recover, and returns the time.
fn calm() -> i64 {
    thread::sleep(Duration::from_secs(2));
    jiff::Timestamp::now().as_millisecond()
}

fn each<T: Send>(contenders: &[Contender], work: impl Fn(&Contender) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        contenders
            .iter()
            .map(|contender| scope.spawn(|| work(contender)))
            .collect::<Vec<_>>()
            .into_iter()
            .map(|task| task.join().unwrap())
            .collect()
    })
}

/// Has the active operator on `node`, or elsewhere.
fn place_operator(node: &str, there: bool) {
    until("the operator is in place", || {
        let operator = active_operator();
        let placed = (operator.text("/spec/nodeName") == Some(node)) == there;
        if !placed {
            sh(&format!("kubectl -n {OPERATOR} delete pod {}", operator.name()));
        }
        placed
    });
}

fn row(scenario: &str, runs: &[Vec<f64>]) -> String {
    let cells = (0..runs[0].len()).map(|system| {
        let mut gaps: Vec<f64> = runs.iter().map(|run| run[system]).collect();
        gaps.sort_by(f64::total_cmp);
        format!("{:.2} s / {:.2} s", (gaps[(gaps.len() - 1) / 2] + gaps[gaps.len() / 2]) / 2.0, gaps[gaps.len() - 1])
    });
    let row = format!("| {scenario} | {} |", cells.collect::<Vec<_>>().join(" | "));
    println!("{row} {runs:?}");
    row
}

#[test]
fn write_gaps_beside_patroni() {
    let runs: usize = std::env::var("SHARDWRIGHT_RUNS").map_or(10, |runs| runs.parse().unwrap());
    let all = [
        System::Shardwright(Shard::start("gaps", Engine::Postgres, json!({}))),
        System::Patroni(Patroni::start("patroni", json!({}))),
        System::Patroni(Patroni::start("fastest", json!({"ttl": 20, "loop_wait": 1, "retry_timeout": 3}))),
    ]
    .map(Contender::new);
    let node = |run: usize| ["node1", "node2"][run % 2];
    let mut table =
        vec!["| Median / worst | Shardwright | Patroni, default | Patroni, fastest |\n|---|---|---|---|".to_owned()];
    let mut measure = |scenario: &str, run: &dyn Fn(usize) -> Vec<f64>| {
        table.push(row(scenario, &(0..runs).map(run).collect::<Vec<_>>()))
    };
    // Where the fault is not shared, the systems take turns, so that none is measured while another is busy.
    let in_turn = |run: usize, fault: &dyn Fn(&Contender, &str)| {
        let leaders = each(&all, |contender| contender.lead_from(node(run)));
        let gaps = all.iter().zip(leaders).map(|(contender, leader)| {
            let since = calm();
            fault(contender, &leader);
            contender.gap(since)
        });
        gaps.collect()
    };
    let lose_node = |contenders: &[Contender], node: &str, cut: bool, with_operator: bool| {
        place_operator(node, with_operator);
        each(contenders, |contender| contender.lead_from(node));
        let since = calm();
        let _fault = if cut { cut_off(node) } else { power_off(node) };
        each(contenders, |contender| contender.gap(since))
    };

    measure("Switchover", &|run| {
        in_turn(run, &|contender, leader| contender.system.switch(leader, &contender.system.tablet_on(node(run + 1))))
    });
    let memory = all.iter().map(|contender| {
        format!("{:.1} MiB", processes(&contender.system.ns().get(Kind::Pod, "db-0"))[0].resident_mib())
    });
    let memory = format!("| Supervisor's resident memory | {} |", memory.collect::<Vec<_>>().join(" | "));
    measure("Leader's pod deleted", &|run| {
        in_turn(run, &|contender, leader| contender.system.ns().delete(Kind::Pod, leader))
    });
    measure("Leader's node powered off or cut off", &|run| lose_node(&all, node(run), run % 4 < 2, false));
    // Patroni has no operator, so its figures would be those above.
    each(&all[1..], |contender| contender.lead_from(CLIENT_NODE));
    measure("The same, with the active operator on it", &|run| {
        let on_a_victim =
            || active_operator().text("/spec/nodeName").filter(|node| *node != CLIENT_NODE).map(String::from);
        place_operator(CLIENT_NODE, false);
        lose_node(&all[..1], &on_a_victim().unwrap(), run % 2 == 0, true)
    });

    let lost = each(&all, |contender| format!("{} of {}", contender.writer.missing().len(), contender.writer.acked()));
    println!("\n{}\n| Acknowledged writes lost | {} |\n{memory}", table.join("\n"), lost.join(" | "));
    all[0].writer.lost_nothing();
}
