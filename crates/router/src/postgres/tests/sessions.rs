//! Logins, and sessions that share connections and behave as if each had its own.

use bytes::BufMut;
use futures::StreamExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_postgres::AsyncMessage;

use super::*;
use crate::postgres::dial::{self, Credential, Destination, Login};
use crate::postgres::server::{Audience, Server};
use crate::postgres::wire::{Put, request};

/// A client that sends whatever it is told to.
async fn raw_client() -> Server {
    let login = Login { user: "app".into(), database: "app".into(), parameters: Vec::new() };
    let to = Destination { shard: "router", address: address(ROUTERS[0]), tls: None };
    dial::dial(&to, &login, &Credential::Password(PASSWORD.into())).await.unwrap().0
}

#[test]
fn whoever_a_server_admits_logs_in_and_nobody_else() {
    with_group(18, 2, async |group| {
        let log_in = async |options: &str| Client::open(ROUTERS[0], options).await;
        let app = log_in("").await.unwrap();
        app.query(&format!("{SCHEMA}; CREATE ROLE ann LOGIN PASSWORD 'it''s'; GRANT SELECT ON accounts TO ann")).await;
        app.query("INSERT INTO accounts VALUES (1, 1), (2, 1)").await;
        let ann = r"user=ann password=it\'s";
        assert_eq!(log_in(ann).await.unwrap().query("SELECT current_user FROM accounts").await, "ann\nann");
        assert_eq!(log_in(ann).await.unwrap().error("SELECT FROM tasks").await, "42501");
        for (options, code) in [
            ("password=wrong", "28P01"),
            ("user=nobody", "28P01"),
            ("dbname=none", "3D000"),
            (&format!("user={ADMIN}"), "28000"),
        ] {
            assert_eq!(log_in(options).await.err().as_deref(), Some(code), "{options}");
        }
        app.query("REVOKE CONNECT ON DATABASE app FROM PUBLIC").await;
        assert_eq!(log_in(ann).await.err().as_deref(), Some("42501"));
        app.query("ALTER ROLE ann NOLOGIN").await;
        assert_eq!(log_in(ann).await.err().as_deref(), Some("28P01"));

        group.configure(|config| config.hba = vec!["host all app 10.0.0.0/8 scram-sha-256".into()]);
        assert_eq!(log_in("").await.err().as_deref(), Some("28000"));
        group.configure(|config| config.max_clients = 1);
        assert_eq!(log_in("").await.err().as_deref(), Some("53300"));
    });
}

#[test]
fn nothing_of_a_session_passes_to_the_next_client_of_its_connection() {
    for_one_and_two_shards(async |group| {
        // One connection to each shard is left for clients.
        group.configure(|config| config.connections = 5);
        group.routers[0].topology.known().iter().for_each(|shard| shard.pool.resize(5));
        let (one, other) =
            (Client::to(ROUTERS[0]).await, Client::open(ROUTERS[0], "application_name=other").await.unwrap());
        one.query(&format!("{SCHEMA}; INSERT INTO accounts VALUES (1, 1), (2, 1); CREATE ROLE ann; GRANT ann TO app; GRANT ALL ON accounts TO ann")).await;
        one.query("CREATE FUNCTION sign_in(text) RETURNS text LANGUAGE plpgsql AS $$ BEGIN RETURN set_config('app.who', $1, false); END $$").await;
        one.query("SET work_mem = '7MB'; SELECT sign_in('ann'); SET ROLE ann").await;
        let state = "SELECT current_user, current_setting('work_mem'), nullif(current_setting('app.who', true), ''), current_setting('application_name') FROM accounts WHERE tenant_id =";
        for key in KEYS.repeat(2) {
            assert_eq!(one.query(&format!("{state} {key}")).await, "ann|7MB|ann|");
            assert_eq!(other.query(&format!("{state} {key}")).await, "app|4MB|NULL|other");
        }
        // The role that prepares is the one that the transaction has set.
        other.query("BEGIN; SET LOCAL ROLE ann; UPDATE accounts SET balance = 2; COMMIT").await;
        one.query("DISCARD ALL").await;
        assert_eq!(one.query(&format!("{state} 2 AND balance = 2")).await, "app|4MB|NULL|");

        one.query("INSERT INTO tasks (tenant_id) VALUES (1)").await;
        other.query("INSERT INTO tasks (tenant_id) VALUES (1)").await;
        assert_eq!(one.error("SELECT lastval()").await, "55000");
        assert_eq!(
            one.query("INSERT INTO tasks (tenant_id) VALUES (1) RETURNING id").await,
            one.query("SELECT lastval()").await
        );
    });
}

fn for_one_and_two_shards(test: impl AsyncFn(&Group)) {
    with_group(18, 2, async |group| {
        test(&group).await;
        let admin = format!("user={ADMIN} dbname=postgres");
        for port in [SHARDS, SHARDS + 1] {
            let server = Client::open(port, &admin).await.unwrap();
            for sql in ["DROP DATABASE app WITH (FORCE)", "DROP ROLE IF EXISTS ann", "CREATE DATABASE app OWNER app"] {
                server.query(sql).await;
            }
        }
        let only =
            ShardAccess { name: PLAIN.to_string(), range: KeyRange::default(), ..group.config.shards[0].clone() };
        let group = Group { config: RouterConfig { shards: vec![only], ..group.config.clone() }, ..group };
        group.configure(|_| {});
        test(&group).await;
    });
}

#[test]
fn a_session_lock_holds_across_routers_until_it_is_released_and_its_loss_is_told() {
    for_one_and_two_shards(async |group| {
        let (holder, other) = (Client::to(ROUTERS[0]).await, Client::to(ROUTERS[1]).await);
        let (neighbour, take) = (Client::to(ROUTERS[0]).await, "SELECT pg_try_advisory_lock(7)");
        assert_eq!([holder.query(take).await, other.query(take).await, neighbour.query(take).await], ["t", "f", "f"]);
        // A drain does not wait for a session that is between transactions.
        eventually(async || group.routers[0].topology.known()[0].gate.busy().is_empty().then_some(())).await;
        assert_eq!([holder.query("SELECT pg_advisory_unlock(7)").await, other.query(take).await], ["t", "t"]);
        holder.query("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND objid = 7").await;
        eventually(async || other.0.is_closed().then_some(())).await;
    });
}

#[test]
fn a_listener_hears_every_shard_and_every_router() {
    with_group(18, 2, async |_| {
        let options = format!("host=127.0.0.1 port={} user=app password={PASSWORD}", ROUTERS[1]);
        let (listener, mut connection) = tokio_postgres::connect(&options, NoTls).await.unwrap();
        let (sender, mut heard) = tokio::sync::mpsc::unbounded_channel();
        tokio::spawn(futures::stream::poll_fn(move |context| connection.poll_message(context)).for_each(
            move |message| {
                if let Ok(AsyncMessage::Notification(it)) = message {
                    sender.send(it.payload().to_owned()).unwrap();
                }
                async {}
            },
        ));
        listener.batch_execute("LISTEN news").await.unwrap();
        let client = Client::to(ROUTERS[0]).await;
        client.query(&format!("{SCHEMA}; INSERT INTO accounts VALUES (1, 1), (2, 1); NOTIFY news, 'made'")).await;
        assert_eq!(heard.recv().await.unwrap(), "made");
        for key in KEYS {
            client
                .query(&format!("SELECT pg_notify('news', tenant_id::text) FROM accounts WHERE tenant_id = {key}"))
                .await;
            assert_eq!(heard.recv().await.unwrap(), key.to_string());
        }
    });
}

#[test]
fn a_query_is_cancelled_through_the_other_router() {
    with_group(18, 1, async |_| {
        let (client, watcher) = (Client::to(ROUTERS[0]).await, Client::to(SHARDS).await);
        let cancel = async {
            let is_asleep = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
            eventually(async || (watcher.query(is_asleep).await == "1").then_some(())).await;
            client
                .0
                .cancel_token()
                .cancel_query_raw(TcpStream::connect(address(ROUTERS[1])).await.unwrap(), NoTls)
                .await
                .unwrap();
        };
        assert_eq!(tokio::join!(client.error("SELECT pg_sleep(200)"), cancel).0, "57014");
        assert_eq!(client.query("SELECT 1").await, "1");
    });
}

#[test]
fn a_change_of_schema_through_one_router_is_in_force_at_the_other_at_once() {
    with_group(18, 2, async |_| {
        let (one, other) = (Client::to(ROUTERS[0]).await, Client::to(ROUTERS[1]).await);
        one.query("CREATE TABLE t (n int)").await;
        let select = other.0.prepare("SELECT n FROM t").await.unwrap();
        assert_eq!(other.0.query(&select, &[]).await.unwrap().len(), 0);
        one.query("DROP TABLE t; CREATE TABLE t (n int, tenant_id int); INSERT INTO t VALUES (1, 1), (2, 2)").await;
        assert_eq!(other.0.query(&select, &[]).await.unwrap().len(), 2);

        one.query("CREATE DATABASE second").await;
        let second = Client::open(ROUTERS[1], "dbname=second").await.unwrap();
        let ids = second
            .query("CREATE TABLE t (id serial, tenant_id int); INSERT INTO t (tenant_id) VALUES (1), (2) RETURNING id")
            .await;
        assert_eq!(ids, "1\n1073741824");
        drop(second);
        one.query("DROP DATABASE second").await;
    });
}

#[test]
fn a_pipeline_that_spans_shards_is_one_transaction() {
    with_group(18, 2, async |_| {
        let (client, mut raw) = (Client::to(ROUTERS[0]).await, raw_client().await);
        client.query(SCHEMA).await;
        let mut send = async |rows: &[&str]| {
            for row in rows {
                raw.run_ahead(format!("INSERT INTO accounts VALUES ({row})").as_bytes(), &[], &Default::default());
            }
            raw.sync();
            raw.outcome().await.err().map(|error| error.code().unwrap().to_owned())
        };
        assert_eq!(send(&["1, 1", "2, 1", "3, 1", "2, 1", "4, 1"]).await.as_deref(), Some("23505"));
        assert_eq!(
            send(&["1, 1", "length(query_to_xml('', true, true, '')::text), 1"]).await.as_deref(),
            Some("0A000")
        );
        assert_eq!(client.query("TABLE accounts").await, "");
        assert_eq!(send(&["1, 1", "2, 1", "3, 1"]).await, None);
        assert_eq!(client.query("TABLE accounts").await, "1|1\n3|1\n2|1");
    });
}

#[test]
fn bad_input_ends_one_connection_at_most() {
    with_group(18, 2, async |group| {
        let (bystander, mut random) = (Client::to(ROUTERS[0]).await, fastrand::Rng::with_seed(1));
        bystander.query(SCHEMA).await;
        for opening in
            [&[0, 0, 0, 3][..], &[255; 4], b"\0\0\0\x09\0\x03\0\0x", b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\x0aSW\0\x01{}"]
        {
            let mut stream = TcpStream::connect(address(ROUTERS[0])).await.unwrap();
            stream.write_all(opening).await.unwrap();
            drop(stream.read_to_end(&mut Vec::new()).await);
        }

        // Requests in any order, whole or damaged. Every batch is answered, or its connection is ended.
        let statements = [
            "SELECT * FROM accounts",
            "BEGIN",
            "COMMIT",
            "DELETE FROM notes",
            "SELECT $1::int FROM tasks WHERE tenant_id = 2",
            "x",
            "",
        ];
        let (mut raw, mut answered) = (raw_client().await, 0);
        for _ in 0..600 {
            for _ in 0..random.usize(1..7) {
                let ([name, other], sql) =
                    ([(); 2].map(|()| ["", "", "a"][random.usize(..3)]), statements[random.usize(..statements.len())]);
                let (tag, is_damaged, kind) =
                    (b"PPBBEEDC"[random.usize(..8)], random.u8(..100) == 0, b"SP"[random.usize(..2)]);
                raw.send(tag, Audience::Nobody, |body| {
                    match tag {
                        _ if is_damaged => body.put_slice(b"\xff\xff"),
                        request::PARSE => [name, sql, "", ""].into_iter().for_each(|text| body.put_string(text)),
                        request::BIND => {
                            [name, other, "", "", "", "", "", ""].into_iter().for_each(|text| body.put_string(text))
                        }
                        request::EXECUTE => body.put_slice(&[name.as_bytes(), &[0, 0, 0, 0, kind % 2]].concat()),
                        _ => body.put_slice(&[&[kind], name.as_bytes(), &[0]].concat()),
                    };
                });
            }
            raw.sync();
            match raw.outcome().await {
                Err(error) if error.code() == Some("08P01") && raw.backlog() > 0 => raw = raw_client().await,
                Err(error) => assert_eq!(raw.backlog(), 0, "{error}"),
                Ok(_) => answered += 1,
            }
            if raw.status == b'E' {
                raw.script("ROLLBACK").await.unwrap();
            }
        }
        assert!(answered > 50, "{answered}");

        // This client never reads its 100 GB.
        raw.send_query("SELECT repeat('x', 100000), generate_series(1, 1000000)", Audience::Nobody);
        raw.socket.flush().await.unwrap();
        assert_eq!(bystander.error(&format!("SELECT 1{}", "+1".repeat(100_000))).await, "54001");
        assert_eq!(bystander.error(&format!("SELECT '{}'", "x".repeat(17 << 20))).await, "54000");
        assert_eq!(bystander.query("SELECT 1").await, "1");
        drop(raw);
        eventually(async || (group.routers[0].clients.count() == 1).then_some(())).await;
    });
}

#[test]
fn what_a_trigger_or_a_sequence_leaves_in_a_connection_does_not_reach_the_next_client() {
    with_group(18, 1, async |_| {
        let (one, other) = (Client::to(ROUTERS[0]).await, Client::to(ROUTERS[0]).await);
        one.query(SCHEMA).await;
        for client in [&one, &other] {
            client.query("INSERT INTO tasks DEFAULT VALUES").await;
        }
        assert_eq!(one.error("INSERT INTO notes VALUES (currval('tasks_id_seq'))").await, "55000");
        let (one, code) =
            (Client::to(ROUTERS[0]).await, "BEGIN -- it's slow\n SET lock_timeout = '77s'; RETURN NEW; END");
        one.query(&format!("CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS $${code}$$")).await;
        one.query("CREATE TRIGGER wait AFTER INSERT ON notes FOR EACH ROW EXECUTE FUNCTION wait()").await;
        one.query("INSERT INTO notes DEFAULT VALUES").await;
        assert_eq!([other.query("SHOW lock_timeout").await, one.query("SHOW lock_timeout").await], ["0", "77s"]);
    });
}

#[test]
fn a_transaction_is_idle_only_while_it_uses_no_shard() {
    with_group(18, 2, async |_| {
        let client = Client::to(ROUTERS[0]).await;
        client.query(&format!("{SCHEMA}; INSERT INTO accounts VALUES (1), (2)")).await;
        client.query("SET idle_in_transaction_session_timeout = '2s'").await;
        let slow = "SELECT FROM accounts WHERE tenant_id = 1; SELECT pg_sleep(2.2) FROM accounts WHERE tenant_id = 2";
        client.query(&format!("BEGIN; {slow}; TABLE accounts")).await;
        eventually(async || client.0.is_closed().then_some(())).await;
    });
}

#[test]
fn a_pipeline_stays_within_its_clients_block_and_hears_of_an_error_before_its_end() {
    with_group(18, 1, async |_| {
        let mut raw = raw_client().await;
        raw.script("CREATE TABLE t (n int)").await.unwrap();
        raw.script("BEGIN").await.unwrap();
        for sql in ["SELECT", "INSERT INTO t VALUES (1)"] {
            raw.run_ahead(sql.as_bytes(), &[], &Default::default());
        }
        raw.sync();
        assert_eq!(raw.script("ROLLBACK; TABLE t").await.unwrap().rows.len(), 0);
        raw.run_ahead(b"INSERT INTO t VALUES (1 / 0)", &[], &Default::default());
        assert_eq!(raw.outcome().await.err().unwrap().code(), Some("22012"));
    });
}

#[test]
fn a_prepared_statement_fails_as_on_a_server_once_its_columns_have_changed() {
    with_group(18, 2, async |_| {
        let client = Client::to(ROUTERS[0]).await;
        client.query(SCHEMA).await;
        client.query("INSERT INTO accounts VALUES (1, 5), (2, 5)").await;
        let mut statements = Vec::new();
        for rest in ["WHERE tenant_id = 1", "WHERE tenant_id = 2", "", "ORDER BY 1"] {
            let prepare = async |list| client.0.prepare(&format!("SELECT {list} FROM accounts {rest}")).await.unwrap();
            statements.push([prepare("tenant_id").await, prepare("balance").await]);
        }
        Client::to(ROUTERS[1]).await.query("ALTER TABLE accounts ALTER balance TYPE bigint").await;
        for [same, changed] in statements {
            let error = client.0.query(&changed, &[]).await.unwrap_err();
            assert_eq!(error.as_db_error().unwrap().routine(), Some("RevalidateCachedQuery"));
            assert!(!client.0.query(&same, &[]).await.unwrap().is_empty());
        }
    });
}

#[test]
fn the_application_can_follow_the_advice_for_a_new_join_table_in_its_migration() {
    with_group(18, 2, async |_| {
        let client = Client::to(ROUTERS[0]).await;
        client.query(SCHEMA).await;
        client.query("INSERT INTO projects VALUES (1, 1), (2, 2)").await;
        for table in ["labels", "owners"] {
            let migration = format!("CREATE TABLE {table} (project int NOT NULL REFERENCES projects, name text);");
            let refusal = client.0.batch_execute(&migration).await.unwrap_err();
            let (_, advice) = refusal.as_db_error().unwrap().message().split_once("give it the key:").unwrap();
            client.query(&format!("{migration}{advice}")).await;
            assert_eq!(client.query(&format!("INSERT INTO {table} VALUES (1), (2) RETURNING tenant_id")).await, "1\n2");
        }
    });
}
