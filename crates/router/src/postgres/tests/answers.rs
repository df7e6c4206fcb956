//! A router gives the answer of a single server, or refuses.

use futures::SinkExt;
use tokio_postgres::types::Type;

use super::*;

async fn copies_agree(shards: u32, tables: &[&str]) {
    for table in tables {
        let sql = format!("SELECT t::text FROM {table} t ORDER BY 1");
        let first = Client::to(SHARDS).await.query(&sql).await;
        for port in (SHARDS..).take(shards as usize) {
            assert_eq!(Client::to(port).await.query(&sql).await, first);
        }
    }
}

fn follows_the_script(major: u32, shards: u32, is_extended: bool) {
    with_group(major, shards, async |_| {
        let clients = [Client::to(ROUTERS[0]).await, Client::to(PLAIN).await];
        let ask = async |client: &Client, sql: &str| match is_extended && !sql.contains("; ") {
            true => client.prepared(sql, &[]).await,
            false => client.replies(sql).await,
        };
        for client in &clients {
            client.query(SCHEMA).await;
        }
        for line in include_str!("answers.sql").lines().filter(|line| !line.is_empty() && !line.starts_with("--")) {
            let (mark, sql) = line.split_once(' ').filter(|(mark, _)| ["!", ">"].contains(mark)).unwrap_or(("", line));
            println!("{line}");
            match mark {
                "!" if shards == 1 => {}
                "!" => assert_eq!(ask(&clients[0], sql).await, Err(REFUSED.into())),
                ">" => assert_eq!(ask(&clients[0], sql).await, ask(&clients[1], sql).await),
                _ => assert_eq!(sorted(ask(&clients[0], sql).await), sorted(ask(&clients[1], sql).await)),
            }
        }
        copies_agree(shards, &["countries", "notes", "stamped"]).await;
    });
}

#[test]
fn one_shard_answers_as_a_single_server() {
    follows_the_script(18, 1, true);
}

#[test]
fn two_shards_answer_as_a_single_server_in_the_extended_protocol() {
    follows_the_script(18, 2, true);
}

#[test]
fn four_shards_of_the_oldest_version_answer_as_a_single_server_in_the_simple_protocol() {
    follows_the_script(14, 4, false);
}

#[test]
fn parameters_in_binary_find_their_shards_and_users_types_have_one_oid() {
    with_group(18, 2, async |_| {
        let mut client = Client::to(ROUTERS[0]).await;
        client.query(SCHEMA).await;
        let insert =
            "INSERT INTO projects (tenant_id, name, mood) VALUES ($1, $2, 'low'), ($3, $4, 'high') RETURNING name";
        let rows = client.0.query(insert, &[&2i64, &"two", &1i64, &"one"]).await.unwrap();
        assert_eq!(Vec::from_iter(rows.iter().map(|row| row.get::<_, &str>(0))), ["two", "one"]);
        let oid = client.query("SELECT 'mood'::regtype::oid").await;
        for (key, name) in [(1i64, "one"), (2, "two")] {
            let select = "SELECT max(name), max(mood) FROM projects WHERE tenant_id = ANY ($1)";
            let row = &client.0.query_typed(select, &[(&vec![key], Type::INT8_ARRAY)]).await.unwrap()[0];
            assert_eq!((row.get(0), row.columns()[1].type_().oid().to_string()), (name, oid.clone()));
        }

        // A client may fetch the rows of several shards in parts.
        let transaction = client.0.transaction().await.unwrap();
        let portal = transaction.bind("SELECT name FROM projects", &[]).await.unwrap();
        for count in [1, 1, 0] {
            assert_eq!(transaction.query_portal(&portal, 1).await.unwrap().len(), count);
        }
    });
}

#[test]
fn copy_sends_each_row_to_its_shard_and_fails_as_a_whole() {
    with_group(18, 2, async |_| {
        let client = Client::to(ROUTERS[0]).await;
        client.query(SCHEMA).await;
        let copy = async |sql: &str, data: String| {
            let mut sink = std::pin::pin!(client.0.copy_in::<_, bytes::Bytes>(sql).await.map_err(code)?);
            sink.send(data.into()).await.map_err(code)?;
            sink.finish().await.map_err(code)
        };
        let rows = |keys: std::ops::Range<u32>| keys.map(|key| format!("{key},1\n")).collect::<String>();
        assert_eq!(copy("COPY accounts FROM STDIN CSV", rows(0..50_000)).await, Ok(50_000));
        assert_eq!(
            copy("COPY accounts FROM STDIN CSV", rows(50_000..60_000) + "2,1\n" + &rows(60_000..99_000)).await,
            Err("23505".into())
        );
        assert_eq!(copy("COPY notes FROM STDIN", "a\nb\n".into()).await, Ok(2));
        assert_eq!(client.replies("SELECT FROM accounts").await.unwrap().last().unwrap(), "#50000");
        copies_agree(2, &["notes"]).await;

        client.query("SET shardwright.key = '2'; DELETE FROM accounts").await;
        assert_eq!(copy("COPY accounts FROM STDIN CSV", rows(2..3)).await, Ok(1));
        assert_eq!(copy("COPY accounts FROM STDIN CSV", rows(1..2)).await, Err(REFUSED.into()));
        assert_eq!(client.query("SELECT count(*) FROM accounts").await, "1");
    });
}

#[test]
fn explain_names_the_shards_and_says_why() {
    with_group(18, 2, async |_| {
        let client = Client::to(ROUTERS[0]).await;
        client.query(SCHEMA).await;
        for (sql, line) in [
            ("SELECT * FROM tasks WHERE tenant_id = 2", "5402 (it has all of the statement's keys)\nSeq Scan"),
            ("DELETE FROM tasks", "5401, 5402 (no key confines public.tasks; each writes its own rows)\nDelete"),
            (
                "SELECT max(id) FROM tasks",
                "5401, 5402 (no key confines public.tasks; their rows are brought together)\n  Each shard: SELECT max(id)",
            ),
        ] {
            let explained = client.query(&format!("EXPLAIN {sql}")).await;
            assert!(explained.starts_with(&format!("Router: {line}")), "{explained}");
        }
        assert_eq!(client.error("EXPLAIN ANALYZE INSERT INTO notes VALUES ('x')").await, REFUSED);
    });
}
