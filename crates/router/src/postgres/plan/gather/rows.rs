//! The rows that a statement is given, and the SQL with which they are fetched and read again.

use std::collections::BTreeSet;

use pg_query::protobuf as ast;
use pg_query::{Node, NodeEnum};
use postgres_protocol::escape::escape_identifier;
use protocol::KeyRange;

use crate::postgres::error::{Report, sqlstate};
use crate::postgres::plan::{rewrite, syntax, tree};
use crate::postgres::wire::Oid;
use crate::postgres::wire::oid::*;

/// The types whose values travel in binary, which is exact and takes no parsing, each with its array type and its
/// name. The rest travel as text, since binary values may have OIDs in them.
const BINARY_TYPES: [(Oid, Oid, &str); 19] = [
    (16, 1000, "boolean"),
    (17, 1001, "bytea"),
    (21, 1005, "smallint"),
    (INT4, 1007, "integer"),
    (INT8, 1016, "bigint"),
    (FLOAT4, 1021, "real"),
    (FLOAT8, 1022, "double precision"),
    (NUMERIC, 1231, "numeric"),
    (TEXT, 1009, "text"),
    (BPCHAR, 1014, "bpchar"),
    (VARCHAR, 1015, "varchar"),
    (1082, 1182, "date"),
    (1083, 1183, "time"),
    (1114, 1115, "timestamp"),
    (1184, 1185, "timestamptz"),
    (INTERVAL, 1187, "interval"),
    (2950, 2951, "uuid"),
    (114, 199, "json"),
    (3802, 3807, "jsonb"),
];
/// The alias of a source's rows.
const ROWS: &str = "shardwright_rows";
/// The most columns that a server takes in a query, and the most parameters.
const COLUMN_LIMIT: usize = 1600;
const PARAMETER_LIMIT: usize = 65535;

#[derive(Clone)]
pub struct Query {
    pub sql: String,
    /// Those that it uses, counted from 0.
    pub parameters: BTreeSet<usize>,
}

#[derive(Clone, PartialEq)]
pub enum Site {
    /// On each shard. This column, as its `WHERE` can name it, has the key that decides whose a row is.
    Each(Option<String>),
    /// On one, since it reads only whole tables.
    One,
    /// On one, afterwards, since it reads other sources.
    Step,
}

#[derive(Clone)]
pub struct Source {
    pub query: Query,
    pub site: Site,
    pub columns: Vec<Column>,
    /// Its first parameter, counted from 0, which has the shard of each row. One follows for each column.
    pub first: usize,
    pub locking: Option<Locking>,
}

/// For a query that locks the first few of its rows.
#[derive(Clone)]
pub struct Locking {
    /// The query without its locks, unless those decide which rows it has, as with `SKIP LOCKED`.
    pub unlocked: Option<String>,
    /// Gives the shard of each row that the whole query takes.
    pub winners: Query,
}

#[derive(Clone)]
pub struct Column {
    pub name: String,
    /// For a domain, these two are those of its base type.
    pub type_oid: Oid,
    pub sql_type: String,
    /// As SQL spells it, unless it is the default.
    pub collation: Option<String>,
}

impl Query {
    pub fn of(statement: NodeEnum) -> Result<Self, Report> {
        let parameters = tree::descendants(vec![&statement]).filter_map(|node| match node {
            NodeEnum::ParamRef(it) => usize::try_from(it.number - 1).ok(),
            _ => None,
        });
        Ok(Self { parameters: parameters.collect(), sql: syntax::deparse(statement)? })
    }
}

fn array_of(element: Oid) -> Option<Oid> {
    BINARY_TYPES.iter().find(|(it, ..)| *it == element).map(|(_, array, _)| *array)
}

impl Column {
    /// Unless it [is plain](Self::is_plain), the [`probe`] has to say more.
    pub fn new(name: String, type_oid: Oid) -> Self {
        let sql_type = BINARY_TYPES.iter().find(|(it, ..)| *it == type_oid).map_or("", |(.., name)| name).into();
        Self { name, type_oid, sql_type, collation: None }
    }

    pub fn is_binary(&self) -> bool {
        array_of(self.type_oid).is_some()
    }

    pub fn can_be_passed(&self) -> bool {
        ![RECORD, RECORD_ARRAY].contains(&self.type_oid)
    }

    /// Whether its type's OID says all that there is to know.
    pub fn is_plain(&self) -> bool {
        self.is_binary() && ![TEXT, BPCHAR, VARCHAR].contains(&self.type_oid)
    }
}

/// A query for the name of the type and the collation of each of a query's columns, and for whether the session's
/// settings keep values whole in text. It reads no rows.
pub fn probe(sql: &str, columns: usize) -> String {
    let names: Vec<String> = (0..columns).map(|place| format!("c{place}")).collect();
    let describe = |name: &String| {
        let sql_type = format!("pg_catalog.format_type(pg_catalog.pg_typeof(COALESCE({name}, NULL)), -1)");
        format!("ARRAY[{sql_type}, NULLIF(pg_catalog.pg_collation_for({name}::text), '\"default\"')]")
    };
    format!(
        "SELECT pg_catalog.json_build_array(ARRAY[{}], pg_catalog.current_setting('extra_float_digits')::int > 0 \
            AND pg_catalog.current_setting('DateStyle') LIKE 'ISO%') \
         FROM (SELECT) AS one LEFT JOIN (SELECT * FROM ({sql}) AS query LIMIT 0) AS none ({}) ON true",
        Vec::from_iter(names.iter().map(describe)).join(", "),
        names.join(", ")
    )
}

/// How a query over [`Source::item`] names a column.
pub fn reference(place: usize) -> NodeEnum {
    syntax::column(&[ROWS, &format!("shardwright_{place}")])
}

impl Source {
    /// The type of the elements of each of its parameters.
    pub fn element_types(&self) -> impl Iterator<Item = Oid> {
        [INT4].into_iter().chain(self.columns.iter().map(|it| if it.is_binary() { it.type_oid } else { TEXT }))
    }

    fn values(&self, name: impl Fn(usize, &Column) -> String) -> Vec<String> {
        let value = |(place, column): (usize, &Column)| {
            let mut value = format!("pg_catalog.unnest(${})", self.first + place + 2);
            if !column.is_binary() {
                value = format!("CAST({value} AS {})", column.sql_type);
            }
            let collation = column.collation.as_ref().map(|it| format!(" COLLATE {it}")).unwrap_or_default();
            format!("{value}{collation} AS {}", name(place, column))
        };
        self.columns.iter().enumerate().map(value).collect()
    }

    /// A query for its rows, with the names that it gives them.
    pub fn select(&self) -> Result<ast::SelectStmt, Report> {
        syntax::select(&match self.values(|_, column| escape_identifier(&column.name)) {
            none if none.is_empty() => format!("SELECT FROM pg_catalog.unnest(${})", self.first + 1),
            values => format!("SELECT {}", values.join(", ")),
        })
    }

    /// Its rows as a `FROM` clause. A column follows that has each row's shard, if that is wanted.
    pub fn item(&self, with_shard: bool) -> Result<Vec<Node>, Report> {
        let mut values = self.values(|place, _| format!("shardwright_{place}"));
        if with_shard || values.is_empty() {
            values.push(format!("pg_catalog.unnest(${}) AS shardwright_{}", self.first + 1, values.len()));
        }
        Ok(syntax::select(&format!("SELECT FROM (SELECT {}) AS {ROWS}", values.join(", ")))?.from_clause)
    }
}

pub fn parameter_types(sources: &[Source]) -> Vec<Oid> {
    sources.iter().flat_map(Source::element_types).filter_map(array_of).collect()
}

pub fn check(sources: &[Source], parameters: usize) -> Result<(), Report> {
    let (arrays, fetched) = (parameter_types(sources).len(), sources.iter().filter(|it| it.site != Site::Step));
    if arrays > COLUMN_LIMIT || arrays + parameters > PARAMETER_LIMIT {
        let message = format!("the statement needs over {COLUMN_LIMIT} columns from the shards");
        return Err(Report::new(sqlstate::TOO_COMPLEX, message));
    }
    if sources.iter().any(|it| it.locking.is_some()) && fetched.count() > 1 {
        return Err(Report::refusal(
            "a statement that locks the first rows of several shards cannot read other tables apart from those",
            "Lock the rows with a statement of their own.",
        ));
    }
    Ok(())
}

/// One statement for all that a shard is asked, since each statement has a snapshot of its own. A row has the number
/// of its source, and then the columns of all `sources`. `trimmed_to` is the range of a shard that has others' rows.
pub fn fetch(sources: &[&Source], takes_whole: bool, trimmed_to: Option<&KeyRange>) -> Result<String, Report> {
    let mut arms = Vec::new();
    for (number, source) in sources.iter().enumerate().filter(|(_, it)| takes_whole || it.site != Site::One) {
        let sql = match (&source.site, trimmed_to) {
            (Site::Each(Some(key)), Some(range)) => &rewrite::confine(&source.query.sql, key, range)?,
            _ => &source.query.sql,
        };
        let columns = sources.iter().enumerate().flat_map(|(other, it)| match other == number {
            true => vec![", source.*".into()],
            false => it.columns.iter().map(|it| format!(", CAST(NULL AS {})", it.sql_type)).collect::<Vec<String>>(),
        });
        arms.push(format!("SELECT {number}{} FROM ({sql}) AS source", String::from_iter(columns)));
    }
    Ok(arms.join(" UNION ALL "))
}
