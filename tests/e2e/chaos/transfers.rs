//! A backup, a restore, a major upgrade and a split of one PostgreSQL, in a random order and each under faults.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use super::{Move, report_outages, setting};
use crate::harness::*;

const FAULTS_PER_OPERATION: usize = 4;

#[derive(Clone, Copy, Debug)]
enum Operation {
    Backup,
    Restore,
    Upgrade,
    Split,
}

struct Run {
    group: Group,
    shards: &'static [&'static str],
    rng: Rng,
}

#[test]
fn backups_restores_upgrades_and_splits_under_random_faults_lose_no_write() {
    use Operation::*;
    let mut rng = Rng::with_seed(setting("SEED", 1));
    let mut operations = vec![Backup, Upgrade, Split];
    rng.shuffle(&mut operations);
    // A Restore restarts the writer, whose variables name the first shard for as long as its update is held back.
    operations.insert(if rng.bool() { 0 } else { operations.len() }, Restore);
    let backups = |ns: &Namespace| json!({"backup": ns.store(Some(&new_key()))});
    let group = Group::start("chaos", Engine::Postgres, json!({"image": "postgres:17"}), backups);
    group.load(20);
    let mut run = Run { group, shards: &[Group::PARENT], rng };
    for operation in operations {
        println!("{} {operation:?} begins", jiff::Timestamp::now());
        match operation {
            Backup => run.back_up(),
            Restore => run.restore(),
            Upgrade => run.change(json!({"image": "postgres:18", "majorVersion": 18}), run.shards),
            Split => run.change(json!({"shards": 2}), &["shop-db-80-x", "shop-db-x-80"]),
        }
    }
    assert_eq!(run.on_each_shard("SELECT current_setting('server_version_num')::int / 10000"), [18, 18]);
    run.group.has_its_schema_intact(20);
}

impl Run {
    fn on_each_shard(&self, sql: &str) -> Vec<u64> {
        self.shards.iter().map(|shard| self.group.sql(shard, sql).unwrap().parse().unwrap()).collect()
    }

    fn change(&mut self, db: Value, shards: &'static [&'static str]) {
        self.group.change(db);
        self.shards = shards;
        self.suffer();
        self.audit();
    }

    fn back_up(&mut self) {
        self.group.ns.apply(&resource(Kind::Backup, "chaos", json!({"cluster": "shop"})));
        self.suffer();
        assert_eq!(self.group.ns.ended(Kind::Backup, "chaos")["phase"], "Succeeded");
        self.audit();
    }

    fn restore(&mut self) {
        self.group.ns.when(Kind::Cluster, "shop", "is backed up", |it| it.true_condition("BackedUp").is_some());
        let count = |run: &Self, sql| run.on_each_shard(&format!("SELECT count(*) FROM {sql}")).iter().sum::<u64>();
        let (written, moment) = (count(self, "audit"), jiff::Timestamp::now());
        self.shards.iter().for_each(|shard| drop(self.group.sql(shard, "DELETE FROM \"Bulk\"").unwrap()));
        self.group.ns.apply(&resource(Kind::Restore, "chaos", json!({"cluster": "shop", "time": moment})));
        self.suffer();
        assert_eq!(self.group.ns.ended(Kind::Restore, "chaos")["phase"], "Succeeded");
        assert!(count(self, "audit") >= written && count(self, "\"Bulk\"") == 20 * 1024 + 1);
        if self.shards == [Group::PARENT] {
            self.group.ns.ready(Kind::Cluster, "shop");
            self.group.writer = Writer::in_pod(&self.group.ns, "shop-writer-0");
        }
    }

    fn audit(&self) {
        self.group.has_each_write_on_its_own_shard();
        report_outages("postgres", &self.group.writer);
    }

    /// Strikes a few times, and waits until the group is ready. An upgrade that fails is tried again, as status advises.
    fn suffer(&mut self) {
        for _ in 0..FAULTS_PER_OPERATION {
            sleep(Duration::from_millis(self.rng.u64(1000..9000)));
            let mut rng = self.rng.fork();
            self.strike(&mut rng);
        }
        let (ns, mut calls) = (&self.group.ns, 0);
        self.group.becomes(self.shards, || {
            calls += 1;
            let has_failed = || ns.get(Kind::Cluster, "shop").at("/status").to_string().contains("UpgradeFailed");
            if calls % 200 == 0 && has_failed() {
                ns.annotate(Kind::Cluster, "shop", keys::RETRY, Some(&jiff::Timestamp::now().to_string()));
            }
        });
    }

    fn strike(&self, rng: &mut Rng) {
        use Move::*;
        let choice = rng.choice([KillEngine, KillAgent, DeletePod, Freeze, ApiOutage, KillOperator]).unwrap();
        let (ns, hold) = (&self.group.ns, Duration::from_secs(rng.u64(1..9)));
        // A Restore leaves no tablet for a while.
        let Some(victim) = rng.choice(ns.list(Kind::Pod, keys::TABLET)) else { return };
        println!("{} {choice:?} on {}", jiff::Timestamp::now(), victim.name());
        if let Some(_fault) = choice.inflict(ns, &victim) {
            sleep(hold);
        }
    }
}
