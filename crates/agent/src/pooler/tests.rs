//! The agent with Debian's PgBouncers, in front of a real server.

use std::process::Command;

use api::pooler::rules;
use futures::future::join_all;
use protocol::ShardRecord;
use protocol::pod_layout::{AGENT_DIRECTORY, VOLUME_DIRECTORY};
use protocol::pooler::{LeaderStatus, POOL_SIZE};
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use super::*;
use crate::loopback::{PASSWORD, Pod, eventually, in_pod};

/// Both have one port, so the server takes IPv4 and leaves IPv6 to the pooler.
const SERVER: &str = "127.0.0.1";
const POOLER: &str = "::1";
const OLD: [&str; 2] = ["pgbouncer=1.18", "postgresql=18"];
const RECENT: [&str; 2] = ["pgbouncer=1.24", "postgresql=18"];

async fn connect(host: &str, user: &str) -> Option<Client> {
    let place = format!("host={host} user={user} password={PASSWORD} dbname=postgres");
    let (client, connection) = tokio_postgres::connect(&place, NoTls).await.ok()?;
    tokio::spawn(connection);
    Some(client)
}

async fn pooled(user: &str) -> Client {
    eventually(async || connect(POOLER, user).await).await
}

/// The first value of the answer.
async fn ask(client: &Client, sql: &str) -> String {
    let value = |message| if let SimpleQueryMessage::Row(row) = message { row.get(0).map(String::from) } else { None };
    client.simple_query(sql).await.unwrap().into_iter().find_map(value).unwrap_or_default()
}

/// Runs `test` with a session of the superuser's, while the agent keeps pools that have one connection at rest.
async fn with_pooler(
    pod: &Pod,
    users: &[&str],
    mut pooler_config: PoolerConfig,
    test: impl AsyncFnOnce(Client, Arc<Shared<SharedState>>),
) {
    let data = format!("{VOLUME_DIRECTORY}/data");
    pod.run(Command::new("initdb").args(["--no-sync", "--username=postgres", "--auth=trust", &data])).await.unwrap();
    fs::write(format!("{data}/pg_hba.conf"), "host all postgres all trust\nhost all all all md5\n").unwrap();
    let _server =
        pod.processes.spawn(Command::new("postgres").args(["-D", &data, "-k", AGENT_DIRECTORY, "-h", SERVER]), true);
    let admin = eventually(async || connect(SERVER, "postgres").await).await;
    for user in users {
        ask(&admin, &format!("CREATE ROLE {user} LOGIN PASSWORD '{PASSWORD}'")).await;
        pooler_config.passwords.insert((*user).into(), PASSWORD.into());
        pooler_config.rules.extend(rules::lines(&pooler_config.hba, user, None));
    }
    pooler_config.config.insert(POOL_SIZE.into(), "1".into());
    fs::write(Path::new(CREDENTIALS_DIRECTORY).join(POOLER_CONFIG_KEY), protocol::json(&pooler_config).to_string())
        .unwrap();

    let (name, address) = (String::from("db-pooler-0"), String::from(POOLER));
    let mut state = PoolerState::new(&name, Duration::ZERO);
    state.on_record(ShardRecord::default(), false);
    let options =
        Options { name, address, pod_uid: "uid".into(), namespace: "test".into(), shard: "db".into(), grace_period: 0 };
    let supervisor = Supervisor::new(&options, state, pod.processes.clone());
    let shared = supervisor.shared.clone();
    let leader = async {
        loop {
            let leader_status = LeaderStatus { name: "db-0".into(), leading: true, ..LeaderStatus::default() };
            let problem = shared.with(|it, now| {
                it.caller.state.on_leader_status("db-0", SERVER, Some(leader_status), now);
                it.report.problem.clone().or(it.report.rejected.clone())
            });
            assert_eq!(problem, None);
            tokio::time::sleep(TICK).await;
        }
    };
    tokio::select! {
        () = supervisor.run() => panic!("the agent has ended"),
        () = leader => {}
        () = test(admin, shared.clone()) => {}
    }
}

#[test]
fn nothing_passes_from_one_client_to_the_next() {
    in_pod(&OLD, async |pod| {
        with_pooler(&pod, &["app"], PoolerConfig::default(), async |_, _| {
            let leavings =
                "SET my.tenant = 'acme'; CREATE TEMPORARY TABLE cart (); SELECT pg_advisory_lock(1); LISTEN news";
            let (first, next) = (pooled("app").await, pooled("app").await);
            let backend = ask(&first, &format!("SELECT pg_backend_pid(); {leavings}")).await;
            let found = "SELECT concat(pg_backend_pid(), current_setting('my.tenant', true), to_regclass('cart'),
                (SELECT mode FROM pg_locks WHERE locktype = 'advisory'), (SELECT pg_listening_channels()))";
            assert_eq!(ask(&next, found).await, backend);
        })
        .await;
    });
}

#[test]
fn prepared_statements_outlast_transactions_and_a_new_client_sees_a_new_column() {
    in_pod(&RECENT, async |pod| {
        with_pooler(&pod, &["app"], PoolerConfig::default(), async |admin, _| {
            ask(&admin, "CREATE TABLE items AS SELECT 1 AS id; GRANT SELECT ON items TO app").await;
            let old = pooled("app").await;
            let statement = old.prepare("SELECT * FROM items").await.unwrap();
            for _ in 0..2 {
                assert_eq!(old.query_one(&statement, &[]).await.unwrap().len(), 1);
            }
            ask(&admin, "ALTER TABLE items ADD COLUMN name text").await;
            assert_eq!(pooled("app").await.query_one("SELECT * FROM items", &[]).await.unwrap().len(), 2);
        })
        .await;
    });
}

#[test]
fn a_busy_user_gets_the_connections_that_others_have_ceased_to_use() {
    in_pod(&OLD, async |pod| {
        with_pooler(
            &pod,
            &["early", "late"],
            PoolerConfig { connections: Some(6), ..PoolerConfig::default() },
            async |admin, _| {
                for user in ["early", "late"] {
                    ask(&admin, "SELECT pg_advisory_lock(1)").await;
                    let clients = join_all((0..10).map(|_| pooled(user))).await;
                    let queries =
                        join_all(clients.iter().map(|client| ask(client, "SELECT pg_advisory_xact_lock_shared(1)")));
                    let release = async {
                        let waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted";
                        eventually(async || (ask(&admin, waiting).await == "6").then_some(())).await;
                        ask(&admin, "SELECT pg_advisory_unlock(1)").await
                    };
                    tokio::join!(queries, release);
                }
                eventually(async || {
                    (ask(&admin, "SELECT count(*) FROM pg_stat_activity WHERE usename IN ('early', 'late')").await
                        == "6")
                        .then_some(())
                })
                .await;
            },
        )
        .await;
    });
}

#[test]
fn logins_that_only_the_server_knows_work_under_the_host_rules() {
    in_pod(&OLD, async |pod| {
        let hba = vec!["host all barred all reject".into(), "host all all all md5".into()];
        with_pooler(&pod, &["app"], PoolerConfig { hba, ..PoolerConfig::default() }, async |admin, shared| {
            for (user, hash) in [("imported", "scram-sha-256"), ("legacy", "md5"), ("barred", "md5")] {
                ask(
                    &admin,
                    &format!("SET password_encryption = '{hash}'; CREATE ROLE {user} LOGIN PASSWORD '{PASSWORD}'"),
                )
                .await;
            }
            let verifiers =
                ask(&admin, "SELECT json_object_agg(rolname, rolpassword) FROM pg_authid WHERE rolpassword <> ''")
                    .await;
            shared.with(|it, _| it.verifiers = serde_json::from_str(&verifiers).unwrap());
            for user in ["imported", "legacy"] {
                assert_eq!(ask(&pooled(user).await, "SELECT current_user").await, user);
            }
            assert!(connect(POOLER, "barred").await.is_none());

            shared.with(|it, _| it.verifiers.clear());
            eventually(async || connect(POOLER, "imported").await.is_none().then_some(())).await;
        })
        .await;
    });
}
