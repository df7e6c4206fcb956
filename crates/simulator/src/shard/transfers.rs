//! Every way to give a shard its data or replace it, alone and in pairs, with faults right after each change of phase.

use std::collections::BTreeSet;
use std::sync::{LazyLock, Mutex};

use api::{Kind, keys};
use fastrand::Rng;
use planner::render::secret::data;
use protocol::{Phase, TransferKind};
use serde_json::json;

use super::agents::{NEW_IMAGE, NEW_MAJOR, OLD_MAJOR, Volume};
use super::group::{Group, PARENT, SIZES};
use super::outside::Backup;
use crate::control::Trace;
use crate::hashes::PlanHash;

#[derive(Clone, Copy, Debug, PartialEq)]
enum FirstData {
    Empty,
    Volume,
    Dump,
    Stream,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Split,
    Upgrade,
    Restore,
    /// Of the first Shard alone, which may have been split by then.
    RestoreShard,
    /// Of a backup that the store does not have.
    BadRestore,
}

const OPERATIONS: [Operation; 7] = {
    use Operation::*;
    [Split, Split, Upgrade, Upgrade, Restore, RestoreShard, BadRestore]
};

/// The phases in which some schedule has had a fault.
pub static STRUCK: Mutex<BTreeSet<(TransferKind, Phase)>> = Mutex::new(BTreeSet::new());

pub static BACKED_UP: LazyLock<Vec<Group>> = LazyLock::new(|| {
    let backed_up = |size| {
        let mut group = Group::backed_up(size);
        group.settle();
        group.take_backup();
        group
    };
    SIZES.map(backed_up).into()
});

pub fn schedule(rng: &mut Rng, trace: Trace) -> PlanHash {
    let mut group = if rng.u8(..3) == 0 {
        let mut group = Group::backed_up(rng.choice(SIZES).unwrap()).traced(trace);
        group.bootstrap(rng);
        group
    } else {
        rng.choice(&*BACKED_UP).unwrap().clone().traced(trace)
    };
    let operations: Vec<Operation> = (0..rng.u8(1..3)).map(|_| rng.choice(OPERATIONS).unwrap()).collect();
    for (index, operation) in operations.iter().enumerate() {
        group.ask_for(*operation, &format!("request-{index}"));
        group.suffer(rng);
    }
    (0..rng.u8(..40)).for_each(|_| group.tick());
    group.settle();
    group.assert_done(&operations);
    group.sim.control.hash
}

impl Group {
    fn backed_up(size: (u32, &str)) -> Self {
        let mut group = Self::new(size);
        let policy = json!({"spec": {"backup": {"url": "s3://backups"}}});
        group.sim.control.store.patch(Kind::Cluster.key("shop"), &policy);
        group
    }

    fn take_backup(&mut self) {
        self.pass(2);
        let log = self.sim.log(self.sim.others[PARENT].leader().unwrap()).to_vec();
        self.sim.outside.backup = Some(Backup { shard: PARENT.into(), time: self.sim.control.store.world.now, log });
        self.pass(2);
    }

    /// Gives the group its first data, under faults.
    fn bootstrap(&mut self, rng: &mut Rng) {
        use FirstData::*;
        let first = rng.choice([Empty, Volume, Dump, Stream, Stream]).unwrap();
        self.sim.control.note(|| format!("the first data is {first:?}"));
        if first != Empty {
            self.write_to_server();
        }
        match first {
            Empty => {}
            Volume => self.offer_volume(),
            Dump | Stream => {
                let secret = json!({"data": {"uri": data("postgresql://me@old/shop")}});
                self.sim.control.store.patch(Kind::Secret.key("old"), &secret);
                self.change(json!({"importFrom": {"secretName": "old", "method": format!("{first:?}")}}));
                self.sim.outside.server_has_writers = first == Stream;
            }
        }
        self.suffer(rng);
        if first == Stream {
            self.change(json!({"importFrom": {"cutOver": true}}));
            self.suffer(rng);
            self.sim.outside.server_has_writers = false;
            self.suffer(rng);
        }
        self.settle();
        self.change(json!({"importFrom": null}));
        self.take_backup();
    }

    fn offer_volume(&mut self) {
        let claim = json!({"metadata": {"annotations": {keys::ADOPT: "true"}}, "spec": {}});
        self.sim.control.store.patch(Kind::PersistentVolumeClaim.key("shop-db-0"), &claim);
        let mut volume = Volume::default();
        (volume.log, volume.major) = (Some(self.sim.outside.server.clone()), OLD_MAJOR);
        self.sim.volumes.insert("shop-db-0".into(), volume);
    }

    pub fn ask_for(&mut self, operation: Operation, name: &str) {
        let time = self.sim.outside.backup.as_ref().unwrap().time;
        let spec = match operation {
            Operation::Split => return self.set_shards(2),
            Operation::Upgrade => return self.change(json!({"image": NEW_IMAGE, "majorVersion": NEW_MAJOR})),
            Operation::Restore => json!({"cluster": "shop", "time": time}),
            Operation::RestoreShard => json!({"shard": PARENT, "time": time}),
            Operation::BadRestore => json!({"cluster": "shop", "backup": "missing"}),
        };
        self.sim.control.note(|| format!("Restore {name} asks for {spec}"));
        self.sim.control.store.patch(Kind::Restore.key(name), &json!({"spec": spec}));
    }

    /// Lets a few phases go by, and strikes in the next.
    fn suffer(&mut self, rng: &mut Rng) {
        for _ in 0..rng.u8(..7) {
            let before = self.stages();
            (0..60).take_while(|_| (self.tick(), self.stages() == before).1).count();
        }
        if rng.u8(..8) == 0 {
            self.starve_upgrade_replicas(rng);
        }
        for _ in 0..rng.u8(..3) {
            let transfers = self.sim.others.values().filter_map(|record| record.transfer());
            STRUCK.lock().unwrap().extend(transfers.map(|transfer| (transfer.kind, transfer.phase)));
            self.strike(rng);
            (0..rng.u8(..4)).for_each(|_| self.tick());
        }
    }

    /// Changes whenever a transfer, or a Restore, takes a step.
    fn stages(&self) -> String {
        let records = self.sim.others.values().map(|record| (record.transfer(), record.upgrade_stage()));
        let restores = self.sim.control.store.of_kind(Kind::Restore).map(|it| it.text("/status/message"));
        format!("{:?}", (records.collect::<Vec<_>>(), restores.collect::<Vec<_>>()))
    }

    /// They have shown that they keep up, and then miss the leader's last writes.
    fn starve_upgrade_replicas(&mut self, rng: &mut Rng) {
        let is_stopping = |group: &Self| group.sim.others.values().any(|record| record.is_stopping_for_cut_over());
        (0..100).take_while(|_| !is_stopping(self) && (self.tick(), true).1).count();
        (0..rng.u8(..6)).for_each(|_| self.tick());
        let upgrades = self.sim.others.values().filter_map(|record| record.upgrade.as_ref());
        self.sim.starved.extend(upgrades.flat_map(|upgrade| upgrade.replicas()).cloned());
        self.sim.control.note(|| "FAULT the upgrade replicas are starved".into());
        self.pass(3);
    }

    /// What was asked for has happened, and a Restore that has failed has changed nothing.
    pub fn assert_done(&self, operations: &[Operation]) {
        let store = &self.sim.control.store;
        let shards = if operations.contains(&Operation::Split) { 2 } else { 1 };
        assert_eq!(store.of_kind(Kind::Shard).count(), shards, "guarantee 9: the split never happens");
        let major = if operations.contains(&Operation::Upgrade) { NEW_MAJOR } else { OLD_MAJOR };
        let has_major = |tablet: &String| self.sim.volumes[tablet].major == major;
        assert!(self.sim.names().iter().all(has_major), "guarantee 9: the upgrade never happens");

        let mut is_restored = false;
        for (index, operation) in operations.iter().enumerate() {
            let Some(restore) = store.get(Kind::Restore, &format!("request-{index}")) else { continue };
            let (succeeded, message) = (restore.at("/status/phase") == "Succeeded", restore.at("/status/message"));
            // A split retires the shard that it names, and an upgrade leaves the backup behind.
            let may_fail = operations.iter().any(|other| matches!(other, Operation::Split | Operation::Upgrade));
            match operation {
                Operation::BadRestore => assert!(!succeeded, "guarantee 10: a missing backup is restored"),
                _ => assert!(succeeded || may_fail, "guarantee 9: the Restore fails: {message}"),
            }
            is_restored |= succeeded;
        }
        let says_so = self.keys.values().all(|key| key.restore.is_some() == is_restored);
        assert!(says_so, "guarantee 10: what the Restores say is not what has happened to every key");
    }
}
