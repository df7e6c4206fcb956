//! Whole databases through one operation after another.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use agent::backup::loopback as backups;
use agent::driver::Driver;
use agent::volume::remove;
use api::import::Method;
use protocol::backup::Target;
use protocol::pod_layout::VOLUME_DIRECTORY;

use self::Operation::{Dump, Restore, Split, Stream, Upgrade};
use super::comparison::Description;
use super::databases::AWKWARD;
use super::{Pod, Server, in_pod};
use crate::postgres::Postgres;
use crate::postgres::import::tests::{self as imports, OLD};
use crate::postgres::split::tests as splits;
use crate::postgres::upgrade::tests as upgrades;

const DB: Server = Server::TABLET;
const PACKAGES: &[&str] = &["postgresql=18", "postgresql=17", "django"];
/// `scripts/pod` puts this first on the `PATH`.
const PROGRAMS: &str = "/.shardwright/bin";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operation {
    Restore,
    Dump,
    Stream,
    /// From version 17 to 18.
    Upgrade,
    Split,
}

/// Between operations no server runs, and the data lies in the old server's directory.
struct Database {
    pod: Pod,
    major: u32,
    description: Description,
}

impl Database {
    async fn new(pod: &Pod, load: impl AsyncFn(&Pod)) -> Self {
        let mut database = Self { pod: pod.clone(), major: 0, description: Description::default() };
        database.use_version(17);
        database.clear_volume();
        let tablet = pod.postgres(&[]).await;
        load(pod).await;
        database.keep(tablet).await;
        database
    }

    /// Asserts that each operation changes nothing that an application can tell.
    async fn goes_through(&mut self, operations: &[Operation]) {
        for operation in operations {
            println!("{operation:?}, of {operations:?}");
            self.clear_volume();
            match operation {
                Restore => self.restore().await,
                Dump => self.import(Method::Dump).await,
                Stream => self.import(Method::Stream).await,
                Upgrade => self.upgrade().await,
                Split => self.split().await,
            }
        }
    }

    async fn restore(&mut self) {
        let mut shard = backups::Shard::<Postgres>::adopting(&self.pod, &OLD.data()).await;
        shard.back_up("all").await.unwrap();
        shard.restore(Target::Latest).await.unwrap();
        self.description.assert_same(&DB.describe("app").await);
        shard.stop().await;
        self.keep_data().await;
    }

    async fn import(&mut self, method: Method) {
        self.start_old_server().await;
        let tablet = imports::import(&self.pod, method, "app").await;
        // The copy of a shard that was split takes every key again.
        let after = DB.describe("app").await;
        self.description.assert_same_except(&after, |it| it.subject.contains("shardwright_range_"));
        DB.app("BEGIN; INSERT INTO tenants (name) SELECT generate_series(1, 20); ROLLBACK").await;
        self.keep(tablet).await;
    }

    async fn upgrade(&mut self) {
        self.start_old_server().await;
        upgrades::stand_in_for_leader(self.major);
        self.use_version(18);
        let tablet = upgrades::upgrade(upgrades::copy(&self.pod).await).await.unwrap();
        self.description.assert_same(&DB.describe("app").await);
        self.keep(tablet).await;
    }

    /// Later operations use the last child.
    async fn split(&mut self) {
        self.copy(&OLD.data(), &Path::new(VOLUME_DIRECTORY).join("data")).await;
        let mut tablet: Postgres = self.pod.driver().await;
        tablet.lead().await.unwrap();
        let mut shard = splits::Shard::prepared(self.pod.clone(), tablet).await;
        shard.splits_unchanged().await;
        self.keep(shard.into_tablet()).await;
    }

    async fn start_old_server(&self) {
        let rules = ["local all all", "local replication all", "host all all all", "host replication all all"];
        fs::write(OLD.data().join("pg_hba.conf"), rules.map(|rule| format!("{rule} scram-sha-256\n")).concat())
            .unwrap();
        self.pod.start_server(self.major, OLD, &[]).await;
    }

    async fn keep(&mut self, mut tablet: Postgres) {
        self.description = DB.describe("app").await;
        tablet.stop().await.unwrap();
        self.keep_data().await;
    }

    async fn keep_data(&self) {
        self.pod.processes.kill_all().await;
        remove(&OLD.data()).unwrap();
        self.copy(&Path::new(VOLUME_DIRECTORY).join("data"), &OLD.data()).await;
        self.pod.mount("postgres", &[], &Default::default());
    }

    fn clear_volume(&self) {
        fs::read_dir(VOLUME_DIRECTORY).unwrap().for_each(|entry| remove(&entry.unwrap().path()).unwrap());
    }

    fn use_version(&mut self, major: u32) {
        remove(Path::new(PROGRAMS)).unwrap();
        symlink(format!("/programs/postgresql-{major}/bin"), PROGRAMS).unwrap();
        self.major = major;
    }

    async fn copy(&self, from: &Path, to: &Path) {
        self.pod.run(Command::new("cp").arg("-aT").args([from, to])).await.unwrap();
    }
}

async fn awkward(pod: &Pod) {
    pod.load(DB, AWKWARD).await;
}

async fn django(pod: &Pod) {
    pod.use_django(DB).await;
}

#[test]
fn djangos_database_comes_through_every_operation_in_a_row() {
    in_pod(PACKAGES, async |pod| {
        Database::new(&pod, django).await.goes_through(&[Dump, Split, Upgrade, Restore]).await;
    });
}

/// Together these have every operation right after every other. None has two upgrades, or two splits.
const ORDERS: [&[Operation]; 4] = [
    &[Restore, Dump, Stream, Restore, Upgrade, Split, Restore],
    &[Stream, Dump, Restore, Split, Upgrade, Restore, Stream],
    &[Dump, Upgrade, Dump, Split, Dump],
    &[Stream, Upgrade, Stream, Split, Stream],
];

#[test]
fn the_orders_leave_no_pair_out() {
    let all = [Restore, Dump, Stream, Upgrade, Split];
    for pair in all.iter().flat_map(|first| all.map(|second| [*first, second])).filter(|[a, b]| a != b) {
        assert!(ORDERS.iter().any(|order| order.windows(2).any(|it| it == pair)), "{pair:?}");
    }
}

macro_rules! every_pair {
    ($($name:ident: $load:ident, $order:literal;)*) => {$(
        #[test]
        #[ignore = "make test-all runs it"]
        fn $name() {
            in_pod(PACKAGES, async |pod| Database::new(&pod, $load).await.goes_through(ORDERS[$order]).await);
        }
    )*};
}

every_pair! {
    the_awkward_database_is_upgraded_and_then_split: awkward, 0;
    the_awkward_database_is_split_and_then_upgraded: awkward, 1;
    the_awkward_database_is_dumped_between_operations: awkward, 2;
    the_awkward_database_is_streamed_between_operations: awkward, 3;
    djangos_database_is_upgraded_and_then_split: django, 0;
    djangos_database_is_split_and_then_upgraded: django, 1;
    djangos_database_is_dumped_between_operations: django, 2;
    djangos_database_is_streamed_between_operations: django, 3;
}
