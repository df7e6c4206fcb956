//! Transactions across shards, with failures and beside each other.

use std::time::Duration;

use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::*;

const TRANSFER: &str =
    "UPDATE accounts SET balance = balance + CASE tenant_id WHEN 1 THEN -1 ELSE 1 END WHERE tenant_id IN (1, 2)";

async fn bank() -> Client {
    let client = Client::to(ROUTERS[0]).await;
    client.query(&format!("{SCHEMA}; INSERT INTO accounts VALUES (1, 100), (2, 100)")).await;
    client
}

async fn balances(client: &Client) -> Vec<i32> {
    client.query("SELECT balance FROM accounts").await.lines().map(|line| line.parse().unwrap()).collect()
}

/// Passes a connection on to a server until the router sends `text`. Then it breaks the connection, before the server
/// has got that or after it has answered.
async fn break_at(mut router: TcpStream, port: u16, text: &str, is_after: bool) -> std::io::Result<()> {
    let (mut server, mut buffers) = (TcpStream::connect(address(port)).await?, (vec![0; 1 << 16], vec![0; 1 << 16]));
    let mut is_last = false;
    loop {
        tokio::select! {
            read = router.read(&mut buffers.0) => {
                let sent = &buffers.0[..read?];
                is_last = sent.windows(text.len()).any(|it| it == text.as_bytes());
                if sent.is_empty() || (is_last && !is_after) {
                    return Ok(());
                }
                server.write_all(sent).await?;
            }
            read = server.read(&mut buffers.1) => match read? {
                read if read > 0 && !is_last => router.write_all(&buffers.1[..read]).await?,
                _ => return Ok(()),
            },
        }
    }
}

#[test]
fn a_transfer_is_whole_or_absent_whichever_step_of_its_commit_a_router_is_cut_off_at() {
    with_group(18, 2, async |group| {
        drop(bank().await);
        let (witness, mut expected) = (Client::to(ROUTERS[1]).await, 100);
        // The shard, the step, and whether the transfer stands if the break comes before that step or after it.
        let steps = [
            (0, "shardwright_router.decisions (gid) VALUES", [false, false]),
            (1, "PREPARE TRANSACTION", [false, false]),
            (0, "COMMIT\0", [false, true]),
            (1, "COMMIT PREPARED", [true, true]),
        ];
        for ((place, text, stands), is_after) in steps.into_iter().flat_map(|step| [(step, false), (step, true)]) {
            let (listener, port) = (TcpListener::bind(address(0)).await.unwrap(), SHARDS + place);
            let gate = group.routers[0].topology.known()[usize::from(place)].gate.clone();
            gate.pause();
            gate.resume(listener.local_addr().unwrap());
            let proxy = tokio::spawn(async move {
                while let Ok((router, _)) = listener.accept().await {
                    tokio::spawn(break_at(router, port, text, is_after));
                }
            });
            let outcome = Client::to(ROUTERS[0]).await.replies(TRANSFER).await;
            let stands = stands[usize::from(is_after)];
            assert!(stands || outcome.is_err(), "{text}: a transfer that is rolled back was acknowledged");
            expected -= i32::from(stands);
            // The read waits for the other router's recovery.
            assert_eq!(balances(&witness).await, [expected, 200 - expected], "{text}, {is_after}");
            assert_eq!(Client::to(SHARDS + 1).await.query("SELECT count(*) FROM pg_prepared_xacts").await, "0");
            proxy.abort();
            gate.pause();
            gate.resume(address(port));
        }
    });
}

#[test]
fn no_statement_and_no_repeatable_read_transaction_sees_half_of_a_transfer() {
    with_group(18, 2, async |_| {
        let (writer, is_done) = (bank().await, std::cell::Cell::new(false));
        let write = async {
            for _ in 0..300 {
                writer.query(TRANSFER).await;
            }
            is_done.set(true);
        };
        let one = |key| format!("SELECT balance FROM accounts WHERE tenant_id = {key}");
        let in_two = format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {}; {}; COMMIT", one(KEYS[0]), one(KEYS[1]));
        let read = async |sql: &str| {
            let (reader, mut seen) = (Client::to(ROUTERS[1]).await, BTreeSet::new());
            while !is_done.get() {
                let balances: Vec<i32> = reader.query(sql).await.lines().map(|line| line.parse().unwrap()).collect();
                assert_eq!(balances.iter().sum::<i32>(), 200, "{sql}");
                seen.insert(balances);
            }
            assert!(seen.len() > 20, "{}", seen.len());
        };
        tokio::join!(write, read("SELECT balance FROM accounts"), read(&in_two));
    });
}

#[test]
fn a_write_without_a_key_sees_no_half_of_a_transaction_and_follows_rows_that_others_update() {
    with_group(18, 2, async |_| {
        let (writer, other, first) = (bank().await, Client::to(ROUTERS[1]).await, Client::to(SHARDS).await);
        let blocker = Client::to(ROUTERS[1]).await;
        blocker.query("BEGIN; UPDATE accounts SET balance = 4 WHERE tenant_id = 1").await;
        let meanwhile = async {
            eventually(async || (first.query("SELECT 1 FROM pg_locks WHERE NOT granted").await == "1").then_some(()))
                .await;
            other.query("INSERT INTO accounts SELECT generate_series(3, 9), 0; UPDATE accounts SET balance = 5 WHERE tenant_id = 2").await;
            blocker.query("COMMIT").await;
        };
        let (deleted, ()) = tokio::join!(writer.query("DELETE FROM accounts RETURNING *"), meanwhile);
        assert_eq!(deleted, "1|4\n2|5");
    });
}

#[test]
fn a_deadlock_across_shards_and_routers_fails_one_of_its_transactions() {
    with_group(18, 2, async |_| {
        let clients = [bank().await, Client::to(ROUTERS[1]).await];
        let update =
            |place: usize| format!("UPDATE accounts SET balance = balance + 1 WHERE tenant_id = {}", KEYS[place]);
        for (place, client) in clients.iter().enumerate() {
            client.query(&format!("BEGIN; {}", update(place))).await;
        }
        let finish = async |place: usize| {
            let outcome = clients[place].replies(&update(1 - place)).await.err();
            clients[place].query("COMMIT").await;
            outcome
        };
        let errors: Vec<String> = join_all([finish(0), finish(1)]).await.into_iter().flatten().collect();
        assert_eq!((errors, balances(&clients[0]).await), (vec!["40P01".into()], vec![101, 101]));
    });
}

#[test]
fn a_migration_gives_way_to_a_transaction_that_a_single_server_would_let_finish() {
    with_group(18, 2, async |_| {
        let (application, migration, second) =
            (bank().await, Client::to(ROUTERS[1]).await, Client::to(SHARDS + 1).await);
        application.query(&format!("BEGIN; UPDATE accounts SET balance = 0 WHERE tenant_id = {}", KEYS[1])).await;
        let finish = async {
            eventually(async || (second.query("SELECT 1 FROM pg_locks WHERE NOT granted").await == "1").then_some(()))
                .await;
            application.query("UPDATE accounts SET balance = balance + 1; COMMIT").await
        };
        tokio::join!(migration.query("ALTER TABLE accounts ADD note text"), finish);
        assert_eq!(application.query("SELECT balance, note FROM accounts").await, "101|NULL\n1|NULL");
    });
}

#[test]
fn concurrent_writes_leave_the_copies_of_a_whole_table_equal() {
    with_group(18, 3, async |_| {
        drop(bank().await);
        let write = async |seed: u64| {
            let (client, mut random) = (Client::to(ROUTERS[seed as usize % 2]).await, fastrand::Rng::with_seed(seed));
            for _ in 0..60 {
                let name = random.u8(..3);
                let sql = match random.u8(..3) {
                    0 => format!(
                        "INSERT INTO countries (name) VALUES ('{name}') ON CONFLICT (name) DO UPDATE SET added = now()"
                    ),
                    1 => format!("UPDATE countries SET token = gen_random_uuid() WHERE name = '{name}'"),
                    _ => format!("DELETE FROM countries WHERE name = '{name}'"),
                };
                client.query(&sql).await;
            }
        };
        join_all((0..4).map(write)).await;
        let copies = join_all(
            (SHARDS..SHARDS + 3).map(async |port| Client::to(port).await.query("TABLE countries ORDER BY id").await),
        )
        .await;
        assert_eq!([&copies[1], &copies[2]], [&copies[0]; 2]);
    });
}

#[test]
fn a_serializable_transaction_keeps_to_one_shard() {
    with_group(18, 2, async |_| {
        let client = bank().await;
        client
            .query("BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE countries; DELETE FROM accounts WHERE tenant_id = 2")
            .await;
        assert_eq!(client.error("SELECT * FROM accounts WHERE tenant_id = 1").await, "0A000");
        client.query("ROLLBACK; SET default_transaction_isolation = serializable").await;
        assert_eq!(client.error(TRANSFER).await, "0A000");
    });
}

#[test]
fn a_paused_shard_holds_only_its_own_statements_and_can_be_left_by_cancelling() {
    with_group(18, 2, async |group| {
        let (held, other) = (bank().await, Client::to(ROUTERS[0]).await);
        let (router, read) = (&group.routers[0], |key| format!("SELECT balance FROM accounts WHERE tenant_id = {key}"));
        let (gate, sql) = (router.topology.known()[1].gate.clone(), read(KEYS[1]));
        let is_waiting = async || {
            eventually(async || (router.clients.waiting.load(std::sync::atomic::Ordering::Relaxed) == 1).then_some(()))
                .await
        };
        gate.pause();
        let cancel = async {
            is_waiting().await;
            held.0.cancel_token().cancel_query(NoTls).await.unwrap();
        };
        assert_eq!(tokio::join!(held.error(&sql), cancel).0, "57014");
        let resume = async {
            is_waiting().await;
            assert_eq!(other.query(&read(KEYS[0])).await, "100");
            tokio::time::sleep(Duration::from_millis(50)).await;
            assert!(gate.busy().is_empty());
            gate.resume(address(SHARDS + 1));
        };
        assert_eq!(tokio::join!(held.query(&sql), resume).0, "100");

        // The shard on which a waiting transaction is open can tell, and so puts its own drain off.
        held.query(&format!("BEGIN; {}", read(KEYS[0]))).await;
        gate.pause();
        let first = router.topology.known()[0].gate.clone();
        let resume = async {
            eventually(async || first.is_blocked().then_some(())).await;
            gate.resume(address(SHARDS + 1));
        };
        assert_eq!((tokio::join!(held.query(&sql), resume).0.as_str(), first.is_blocked()), ("100", false));
    });
}
