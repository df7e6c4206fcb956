//! Incremental backups of real servers.

use std::os::unix::fs::FileExt;

use agent::backup::loopback::Shard;
use protocol::backup::Target;
use protocol::pod_layout::VOLUME_DIRECTORY;

use super::tests::{TABLET, histories, new_shard, notes, write};
use crate::postgres::Postgres;
use crate::postgres::loopback::in_pod;

/// `{t}` stands for one of a few tables, and `{n}` for a number. Some fail, for want of their table.
const STEPS: [&str; 16] = [
    "CREATE TABLE {t} (id serial PRIMARY KEY, body text) WITH (fillfactor = 50)",
    "INSERT INTO {t} (body) SELECT repeat(md5(n::text), n % 9) FROM generate_series(1, 200 * {n}) n",
    "INSERT INTO {t} (body) SELECT string_agg(md5(n::text), '') FROM generate_series(1, 99 * {n}) n",
    "UPDATE {t} SET body = '{n}' WHERE id % 97 = {n}",
    "DELETE FROM {t} WHERE id % 89 = {n}",
    "DELETE FROM {t} WHERE id > 100 * {n}",
    "VACUUM {t}",
    "VACUUM FREEZE",
    "VACUUM FULL {t}",
    "CREATE INDEX ON {t} USING hash (body)",
    "TRUNCATE {t}; INSERT INTO {t} (body) VALUES ('{n}')",
    "ALTER TABLE {t} SET UNLOGGED; ALTER TABLE {t} SET LOGGED",
    "ALTER TABLE {t} SET TABLESPACE cold",
    "CREATE DATABASE {t} TEMPLATE template0",
    "DROP DATABASE {t}",
    "CHECKPOINT",
];
const TABLES: [&str; 2] = ["one", "two"];

/// The rows, by the heap and by an index, and whether the visibility map and the indexes agree with the heap.
async fn content() -> String {
    let mut content = TABLET.admin("app", "SELECT string_agg(datname, ' ' ORDER BY datname) FROM pg_database").await;
    for table in TABLES {
        let rows = format!(
            "SET enable_seqscan = off; SELECT (SELECT md5(string_agg(t::text, '' ORDER BY id)) FROM {table} t),
                (SELECT sum(id) FROM {table} WHERE id > 0), (SELECT count(*) FROM pg_check_visible('{table}')),
                (SELECT count(*) FROM pg_check_frozen('{table}')), bt_index_check('{table}_pkey', true)"
        );
        content += &TABLET.admin("app", &rows).await;
    }
    content
}

async fn bases(shard: &Shard<Postgres>) -> Vec<bool> {
    histories(shard).await.pop().unwrap().backups.iter().map(|backup| backup.manifest.base.is_some()).collect()
}

async fn change(random: &mut fastrand::Rng) {
    for _ in 0..12 {
        let step = random.choice(&STEPS[1..]).unwrap().replace("{t}", random.choice(TABLES).unwrap());
        let step = step.replace("{n}", &random.u8(1..30).to_string());
        let exists = TABLET.admin("app", "SELECT string_agg(datname, ' ') FROM pg_database").await;
        let database = step.split_once("DATABASE ").map(|(_, rest)| &rest[..3]);
        if database.is_none_or(|name| exists.contains(name) == step.starts_with("DROP")) {
            TABLET.admin("app", &step).await;
        }
    }
}

fn restores_a_seeded_history(package: &str, seed: u64, rounds: usize, restores: usize) {
    in_pod(&[package], async |pod| {
        let mut shard =
            new_shard(&pod, &[("wal_compression", if seed.is_multiple_of(2) { "on" } else { "off" })]).await;
        let (mut random, mut moments) = (fastrand::Rng::with_seed(seed), Vec::new());
        std::fs::create_dir(format!("{VOLUME_DIRECTORY}/cold")).unwrap();
        TABLET.admin("app", &format!("CREATE TABLESPACE cold LOCATION '{VOLUME_DIRECTORY}/cold'")).await;
        TABLET
            .admin(
                "app",
                "CREATE EXTENSION amcheck; CREATE EXTENSION pg_visibility; CREATE UNLOGGED TABLE scratch AS SELECT",
            )
            .await;
        for table in TABLES {
            TABLET.admin("app", &STEPS[..2].join(";").replace("{t}", table).replace("{n}", "50")).await;
        }
        for round in 0..rounds {
            shard.back_up(&round.to_string()).await.unwrap();
            moments.push((jiff::Timestamp::now(), content().await));
            change(&mut random).await;
            if round % 3 == 1 {
                shard.fence();
                shard.promote().await;
            }
        }
        shard.check(Target::Latest).await.unwrap();
        assert_eq!(bases(&shard).await, Vec::from_iter((0..rounds).map(|round| round > 0)));
        shard.split();
        shard.promote().await;
        change(&mut random).await;
        let last = [(jiff::Timestamp::now(), content().await)];
        shard.check(Target::Time(last[0].0)).await.unwrap();
        for (moment, expected) in random.choose_multiple(moments, restores - 1).into_iter().chain(last) {
            assert_eq!(shard.restore_branch_of(moment).await.unwrap().time, moment);
            assert_eq!(content().await, expected, "seed {seed}");
        }
    });
}

#[test]
fn a_seeded_history_restores_from_incremental_backups_to_what_the_database_held() {
    restores_a_seeded_history("postgresql=18", 2, 5, 2);
}

#[test]
fn the_oldest_version_restores_a_seeded_history_too() {
    restores_a_seeded_history("postgresql=14", 4, 3, 1);
}

#[test]
#[ignore = "make test-all runs it"]
fn version_15_restores_a_longer_history() {
    restores_a_seeded_history("postgresql=15", 6, 12, 5);
}

#[test]
#[ignore = "make test-all runs it"]
fn version_16_restores_a_longer_history() {
    restores_a_seeded_history("postgresql=16", 7, 12, 5);
}

#[test]
#[ignore = "make test-all runs it"]
fn version_17_restores_a_longer_history() {
    restores_a_seeded_history("postgresql=17", 8, 12, 5);
}

#[test]
fn an_incremental_backup_stores_what_changed_and_any_doubt_makes_it_a_full_one() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = new_shard(&pod, &[]).await;
        shard.back_up("first").await.unwrap();
        write(1).await;
        shard.back_up("second").await.unwrap();
        let backups = histories(&shard).await.remove(0).backups;
        assert!(backups[1].manifest.stream.size * 20 < backups[0].manifest.stream.size);
        // An agent of version 0.1.0 lists this directory.
        assert_eq!(shard.branch().below("backups").children().await.unwrap().1.len(), 1);

        for lost in ["changes", "incremental/data", "indexes"] {
            write(2).await;
            shard.check(Target::Latest).await.unwrap();
            shard.branch().below(lost).remove_where(|_| true).await.unwrap();
            shard.back_up(&format!("without-{}", lost.replace('/', "-"))).await.unwrap();
            shard.back_up(&format!("after-{}", lost.replace('/', "-"))).await.unwrap();
        }
        assert_eq!(bases(&shard).await, [false, true].repeat(4));
        shard.restore(Target::Latest).await.unwrap();
        assert_eq!(notes().await, "1 2 2 2");
    });
}

#[test]
fn a_page_with_a_wrong_checksum_fails_the_backup() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = new_shard(&pod, &[]).await;
        write(1).await;
        let path = TABLET.admin("app", "CHECKPOINT; SELECT pg_relation_filepath('notes')").await;
        let file = std::fs::File::options().write(true).open(format!("{VOLUME_DIRECTORY}/data/{path}")).unwrap();
        file.write_all_at(b"noise", 4000).unwrap();
        let failure = shard.back_up("first").await.unwrap_err().message;
        assert!(failure.contains(&format!("{path}: block 0 has a wrong checksum")), "{failure}");
    });
}

#[test]
fn tablespaces_restore_whether_they_lie_in_the_data_directory_or_were_made_after_the_backup() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = new_shard(&pod, &[]).await;
        for (name, path) in [("inside", "data/inside"), ("later", "later")] {
            std::fs::create_dir(format!("{VOLUME_DIRECTORY}/{path}")).unwrap();
            TABLET.admin("app", &format!("CREATE TABLESPACE {name} LOCATION '{VOLUME_DIRECTORY}/{path}'")).await;
            TABLET.admin("app", &format!("CREATE TABLE {name} TABLESPACE {name} AS SELECT 1 AS one")).await;
            if name == "inside" {
                shard.back_up("first").await.unwrap();
            }
        }
        shard.check(Target::Latest).await.unwrap();
        std::fs::remove_dir_all(format!("{VOLUME_DIRECTORY}/later")).unwrap();
        shard.restore(Target::Latest).await.unwrap();
        assert_eq!(TABLET.admin("app", "SELECT inside.one + later.one FROM inside, later").await, "2");
    });
}

#[test]
fn a_backup_during_which_a_database_is_moved_fails_and_the_next_one_restores() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = new_shard(&pod, &[]).await;
        std::fs::create_dir(format!("{VOLUME_DIRECTORY}/cold")).unwrap();
        TABLET.admin("app", &format!("CREATE TABLESPACE cold LOCATION '{VOLUME_DIRECTORY}/cold'")).await;
        TABLET.admin("app", "CREATE DATABASE moved").await;
        let wait_for_the_move = "ALTER FUNCTION pg_backup_stop RENAME TO really_stop;
            CREATE FUNCTION public.pg_backup_stop(bool, OUT labelfile text) LANGUAGE plpgsql AS $$ BEGIN
                WHILE (SELECT dattablespace = 1663 FROM pg_database WHERE datname = 'moved') LOOP
                    PERFORM pg_sleep(0.05);
                END LOOP;
                labelfile := (really_stop(false)).labelfile;
            END $$;
            ALTER FUNCTION public.pg_backup_stop SET SCHEMA pg_catalog";
        TABLET.admin("postgres", &format!("SET allow_system_table_mods = on; {wait_for_the_move}")).await;
        let moving = async {
            while TABLET.admin("app", "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'").await == "0"
            {
            }
            TABLET.admin("app", "ALTER DATABASE moved SET TABLESPACE cold").await
        };
        let failure = tokio::join!(shard.back_up("first"), moving).0.unwrap_err().message;
        assert!(failure.contains("a database was moved"), "{failure}");
        shard.back_up("second").await.unwrap();
        shard.restore(Target::Latest).await.unwrap();
        assert_eq!(TABLET.admin("moved", "SELECT 1").await, "1");
    });
}
