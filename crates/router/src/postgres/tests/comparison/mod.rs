//! Generated statements, on a plain server and through a router. Every answer is equal, or is a refusal.
//!
//! `SHARDWRIGHT_SEEDS=0..100` runs those schemas. A difference is shrunk, and goes into `answers.sql` once it is mended.

mod choices;
mod schema;
mod smith;
mod statements;

use std::collections::BTreeMap;
use std::ops::Range;

use tokio_postgres::types::{Format, IsNull, to_sql_checked};

use self::choices::{Choices, shrink};
use self::schema::{SPLIT, Schema, quoted};
use self::statements::{Generator, Protocol, Statement, Value};
use super::*;

/// For each schema, and again while its shards have each other's rows.
const STATEMENTS: u64 = 125;
/// The build of the oldest version has none.
const ICU: [&str; 2] = ["en-x-icu", "sv-x-icu"];
const TRIMMING: &str = "55000";

/// A value in the format that its statement asks for.
#[derive(Debug)]
struct Parameter<'a>(&'a Value, Protocol);

impl ToSql for Parameter<'_> {
    fn to_sql(&self, _: &Type, out: &mut bytes::BytesMut) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        match self {
            Self(Value::Integer(value), Protocol::Binary) => out.extend(value.to_be_bytes()),
            Self(Value::Integer(value), _) => out.extend(value.to_string().bytes()),
            Self(Value::Text(text), _) => out.extend(text.bytes()),
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        if self.1 == Protocol::Binary { Format::Binary } else { Format::Text }
    }

    to_sql_checked!();
}

impl Client {
    /// A write is answered with its table's rows too, and is then undone.
    async fn answer(&self, Statement { sql, values, protocol, is_ordered, writes }: &Statement) -> Answer {
        if writes.is_some() {
            self.query("BEGIN").await;
        }
        let values: Vec<Parameter> = values.iter().map(|value| Parameter(value, *protocol)).collect();
        let mut answer = match protocol {
            Protocol::Simple => self.replies(sql).await,
            _ => self.prepared(sql, &Vec::from_iter(values.iter().map(|it| it as _))).await,
        };
        if let Some(table) = writes {
            if let Ok(lines) = &mut answer {
                lines.push(self.query(&format!("TABLE {table} ORDER BY id")).await);
            }
            self.query("ROLLBACK").await;
        }
        if *is_ordered { answer } else { sorted(answer) }
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    HasRows,
    Empty,
    /// The plain server does not take it.
    Invalid,
    Refused,
    Differs,
}

fn judge(routed: &Answer, plain: &Answer) -> Verdict {
    match (routed, plain) {
        (Err(code), Ok(_)) if [REFUSED, TRIMMING].contains(&code.as_str()) => Verdict::Refused,
        (Err(code), Err(_)) if routed == plain || code == REFUSED => Verdict::Invalid,
        (Ok(lines), _) if routed == plain && lines.iter().any(|line| !line.starts_with('#')) => Verdict::HasRows,
        _ if routed == plain => Verdict::Empty,
        _ => Verdict::Differs,
    }
}

/// Gives every shard every row, as a split's child has them.
async fn untrim(group: &Group, database: &str) {
    let admin = async |port| Client::open(port, &format!("user={ADMIN} dbname={database}")).await.unwrap();
    let plain = admin(PLAIN).await;
    for shard in group.routers[0].topology.known() {
        let (direct, range) = (admin(shard.name.parse().unwrap()).await, shard.range.slug().replace('-', "_"));
        for table in SPLIT {
            let rows = quoted(&plain.query(&format!("SELECT json_agg(t) FROM {table} t")).await);
            let insert = format!("INSERT INTO {table} SELECT * FROM json_populate_recordset(NULL::{table}, {rows})");
            direct
                .query(&format!(
                    "ALTER TABLE {table} DROP CONSTRAINT shardwright_range_{range}; {insert} ON CONFLICT DO NOTHING"
                ))
                .await;
        }
        shard.set_trimming(true);
    }
}

/// The router's client and the plain server's, in a new database.
async fn clients_of(schema: &Schema, database: &str) -> [Client; 2] {
    let open = async |port| {
        Client::to(port).await.query(&format!("CREATE DATABASE {database}")).await;
        let client = Client::open(port, &format!("dbname={database} options=-cjit=off")).await.unwrap();
        client.query(&schema.script).await;
        client.query(schema.policy).await;
        client
    };
    [open(ROUTERS[0]).await, open(PLAIN).await]
}

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(given) = std::env::var("SHARDWRIGHT_SEEDS") else { return usual };
    given.split_once("..").map(|(start, end)| start.parse().unwrap()..end.parse().unwrap()).unwrap()
}

fn compare(major: u32, shards: u32, usual: Range<u64>) {
    with_group(major, shards, async |group| {
        let mut counts = BTreeMap::<(bool, Verdict), u64>::new();
        for seed in seeds(usual) {
            let (schema, database) =
                (Schema::new(seed, if major > 14 { &ICU } else { &["C"] }), format!("seed_{seed}"));
            group.routers[0].topology.known().iter().for_each(|shard| shard.set_trimming(false));
            let [router, plain] = clients_of(&schema, &database).await;
            let run = async |choices: &mut Choices| {
                let statement = Generator::statement(&schema, choices);
                let (routed, plain) = tokio::join!(router.answer(&statement), plain.answer(&statement));
                // PostgreSQL 18 fails by itself on a few: internally, or for `min()` of a constant `WITH TIES`.
                let is_servers_bug =
                    |code: &String| code == "XX000" || (code == "21000" && statement.sql.contains("WITH TIES"));
                let has_no_answer = plain.as_ref().is_err_and(is_servers_bug);
                (if has_no_answer { Verdict::Invalid } else { judge(&routed, &plain) }, statement, [routed, plain])
            };
            for number in 0..2 * STATEMENTS {
                if number == STATEMENTS && shards > 1 {
                    untrim(&group, &database).await;
                }
                let mut choices = Choices::seeded((seed << 32) + (u64::from(shards) << 16) + number);
                let (verdict, statement, _) = run(&mut choices).await;
                if verdict == Verdict::Differs {
                    let mut least = shrink(choices.made, async |mut it| run(&mut it).await.0 == Verdict::Differs).await;
                    let (_, statement, [routed, plain]) = run(&mut least).await;
                    panic!("seed {seed}, number {number}: {statement:?}\nrouted: {routed:?}\nplain:  {plain:?}");
                }
                if verdict == Verdict::Refused {
                    println!("refused: {}", statement.sql);
                }
                *counts.entry((statement.writes.is_some(), verdict)).or_default() += 1;
            }
        }
        println!("By whether they write, on {shards} shards: {counts:?}");
        let reads = |verdict| counts.get(&(false, verdict)).copied().unwrap_or(0);
        let valid = reads(Verdict::HasRows) + reads(Verdict::Empty) + reads(Verdict::Refused);
        assert!(reads(Verdict::Refused) * 50 < valid && reads(Verdict::Invalid) * 10 < valid, "{counts:?}");
        assert!(reads(Verdict::HasRows) * 2 > valid, "{counts:?}");
    });
}

#[test]
fn generated_statements_get_a_single_servers_answers_on_one_shard() {
    compare(18, 1, 0..1);
}

#[test]
fn generated_statements_get_a_single_servers_answers_on_two_shards_of_the_oldest_version() {
    compare(14, 2, 1..3);
}

#[test]
fn generated_statements_get_a_single_servers_answers_on_four_shards() {
    compare(18, 4, 3..6);
}
