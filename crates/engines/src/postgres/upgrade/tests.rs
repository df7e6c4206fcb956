//! Upgrades of a plain server's data, which stands in for the shard's leader.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use agent::Result;
use agent::catalog::Catalog;
use agent::driver::Driver;
use agent::driver::replicate::Replicate;
use agent::tablet::DriverInputs;
use protocol::access::Access;
use protocol::pod_layout::{AGENT_DIRECTORY, OLD_PROGRAMS, VOLUME_DIRECTORY};
use protocol::{Quorum, ReplicationInfo};

use crate::postgres::Postgres;
use crate::postgres::loopback::databases::Part;
use crate::postgres::loopback::{Pod, Server, eventually, in_pod};

/// Tablets know their peers by address alone, so the leader gets a socket directory with the usual port's name in it.
const LEADER: &str = "/.shardwright/leader";
const CONFIG: [(&str, &str); 2] = [("wal_level", "logical"), ("max_prepared_transactions", "2")];

pub async fn leader(pod: &Pod, major: u32) -> Server {
    let leader = pod.server(major, 5433, &[], &CONFIG).await;
    leader.create_app().await;
    stand_in_for_leader(major);
    leader
}

/// For the server on port 5433.
pub fn stand_in_for_leader(major: u32) {
    fs::create_dir(LEADER).unwrap();
    symlink(format!("{AGENT_DIRECTORY}/.s.PGSQL.5433"), format!("{LEADER}/.s.PGSQL.5432")).unwrap();
    symlink(format!("/programs/postgresql-{major}/bin"), format!("{OLD_PROGRAMS}{major}")).unwrap();
}

/// A tablet with a fresh copy of the leader's data, for which writes have stopped.
pub async fn copy(pod: &Pod) -> Postgres {
    pod.mount("postgres", &CONFIG, &Access::default());
    let mut tablet: Postgres = pod.driver().await;
    tablet.context.volume.prepare().unwrap();
    tablet.context.volume.discard().await.unwrap();
    tablet.context.driver_inputs = DriverInputs {
        is_upgrade_replica: true,
        is_copy: true,
        is_cutting_over: true,
        last_leader: Some(LEADER.into()),
        ..DriverInputs::default()
    };
    tablet.clone_from(LEADER, 1).await.unwrap();
    tablet.start(false).await.unwrap();
    tablet
}

/// Converts the copy to version 18, which then leads.
pub async fn upgrade(mut tablet: Postgres) -> Result<Postgres> {
    if let Err(error) = tablet.convert(18).await {
        tablet.stop().await?;
        return Err(error);
    }
    tablet.context.driver_inputs = DriverInputs::default();
    tablet.lead().await.map(|()| tablet)
}

async fn assert_upgrade_changes_nothing(pod: &Pod, leader: Server) {
    let before = leader.describe("app").await;
    let _tablet = upgrade(copy(pod).await).await.unwrap();
    before.assert_same(&Server::TABLET.describe("app").await);
}

#[track_caller]
fn assert_held(result: Result<Postgres>, words: &[&str]) {
    let why = result.err().expect("the upgrade was not held").to_string();
    assert!(words.iter().all(|word| why.contains(word)), "{why}");
}

/// Has the leader subscribe to table `t` of a new server, and receive the row 1.
async fn subscribe(pod: &Pod, leader: Server) -> Server {
    let publisher = pod.server(18, 5434, &[], &CONFIG).await;
    publisher.admin("postgres", "CREATE TABLE t AS SELECT 1 n; CREATE PUBLICATION p FOR TABLE t").await;
    leader.app("CREATE TABLE t (n int)").await;
    let uri = publisher.uri("postgres", "postgres");
    leader.admin("app", &format!("CREATE SUBSCRIPTION feed CONNECTION '{uri}' PUBLICATION p")).await;
    let is_ready = "SELECT srsubstate FROM pg_subscription_rel";
    eventually(async || {
        // The last step of the first copy waits for the publisher to write.
        publisher.admin("postgres", "SELECT pg_logical_emit_message(true, 'test', '')").await;
        (leader.admin("app", is_ready).await == "r").then_some(())
    })
    .await;
    publisher
}

#[test]
fn an_upgrade_from_14_is_held_by_all_that_it_would_lose_or_fail_at_and_then_changes_nothing() {
    in_pod(&["postgresql=18", "postgresql=14"], async |pod| {
        let leader = leader(&pod, 14).await;
        pod.load(leader, &[Part::Objects, Part::Publications, Part::Unlogged, Part::UpgradeObstacles]).await;
        subscribe(&pod, leader).await;
        for statement in [
            "CREATE DOMAIN callback AS regproc[]; CREATE TABLE hooks (f callback)",
            "CREATE EXTENSION adminpack; SELECT pg_replication_origin_create('replicator')",
            "SELECT pg_create_logical_replication_slot('changes', 'pgoutput')",
            "SELECT pg_create_physical_replication_slot('barman'), pg_create_physical_replication_slot('shardwright_db_1')",
            "CREATE DATABASE shut ALLOW_CONNECTIONS false",
            "BEGIN; PREPARE TRANSACTION 'order 5'",
        ] {
            leader.admin("app", statement).await;
        }
        let names = [
            "(public.carts in app)",
            "(public.callbacks.routine in app, public.hooks.f in app, public.search_languages.configuration in app)",
            "(feed in app)",
            "(adminpack)",
            "('replicator')",
            "(barman, changes)",
            "(shut)",
            "('order 5' in app)",
        ];
        assert_held(upgrade(copy(&pod).await).await, &names);

        for advice in [
            "ROLLBACK PREPARED 'order 5'",
            "ALTER TABLE carts SET LOGGED; ALTER TABLE hooks ALTER f TYPE text; DROP EXTENSION adminpack",
            "ALTER TABLE callbacks ALTER routine TYPE text; ALTER TABLE search_languages ALTER configuration TYPE text",
            "DROP SUBSCRIPTION feed",
            "SELECT pg_replication_origin_drop('replicator'), pg_drop_replication_slot('changes'), pg_drop_replication_slot('barman')",
            "ALTER DATABASE shut ALLOW_CONNECTIONS true",
        ] {
            leader.admin("app", advice).await;
        }
        pod.load(leader, &[Part::EventTriggers]).await;
        assert_upgrade_changes_nothing(&pod, leader).await;
    });
}

#[test]
fn a_tablespace_outside_the_volume_holds_an_upgrade() {
    in_pod(&["postgresql=18", "postgresql=17"], async |pod| {
        let leader = leader(&pod, 17).await;
        let mut tablet = copy(&pod).await;
        tablet.follow(LEADER, 1).await.unwrap();
        // Made after the copy, since both servers have one file system here.
        let directory = leader.data().with_extension("tablespace");
        pod.run(Command::new("mkdir").arg(&directory)).await.unwrap();
        leader.admin("app", &format!("CREATE TABLESPACE cold LOCATION '{}'", directory.display())).await;
        let has_it = "SELECT count(*) FROM pg_tablespace WHERE spcname = 'cold'";
        eventually(async || (Server::TABLET.app(has_it).await == "1").then_some(())).await;
        assert_held(upgrade(tablet).await, &["outside the volume (cold)"]);
    });
}

#[test]
fn a_failed_conversion_leaves_nothing_on_the_volume_once_the_tablet_clones_again() {
    in_pod(&["postgresql=18", "postgresql=17"], async |pod| {
        leader(&pod, 17).await;
        let draft = Path::new(VOLUME_DIRECTORY).join(super::DRAFT);
        fs::create_dir_all(draft.join("base")).unwrap();
        let _tablet = copy(&pod).await;
        assert!(!draft.exists());
    });
}

#[test]
fn an_awkward_database_comes_through_an_upgrade_from_17_unchanged() {
    in_pod(&["postgresql=18", "postgresql=17"], async |pod| {
        let leader = leader(&pod, 17).await;
        pod.load(leader, &[Part::Objects, Part::Publications, Part::Subscription, Part::EventTriggers]).await;
        let at_login = "CREATE FUNCTION greet() RETURNS event_trigger LANGUAGE plpgsql AS $$
                BEGIN IF current_setting('application_name') <> '' THEN RAISE 'no programs'; END IF; END $$;
            CREATE EVENT TRIGGER greet ON login EXECUTE FUNCTION greet(); ALTER EVENT TRIGGER greet ENABLE ALWAYS";
        leader.admin("app", at_login).await;
        assert_upgrade_changes_nothing(&pod, leader).await;
    });
}

#[test]
fn a_follower_keeps_its_own_tables_and_acknowledges_the_new_versions_first_commit() {
    in_pod(&["postgresql=18", "postgresql=17"], async |pod| {
        let leader = leader(&pod, 17).await;
        pod.load(leader, &[Part::Objects]).await;
        leader.app("CREATE TABLE big AS SELECT n, repeat('x', 1000) FROM generate_series(1, 100000) n").await;
        leader.admin("app", "SELECT pg_create_logical_replication_slot('changes', 'test_decoding')").await;
        let (before, data) = (leader.describe("app").await, Path::new(VOLUME_DIRECTORY).join("data"));
        // One pod has one volume, so the two tablets take turns.
        let (own_copy, converted) = (data.with_file_name("own-copy"), Server { port: 5435 });
        let mut follower = copy(&pod).await;
        follower.stop().await.unwrap();
        pod.run(Command::new("cp").arg("-aT").args([&data, &own_copy])).await.unwrap();
        drop(follower);
        let mut tablet = copy(&pod).await;
        tablet.convert(18).await.unwrap();
        pod.run(Command::new("cp").arg("-aT").args([&data, &converted.data()])).await.unwrap();
        tablet.context.volume.replace_data_with(own_copy).await.unwrap();

        let inodes = async || pod.run(Command::new("find").arg(&data).args(["-size", "+50M", "-printf", "%i"])).await;
        let table = inodes().await.unwrap();
        tablet.start(false).await.unwrap();
        tablet.link(Catalog::of(converted.data())).await.unwrap();
        assert!(!table.is_empty() && inodes().await.unwrap() == table);

        // If the converter is lost now, this tablet leads in its place, with the users' slots.
        let (linked, slots) =
            (data.with_file_name("linked"), "SELECT slot_name FROM pg_replication_slots WHERE plugin > ''");
        pod.run(Command::new("cp").arg("-aT").args([&data, &linked])).await.unwrap();
        tablet.context.driver_inputs = DriverInputs::default();
        tablet.lead().await.unwrap();
        assert_eq!(Server::TABLET.admin("app", slots).await, "changes");
        Server::TABLET.admin("app", "SELECT pg_logical_slot_get_changes('changes', NULL, NULL)").await;
        tablet.stop().await.unwrap();
        tablet.context.volume.replace_data_with(linked).await.unwrap();

        fs::write(converted.data().join("pg_hba.conf"), "local replication all trust\nhost all all all trust").unwrap();
        let config = [("synchronous_standby_names", "*"), ("wal_level", "logical"), ("max_prepared_transactions", "2")];
        pod.start_server(18, converted, &config).await;
        let socket = format!("{LEADER}/.s.PGSQL.5432");
        fs::remove_file(&socket).unwrap();
        symlink(format!("{AGENT_DIRECTORY}/.s.PGSQL.5435"), socket).unwrap();
        tablet.start_following(LEADER, 2).await.unwrap();
        assert_eq!(Server::TABLET.admin("app", slots).await, "");
        converted.app("SET synchronous_commit = remote_apply; DELETE FROM big WHERE n > 10").await;
        converted.app("VACUUM big").await;
        assert_eq!(Server::TABLET.app("SELECT count(*) FROM big").await, "10");
        converted.app("SET synchronous_commit = remote_apply; INSERT INTO big SELECT n, repeat('x', 1000) FROM generate_series(11, 100000) n").await;
        tablet.read_final_position().await.unwrap();
        tablet.promote(3, &Quorum::default(), false).await.unwrap();
        before.assert_same(&Server::TABLET.describe("app").await);
    });
}

#[test]
#[ignore = "installs Django and Airflow"]
fn djangos_and_airflows_databases_come_through_an_upgrade_unchanged() {
    in_pod(&["postgresql=18", "postgresql=14", "django", "airflow"], async |pod| {
        let leader = leader(&pod, 14).await;
        pod.use_django(leader).await;
        pod.use_airflow(leader).await;
        assert_upgrade_changes_nothing(&pod, leader).await;
    });
}

#[test]
fn subscriptions_slots_and_settings_go_on_from_17_and_no_change_is_lost_or_repeated() {
    in_pod(&["postgresql=18", "postgresql=17"], async |pod| {
        let leader = leader(&pod, 17).await;
        let publisher = subscribe(&pod, leader).await;
        let slots = "SELECT pg_create_logical_replication_slot('follows', 'test_decoding', false, true, true),
            pg_create_logical_replication_slot('stays', 'test_decoding')";
        leader.admin("app", slots).await;
        publisher.admin("postgres", "INSERT INTO t VALUES (2)").await;
        eventually(async || (leader.app("SELECT max(n) FROM t").await == "2").then_some(())).await;
        // A subscription commits asynchronously, and only what is flushed is decoded.
        leader.admin("app", "CHECKPOINT; SELECT pg_logical_slot_get_changes('stays', NULL, NULL)").await;
        assert_held(upgrade(copy(&pod).await).await, &["could not deliver (follows)"]);

        let mut tablet = copy(&pod).await;
        (tablet.upstream, tablet.context.driver_inputs.is_cutting_over) = (Some(ReplicationInfo::default()), false);
        assert_held(upgrade(tablet).await, &["(subscription feed, slot follows, slot stays); restart the tablets"]);

        let lagging = fs::read(leader.data().join("pg_replslot/follows/state")).unwrap();
        leader.admin("app", "SELECT pg_logical_slot_get_changes('follows', NULL, NULL)").await;
        let own_settings = "timezone = 'Asia/Tokyo'\n";
        fs::write(leader.data().join("postgresql.conf"), own_settings).unwrap();
        let tablet = copy(&pod).await;
        // A follower has its own copy of a failover slot, which lags behind the leader's.
        let own_copy = tablet.context.volume.data().join("pg_replslot/follows");
        fs::create_dir(&own_copy).unwrap();
        fs::write(own_copy.join("state"), lagging).unwrap();
        // As a leader that has stopped, it runs no subscription.
        leader.admin("app", "ALTER SUBSCRIPTION feed DISABLE").await;
        let is_idle = "SELECT bool_or(active) FROM pg_replication_slots";
        eventually(async || (publisher.admin("postgres", is_idle).await == "f").then_some(())).await;
        publisher.admin("postgres", "INSERT INTO t VALUES (3)").await;
        let _tablet = upgrade(tablet).await.unwrap();

        eventually(async || (Server::TABLET.app("SELECT max(n) FROM t").await == "3").then_some(())).await;
        assert_eq!(Server::TABLET.app("TABLE t ORDER BY 1; SHOW timezone").await, "1\n2\n3\nAsia/Tokyo");
        let changes = "CHECKPOINT; SELECT slot_name, two_phase, failover, data FROM pg_replication_slots,
            pg_logical_slot_peek_changes(slot_name, NULL, NULL) WHERE data ~ 'INSERT' ORDER BY 1";
        let row = "table public.t: INSERT: n[integer]:3";
        assert_eq!(Server::TABLET.admin("app", changes).await, format!("follows|t|t|{row}\nstays|f|f|{row}"));
    });
}

#[test]
#[ignore = "takes minutes"]
fn twenty_thousand_tables_are_upgraded_with_default_settings() {
    in_pod(&["postgresql=18", "postgresql=17"], async |pod| {
        let leader = leader(&pod, 17).await;
        let create =
            "DO $$ BEGIN FOR n IN 1..20000 LOOP EXECUTE format('CREATE TABLE t%s ()', n); COMMIT; END LOOP; END $$";
        leader.app(create).await;
        let _tablet = upgrade(copy(&pod).await).await.unwrap();
        assert_eq!(Server::TABLET.app("SELECT count(*) FROM pg_tables WHERE tableowner = 'app'").await, "20000");
    });
}

#[test]
fn a_table_that_cannot_be_analyzed_leaves_no_other_without_statistics() {
    in_pod(&["postgresql=14"], async |pod| {
        let tablet = pod.postgres(&[("autovacuum", "off")]).await;
        let schema = "CREATE FUNCTION inner_one(int) RETURNS int IMMUTABLE RETURN $1;
            CREATE FUNCTION unqualified(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN inner_one($1); END';
            CREATE FUNCTION broken(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN $1; END';
            CREATE TABLE a AS SELECT 1 n; CREATE INDEX ON a (broken(n));
            CREATE TABLE b AS SELECT 1 n; CREATE INDEX ON b (unqualified(n));
            CREATE OR REPLACE FUNCTION broken(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RAISE division_by_zero; END'";
        Server::TABLET.app(schema).await;
        super::analyze(&tablet.context.inputs.accounts.admin).await.unwrap();
        assert_eq!(Server::TABLET.app("SELECT tablename FROM pg_stats WHERE attname = 'n'").await, "b");
    });
}

#[test]
fn a_failure_is_told_with_the_file_that_it_points_to() {
    let printed = "Checking cluster versions   ok\nChecking for reg* types   fatal\n\nDrop these columns:\n    \
                   /v/pg_upgrade_output.d/1/reg.txt\nFailure, exiting\n";
    let why = super::explain(printed, |_| Some("In database: app\n  public.t.c\n".into()));
    assert_eq!(why.unwrap(), "Checking for reg* types fatal Drop these columns: [In database: app; public.t.c]");
}
