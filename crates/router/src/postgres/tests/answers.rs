//! A router gives the answer of a single server, or refuses.

use futures::SinkExt;
use tokio_postgres::types::Type;

use super::*;

const REFUSED: &str = "0A000";

impl Client {
    /// The types of the columns and the count of rows, in the extended protocol. Values come in binary there.
    async fn prepared(&self, sql: &str) -> Result<Vec<String>, String> {
        struct Raw(Option<Vec<u8>>);
        impl tokio_postgres::types::FromSql<'_> for Raw {
            fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
                Ok(Self(Some(raw.into())))
            }
            fn from_sql_null(_: &Type) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
                Ok(Self(None))
            }
            fn accepts(_: &Type) -> bool {
                true
            }
        }
        let rows = self.0.query(sql, &[]).await.map_err(code)?;
        let line = |row: &tokio_postgres::Row| {
            let values = row
                .columns()
                .iter()
                .enumerate()
                .map(|(place, it)| (it.name(), it.type_().name(), row.get::<_, Raw>(place).0));
            format!("{:?}", Vec::from_iter(values))
        };
        Ok(rows.iter().map(line).collect())
    }
}

fn sorted(answer: Result<Vec<String>, String>) -> Result<Vec<String>, String> {
    answer.map(|mut lines| {
        lines.sort();
        lines
    })
}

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
            true => client.prepared(sql).await,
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

/// Random queries, in which many conditions look as if they confined a table and do not.
struct Generator {
    random: fastrand::Rng,
    aliases: u32,
}

/// An alias, and its columns of whole numbers.
type Source = (String, Vec<&'static str>);

impl Generator {
    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())].clone()
    }

    fn column(&mut self, sources: &[Source]) -> String {
        let (alias, columns) = self.pick(sources);
        format!("{alias}.{}", self.pick(&columns))
    }

    fn condition(&mut self, sources: &[Source], depth: u32) -> String {
        let (one, other, key) = (self.column(sources), self.column(sources), self.random.u32(1..5));
        match self.random.u32(..if depth == 0 { 8 } else { 16 }) {
            0..3 => format!("{one} = {key}"),
            3..6 => format!("{one} = {other}"),
            6 => format!("{one} IN ({key}, {})", self.random.u32(1..5)),
            7 => format!("{one} IS NULL"),
            8..12 => format!("({} AND {})", self.condition(sources, depth - 1), self.condition(sources, depth - 1)),
            12 => format!("({} OR {})", self.condition(sources, depth - 1), self.condition(sources, depth - 1)),
            13 => format!("NOT {}", self.condition(sources, depth - 1)),
            14 => format!(
                "{one} {} (SELECT tenant_id FROM ({}) s)",
                self.pick(&["IN", "IN", "NOT IN"]),
                self.select(sources, depth - 1)
            ),
            _ => format!("{}EXISTS ({})", self.pick(&["", "NOT "]), self.select(sources, depth - 1)),
        }
    }

    fn source(&mut self, depth: u32) -> (String, Source) {
        self.aliases += 1;
        let (alias, usual) = (format!("t{}", self.aliases), vec!["id", "tenant_id", "tenant_id"]);
        let (sql, columns) = match self.random.u32(..if depth == 0 { 7 } else { 9 }) {
            0 | 1 => ("tasks".into(), vec!["tenant_id", "tenant_id", "project_id"]),
            2 | 3 => ("projects".into(), usual),
            4 => ("tenants".into(), vec!["id"]),
            5 => ("countries".into(), vec!["id"]),
            6 => ("totals".into(), vec!["tenant_id", "n"]),
            _ => (format!("({})", self.select(&[], depth - 1)), usual),
        };
        (format!("{sql} {alias}"), (alias, columns))
    }

    /// Its columns are `tenant_id` and `id`, whatever they are taken from.
    fn select(&mut self, outer: &[Source], depth: u32) -> String {
        let (mut from, first) = self.source(depth);
        let mut own = vec![first];
        for _ in 0..self.pick(&[0, 0, 1, 1, 2]) {
            let (sql, source) = self.source(depth);
            let mut on = format!("{} = {}", self.column(&own), self.column(std::slice::from_ref(&source)));
            own.push(source);
            let kind = self.pick(&["INNER", "INNER", "LEFT", "LEFT", "RIGHT", "FULL"]);
            if self.random.bool() {
                on += &format!(" AND {}", self.condition(&own, 0));
            }
            from += &format!(" {kind} JOIN {sql} ON {on}");
        }
        let (one, other, condition) =
            (self.column(&own), self.column(&own), self.condition(&[&own, outer].concat(), depth));
        let (list, tail) = match self.random.u32(..10) {
            0 => (format!("{one} AS tenant_id, count(*) AS id"), "GROUP BY 1"),
            1 => (format!("{one} AS tenant_id, {other} AS id"), "ORDER BY 1, 2 LIMIT 3"),
            2 => (format!("{one} AS tenant_id, count(*) OVER () AS id"), ""),
            3 => (format!("max({one}) AS tenant_id, count(*) AS id"), ""),
            _ => (format!("{one} AS tenant_id, {other} AS id"), ""),
        };
        format!("SELECT {list} FROM {from} WHERE {condition} {tail}")
    }
}

#[test]
fn a_random_query_gets_the_answer_of_a_single_server_or_is_refused_also_while_shards_have_each_others_rows() {
    const ROWS: &str = "INSERT INTO countries (name) VALUES ('a'), ('b'), ('c');
        INSERT INTO tenants (name) VALUES ('1'), ('2'), ('3'), ('4'), ('5'), ('6');
        INSERT INTO projects (id, tenant_id) SELECT n, nullif(n % 5, 0) FROM generate_series(1, 8) n;
        INSERT INTO tasks (id, tenant_id, project_id) SELECT n, nullif(n % 7 % 5, 0), nullif(nullif(n % 7, 0), 3) FROM generate_series(1, 18) n";
    with_group(18, 3, async |group| {
        let (router, plain) = (Client::to(ROUTERS[0]).await, Client::to(PLAIN).await);
        for client in [&router, &plain] {
            client.query(&format!("{SCHEMA}; {ROWS}")).await;
        }
        let count = std::env::var("SHARDWRIGHT_QUERIES").map_or(1000, |count| count.parse().unwrap());
        let mut generator = Generator { random: fastrand::Rng::with_seed(1), aliases: 0 };
        for is_trimming in [false, true] {
            let mut answered = 0;
            for _ in 0..count {
                let sql = generator.select(&[], 2);
                match sorted(router.replies(&sql).await) {
                    Err(code) if code == REFUSED || (is_trimming && code == "55000") => {}
                    answer => {
                        assert_eq!(answer, sorted(plain.replies(&sql).await), "{sql}");
                        answered += usize::from(answer.is_ok_and(|lines| lines.len() > 1));
                    }
                }
            }
            assert!(answered > count / 10, "only {answered} have rows");
            // Every shard gets every row, as a split's child has them.
            for shard in group.routers[0].topology.known() {
                let direct = Client::open(shard.name.parse().unwrap(), &format!("user={ADMIN}")).await.unwrap();
                let constraint = format!("shardwright_range_{}", shard.range.slug().replace('-', "_"));
                for table in ["tenants", "projects", "tasks"] {
                    let rows = plain.query(&format!("SELECT json_agg(t) FROM {table} t")).await;
                    let insert = format!(
                        "INSERT INTO {table} OVERRIDING SYSTEM VALUE SELECT * FROM json_populate_recordset(NULL::{table}, '{rows}')"
                    );
                    direct.query(&format!("ALTER TABLE {table} DROP CONSTRAINT IF EXISTS {constraint}; {insert} ON CONFLICT DO NOTHING")).await;
                }
                shard.set_trimming(true);
            }
        }
    });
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
            ("SELECT count(*) FROM tasks", "refused, since an aggregate is not supported across shards\nAggregate"),
        ] {
            let explained = client.query(&format!("EXPLAIN {sql}")).await;
            assert!(explained.starts_with(&format!("Router: {line}")), "{explained}");
        }
        assert_eq!(client.error("EXPLAIN ANALYZE INSERT INTO notes VALUES ('x')").await, REFUSED);
    });
}
