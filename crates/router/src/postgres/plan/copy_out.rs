//! `COPY TO` across shards. The router runs its query as any other, and formats the rows.

use bytes::{BufMut, BytesMut};
use pg_query::NodeEnum;
use pg_query::protobuf as ast;

use super::catalog::{Lookup, Relation, name_of};
use super::copy::Format;
use super::syntax::{self, column, inner, node, target, unexpected, words};
use crate::postgres::error::Report;
use crate::postgres::wire::{self, Malformed, Message, reply};

pub struct CopyOut {
    pub query: String,
    /// The same `COPY` of no rows. A server checks its options, and gives what goes before and after the rows.
    pub frame: String,
    pub format: Format,
    /// The columns of `FORCE_QUOTE`; `None` for all.
    forced: Option<Vec<String>>,
}

/// The query that `COPY` of a table stands for.
fn query_of(copy: &ast::CopyStmt, relation: &ast::RangeVar, lookup: &mut Lookup) -> Option<ast::SelectStmt> {
    let names = match (words(&copy.attlist), lookup.relation(name_of(relation))) {
        (listed, _) if !listed.is_empty() => listed,
        (_, Relation::Table(table)) => table.columns.iter().filter(|it| !it.is_generated).map(|it| &*it.name).collect(),
        (_, Relation::View(view)) => view.columns.iter().map(String::as_str).collect(),
        _ => return None,
    };
    Some(ast::SelectStmt {
        target_list: names.into_iter().map(|name| target(column(&[name]), "")).collect(),
        from_clause: vec![node(NodeEnum::RangeVar(ast::RangeVar { inh: false, ..relation.clone() }))],
        ..syntax::empty_select()
    })
}

impl CopyOut {
    pub fn new(sql: &str, lookup: &mut Lookup) -> Result<Self, Report> {
        let NodeEnum::CopyStmt(copy) = syntax::statement(sql)? else { return Err(unexpected()) };
        let query = match (&copy.relation, inner(&copy.query)) {
            (Some(relation), _) => query_of(&copy, relation, lookup).ok_or_else(unexpected)?,
            (_, Some(NodeEnum::SelectStmt(select))) => (**select).clone(),
            _ => return Err(unexpected()),
        };
        let encoding = syntax::option(&copy.options, "encoding").map(|name| name.to_lowercase().replace('-', ""));
        if encoding.is_some_and(|name| !["utf8", "unicode"].contains(&name.as_str())) {
            return Err(Report::refusal("COPY across shards writes only UTF8", "Leave ENCODING out."));
        }
        let forced =
            syntax::options(&copy.options).find(|it| it.defname == "force_quote").and_then(|it| inner(&it.arg));
        let forced = match forced {
            Some(NodeEnum::AStar(_)) => None,
            listed => Some(listed.into_iter().flat_map(|it| words(syntax::items(it))).map(Into::into).collect()),
        };
        let (format, query) = (Format::of(&copy.options), syntax::sql_of_select(&query)?);
        let no_rows = Some(node(syntax::statement(&format!("SELECT * FROM ({query}) AS query LIMIT 0"))?).into());
        let frame = ast::CopyStmt { relation: None, attlist: Vec::new(), query: no_rows, ..*copy };
        Ok(Self { query, frame: syntax::deparse(NodeEnum::CopyStmt(frame.into()))?, format, forced })
    }

    /// `names` are those of the query's columns.
    pub fn encoder(self, names: &[String]) -> Encoder {
        let is_forced = names.iter().map(|name| self.forced.as_ref().is_none_or(|forced| forced.contains(name)));
        Encoder { is_forced: is_forced.collect(), format: self.format }
    }
}

pub struct Encoder {
    format: Format,
    /// For each column, whether CSV quotes it whatever its value.
    is_forced: Vec<bool>,
}

impl Encoder {
    /// Writes a query's row as data of a `COPY`.
    pub fn put(&self, row: &Message, output: &mut BytesMut) -> Result<(), Malformed> {
        let (Format::Text { delimiter, null } | Format::Csv { delimiter, null, .. }) = &self.format else {
            wire::put(output, reply::COPY_DATA, |line| line.put_slice(row.body()));
            return Ok(());
        };
        let values = row.values()?;
        wire::put(output, reply::COPY_DATA, |line| {
            for (place, (value, is_forced)) in values.iter().zip(&self.is_forced).enumerate() {
                line.put_bytes(*delimiter, (place > 0).into());
                match (value, &self.format) {
                    (None, _) => line.put_slice(null.as_bytes()),
                    (Some(value), &Format::Csv { quote, escape, .. }) => {
                        let is_special = |byte: &u8| [*delimiter, quote, b'\n', b'\r'].contains(byte);
                        let is_marker = *value == null.as_bytes() || (values.len() == 1 && *value == b"\\.");
                        match *is_forced || is_marker || value.iter().any(is_special) {
                            true => put_quoted(line, value, quote, escape),
                            false => line.put_slice(value),
                        }
                    }
                    (Some(value), _) => put_escaped(line, value, *delimiter),
                }
            }
            line.put_u8(b'\n');
        });
        Ok(())
    }
}

fn put_quoted(line: &mut BytesMut, value: &[u8], quote: u8, escape: u8) {
    line.put_u8(quote);
    for byte in value {
        line.put_bytes(escape, [quote, escape].contains(byte).into());
        line.put_u8(*byte);
    }
    line.put_u8(quote);
}

fn put_escaped(line: &mut BytesMut, mut value: &[u8], delimiter: u8) {
    while let Some(at) = value.iter().position(|byte| matches!(byte, 8..=13 | b'\\') || *byte == delimiter) {
        line.put_slice(&value[..at]);
        let letter = b"btnvfr".get(usize::from(value[at].wrapping_sub(8)));
        line.put_slice(&[b'\\', *letter.unwrap_or(&value[at])]);
        value = &value[at + 1..];
    }
    line.put_slice(value);
}
