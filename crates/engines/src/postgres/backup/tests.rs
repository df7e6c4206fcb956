//! Backups and restores of real servers.

use agent::backup::loopback::{Shard, source};
use backup::format::Manifest;
use backup::history::History;
use backup::store::mock::{Mock, error};
use backup::store::{catalog, stream};
use jiff::Timestamp;
use protocol::access::Access;
use protocol::backup::{Origin, Target};
use protocol::{Cause, Sharding, Split, SplitOrder, SplitStage, SplitStep};

use crate::postgres::Postgres;
use crate::postgres::loopback::databases::Part;
use crate::postgres::loopback::{Pod, Server, in_pod};

pub(super) const TABLET: Server = Server::TABLET;

pub(super) async fn new_shard(pod: &Pod, config: &[(&str, &str)]) -> Shard<Postgres> {
    pod.mount("postgres", &[config, &[("fsync", "off")]].concat(), &Access::default());
    let shard = Shard::new(pod).await;
    TABLET.app("CREATE TABLE notes (id int)").await;
    shard
}

pub(super) async fn write(id: u32) -> Timestamp {
    TABLET.app(&format!("INSERT INTO notes VALUES ({id})")).await;
    Timestamp::now()
}

pub(super) async fn notes() -> String {
    TABLET.app("SELECT string_agg(id::text, ' ' ORDER BY id) FROM notes").await
}

pub(super) async fn histories(shard: &Shard<Postgres>) -> Vec<History> {
    catalog::histories(&shard.store.below("test/db")).await.unwrap()
}

fn restores_the_moment_before_a_database_was_dropped(package: &str) {
    in_pod(&[package], async |pod| {
        let config = [("logging_collector", "on"), ("max_prepared_transactions", "1")];
        let mut shard = new_shard(&pod, &config).await;
        shard.back_up("first").await.unwrap();
        write(1).await;
        // The log goes on in another segment, with a record of many pages.
        TABLET.admin("app", "SELECT pg_switch_wal(), pg_logical_emit_message(false, '', repeat('x', 99999))").await;
        write(2).await;
        TABLET.admin("postgres", "BEGIN; CREATE TABLE promised (); PREPARE TRANSACTION 'promised'").await;
        let before = Timestamp::now();
        TABLET.admin("postgres", "DROP DATABASE app WITH (FORCE)").await;
        let after = Timestamp::now();
        shard.stop().await;

        assert_eq!(shard.restore(Target::Time(before)).await.unwrap().time, before);
        assert_eq!(notes().await, "1 2");
        assert_eq!(TABLET.admin("postgres", "SELECT gid FROM pg_prepared_xacts").await, "promised");

        shard.restore(Target::Time(after)).await.unwrap();
        assert_eq!(TABLET.app("SELECT to_regclass('notes') IS NULL").await, "t");
    });
}

#[test]
fn the_moment_before_a_database_was_dropped_has_every_row_and_one_after_the_last_commit_restores_too() {
    restores_the_moment_before_a_database_was_dropped("postgresql=18");
}

#[test]
#[ignore = "make test-all runs it"]
fn the_oldest_version_stops_at_the_same_commit() {
    restores_the_moment_before_a_database_was_dropped("postgresql=14");
}

#[test]
fn a_moment_whose_log_never_reached_the_store_is_refused_with_the_last_that_did() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = new_shard(&pod, &[]).await;
        write(1).await;
        shard.back_up("first").await.unwrap();
        shard.change(|record| record.backups.location = None);
        let moment = write(2).await;

        let refusal = shard.restore(Target::Time(moment)).await.unwrap_err();
        assert_eq!(refusal.cause, Cause::OutsideWindow);
        let offered: Timestamp = refusal.message.rsplit(' ').next().unwrap().parse().unwrap();
        assert_eq!(shard.restore(Target::Time(offered)).await.unwrap().time, offered);
        assert_eq!(notes().await, "1");
    });
}

#[test]
fn an_idle_shard_restores_to_a_moment_after_its_last_write() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = new_shard(&pod, &[]).await;
        write(1).await;
        shard.back_up("first").await.unwrap();
        let moment = Timestamp::now();
        shard.check(Target::Time(moment)).await.unwrap();
        assert_eq!(shard.restore(Target::Time(moment)).await.unwrap().time, moment);
        assert_eq!(notes().await, "1");
    });
}

#[test]
#[ignore = "make test-all runs it"]
fn data_that_was_restored_to_before_a_change_of_leader_can_be_backed_up() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = new_shard(&pod, &[]).await;
        shard.back_up("first").await.unwrap();
        let moment = write(1).await;
        write(2).await;
        TABLET.admin("app", "SELECT pg_switch_wal(); CREATE TABLE a (); SELECT pg_switch_wal(); DROP TABLE a").await;
        shard.fence();
        shard.promote().await;
        write(3).await;
        shard.check(Target::Latest).await.unwrap();

        shard.restore(Target::Time(moment)).await.unwrap();
        write(4).await;
        shard.back_up("second").await.unwrap();
        shard.restore(Target::Latest).await.unwrap();
        assert_eq!(notes().await, "1 4");
    });
}

#[test]
fn a_shard_that_was_split_while_the_store_was_away_stores_its_last_log_even_from_a_new_pod() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = new_shard(&pod, &[]).await;
        shard.back_up("first").await.unwrap();
        let location = Some(source(Target::Latest).location);
        shard.change(|record| record.backups.location = None);
        let moment = write(1).await;
        shard.fence();
        shard.kill().await;

        let (sharding, range, children) = (Sharding::default(), Default::default(), Default::default());
        let order =
            SplitOrder { serial: 1, step: SplitStep::Retire, data_set: String::new(), sharding, range, children };
        let split = Split { order, stage: SplitStage::Done, checked_for: 1, targets: Default::default() };
        shard.change(|record| (record.split, record.backups.location) = (Some(Box::new(split)), location));
        shard.start_agent().await;
        shard.until(|report| report.position.is_some() && !report.status.backups.has_unstored_log).await;

        shard.restore(Target::Time(moment)).await.unwrap();
        assert_eq!(notes().await, "1");
    });
}

#[test]
fn a_restore_in_place_reads_each_part_from_the_store_once() {
    in_pod(&["postgresql=18"], async |pod| {
        let ((mock, store), mut shard) = (Mock::start(None).await, new_shard(&pod, &[]).await);
        shard.store = store;
        shard.bootstrap(None).await.unwrap();
        TABLET.app("CREATE TABLE notes AS SELECT 1 AS id").await;
        shard.back_up("first").await.unwrap();
        write(2).await;
        shard.back_up("second").await.unwrap();
        write(3).await;
        shard.stop().await;

        let reads = || mock.count(|it| it.method == "GET" && it.key.contains("/data/"));
        let mut checked = 0;
        shard.restore_on_spare(Target::Latest, || checked = reads()).await.unwrap();
        assert_eq!((notes().await.as_str(), reads()), ("1 2 3", checked));
        assert!(!std::path::Path::new(protocol::pod_layout::VOLUME_DIRECTORY).join("spool").exists());
    });
}

#[test]
fn a_splits_child_restores_the_moments_before_its_first_backup_from_its_parents() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = new_shard(&pod, &[]).await;
        shard.back_up("parents").await.unwrap();
        write(1).await;
        shard.split();
        shard.promote().await;
        let moment = write(2).await;
        write(3).await;
        shard.check(Target::Time(Timestamp::now())).await.unwrap();

        let restored = shard.restore(Target::Latest).await.unwrap();
        assert!(restored.backup.ends_with("parents"));
        assert_eq!(notes().await, "1 2 3");
        shard.restore_branch_of(moment).await.unwrap();
        assert_eq!(notes().await, "1 2");
    });
}

#[test]
fn a_backup_of_another_major_version_is_refused_while_the_shard_serves() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = new_shard(&pod, &[]).await;
        shard.back_up("first").await.unwrap();
        let real = histories(&shard).await.remove(0).backups.remove(0).manifest;
        let store = async |name: &str, manifest: &Manifest, fields: serde_json::Value| {
            let mut manifest = protocol::json(manifest);
            api::merge(&mut manifest, &fields);
            shard.branch().create_json(&format!("backups/{name}.json"), &manifest).await.unwrap();
        };
        store("described", &real, serde_json::json!({"version": [17, 6], "image": "postgres:17.6"})).await;

        // The first release did not note the version.
        let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(3);
        tar.append_data(&mut header, "PG_VERSION", &b"16\n"[..]).unwrap();
        let stream = stream::upload(&shard.branch(), "old".into(), &tar.into_inner().unwrap()[..], |_| ()).await;
        store(
            "bare",
            &Manifest { stream: stream.unwrap(), size_of_files: None, ..real.clone() },
            serde_json::json!({"version": null, "image": null}),
        )
        .await;

        for (name, advice) in [("described", "image postgres:17.6"), ("bare", "an image of version 16")] {
            let refusal = shard.check(Target::Backup(name.into())).await.unwrap_err();
            assert!(refusal.message.contains(advice), "{refusal}");
        }
        shard.check(Target::Backup("first".into())).await.unwrap();
    });
}

#[test]
fn verification_condemns_a_backup_with_damaged_rows_and_not_one_that_needs_a_missing_library() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = new_shard(&pod, &[]).await;
        let lose_library = "CREATE EXTENSION hstore; CREATE TABLE tags AS SELECT 'a=>b'::hstore;
            UPDATE pg_proc SET probin = '$libdir/absent' WHERE proname = 'hstore_out'";
        TABLET.admin("app", lose_library).await;
        shard.back_up("whole").await.unwrap();
        let lose_values = "CREATE TABLE texts AS SELECT string_agg(md5(n::text), '') FROM generate_series(1, 999) n;
            UPDATE pg_class SET relkind = 'r' WHERE relname = 'pg_toast_' || 'texts'::regclass::oid;
            DO $$ BEGIN EXECUTE 'DELETE FROM pg_toast.pg_toast_' || 'texts'::regclass::oid; END $$;
            UPDATE pg_class SET relkind = 't' WHERE relname = 'pg_toast_' || 'texts'::regclass::oid";
        TABLET.admin("app", lose_values).await;
        shard.back_up("damaged").await.unwrap();

        for (name, cause) in [("whole", "absent"), ("damaged", "public.texts")] {
            let origin =
                Origin { requested: Some(source(Target::Backup(name.into()))), verifies: true, ..Origin::default() };
            let failure = shard.bootstrap(Some(origin)).await.unwrap_err();
            assert!(failure.message.contains(cause), "{failure}");
            let backups = histories(&shard).await.remove(0).backups;
            let backup = backups.iter().find(|backup| backup.manifest.name.ends_with(name)).unwrap();
            assert_eq!(backup.has_failed(), name == "damaged", "{name}");
        }
    });
}

#[test]
fn the_awkward_database_behaves_alike_after_a_restore_to_the_latest_data_and_to_a_moment_and_in_a_clone() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = new_shard(&pod, &[]).await;
        TABLET.app("DROP TABLE notes").await;
        // The database comes from the log in the first two restores, and from a backup in the clone.
        shard.back_up("empty").await.unwrap();
        pod.load(TABLET, &[Part::Objects, Part::Publications, Part::Subscription, Part::EventTriggers]).await;
        let (loaded, moment) = (TABLET.describe("app").await, Timestamp::now());
        TABLET.admin("app", "DROP SCHEMA vault CASCADE; ALTER ROLE analyst NOLOGIN").await;
        let latest = TABLET.describe("app").await;
        shard.stop().await;

        shard.restore(Target::Latest).await.unwrap();
        latest.assert_same(&TABLET.describe("app").await);
        shard.restore(Target::Time(moment)).await.unwrap();
        loaded.assert_same(&TABLET.describe("app").await);
        let slot = "SELECT subslotname FROM pg_subscription";
        assert_eq!(TABLET.admin("app", slot).await, "rates");

        shard.back_up("later").await.unwrap();
        shard.clone_as("staging").await.unwrap();
        loaded.assert_same_except(&TABLET.describe("app").await, |found| found.subject.contains("subscription"));
        assert_eq!(TABLET.admin("app", slot).await, "", "a clone must not take the original's slot");
    });
}

/// `use_application` migrates the database and writes to it, and has to work on the restored one too.
async fn restores_and_clones(pod: &Pod, use_application: impl AsyncFn()) {
    let mut shard = new_shard(pod, &[]).await;
    shard.back_up("empty").await.unwrap();
    use_application().await;
    let (before, moment) = (TABLET.describe("app").await, Timestamp::now());
    TABLET.admin("app", "DROP SCHEMA public CASCADE").await;
    shard.stop().await;

    shard.restore(Target::Time(moment)).await.unwrap();
    before.assert_same(&TABLET.describe("app").await);
    shard.back_up("later").await.unwrap();
    shard.clone_as("staging").await.unwrap();
    before.assert_same(&TABLET.describe("app").await);
    use_application().await;
}

#[test]
#[ignore = "make test-all runs it"]
fn django_goes_on_after_a_restore_and_a_clone() {
    in_pod(&["postgresql=18", "django"], async |pod| {
        restores_and_clones(&pod, async || pod.use_django(TABLET).await).await
    });
}

#[test]
#[ignore = "make test-all runs it"]
fn airflow_goes_on_after_a_restore_and_a_clone() {
    in_pod(&["postgresql=18", "airflow"], async |pod| {
        restores_and_clones(&pod, async || pod.use_airflow(TABLET).await).await
    });
}

#[test]
fn a_login_that_may_not_delete_backs_up_and_restores_with_a_warning() {
    in_pod(&["postgresql=18"], async |pod| {
        pod.mount("postgres", &[], &Access::default());
        let (mut shard, (mock, store)) = (Shard::<Postgres>::new(&pod).await, Mock::start(None).await);
        mock.answer(|request| (request.method == "DELETE").then(|| error(403, "AccessDenied")));
        shard.store = store;
        shard.bootstrap(None).await.unwrap();
        shard.back_up("first").await.unwrap();
        shard.branch().create("data/abandoned/00000000.zst", "part".into()).await.unwrap();
        shard.change(|record| record.backups.ended += 1);

        let report = shard.until(|report| report.status.backups.prune_failure.is_some()).await.status.backups;
        assert!(report.prune_failure.unwrap().message.contains("AccessDenied"));
        assert_eq!((report.upkeep_failure, report.archive_failure), (None, None));
        assert!(report.inventory.unwrap().last.is_some());
        shard.restore(Target::Latest).await.unwrap();
    });
}
