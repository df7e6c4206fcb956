//! Keeps an `UPDATE` or a `DELETE` that runs on one shard after another from seeing half of a transaction.
//!
//! Each shard first opens a cursor for the primary keys of the rows that meet the condition, all at one moment. The write
//! then leaves out the rows that are not among those. It reads the cursor only if it meets a row that was written since.

use pg_query::NodeEnum;
use pg_query::protobuf::{self as ast, AExprKind};

use super::catalog::{Table, quoted};
use super::syntax::{self, alias_of, inner, node, unexpected, words};
use super::tree::{self, Branch};
use crate::postgres::error::Report;

pub const CURSOR: &str = "shardwright_rows";
/// Rows that this transaction id and later ones wrote may be newer than the cursor's snapshot.
pub const HORIZON: &str = "SELECT pg_catalog.set_config('shardwright.horizon', \
    CAST(CAST(pg_catalog.pg_snapshot_xmin(pg_catalog.pg_current_snapshot()) AS xid) AS text), true)";

/// Whether the condition gives each column of the primary key one value, so that a single row is changed.
pub fn picks_one_row(condition: Option<&NodeEnum>, alias: &str, table: &Table) -> bool {
    let is_fixed = |side: &NodeEnum| {
        tree::descendants(vec![side])
            .all(|it| matches!(it, NodeEnum::AConst(_) | NodeEnum::ParamRef(_) | NodeEnum::TypeCast(_)))
    };
    let fixes = |condition: &NodeEnum, name: &str| {
        let NodeEnum::AExpr(it) = condition else { return false };
        let is_column = |side: &NodeEnum| matches!(side, NodeEnum::ColumnRef(it) if [&[name][..], &[alias, name]].contains(&&words(&it.fields)[..]));
        let sides = it.nodes();
        it.kind() == AExprKind::AexprOp
            && words(&it.name) == ["="]
            && sides.iter().any(|it| is_column(it))
            && sides.into_iter().any(is_fixed)
    };
    table.primary_key.iter().all(|name| syntax::conjuncts(condition).into_iter().any(|it| fixes(it, name)))
}

/// The `DECLARE` for the cursor, and the write that keeps to it.
pub fn keep_to_cursor(sql: &str, table: &Table) -> Result<[String; 2], Report> {
    let mut statement = syntax::statement(sql)?;
    let (relation, with_clause, from, condition) = match &mut statement {
        NodeEnum::UpdateStmt(it) => {
            (it.relation.clone(), it.with_clause.clone(), it.from_clause.clone(), &mut it.where_clause)
        }
        NodeEnum::DeleteStmt(it) => {
            (it.relation.clone(), it.with_clause.clone(), it.using_clause.clone(), &mut it.where_clause)
        }
        _ => return Err(unexpected()),
    };
    let relation = relation.ok_or_else(unexpected)?;
    let column = |name: &str| quoted(&[alias_of(&relation), name]);
    let key =
        format!("CAST(ROW({}) AS text)", Vec::from_iter(table.primary_key.iter().map(|it| column(it))).join(", "));
    let horizon = "(SELECT pg_catalog.age(CAST(pg_catalog.current_setting('shardwright.horizon') AS xid)))";
    let is_old = format!("pg_catalog.age({}) > {horizon}", column("xmin"));
    let rows = ast::SelectStmt {
        with_clause,
        from_clause: [node(NodeEnum::RangeVar(relation.clone()))].into_iter().chain(from).collect(),
        where_clause: inner(condition).map(|it| node(it.clone()).into()),
        ..syntax::select(&format!("SELECT {key}"))?
    };
    let was_there = format!("{is_old} OR {key} IN (SELECT shardwright_router.fetch_all('{CURSOR}'))");
    syntax::add_condition(condition, syntax::expression(&was_there)?);
    Ok([format!("DECLARE {CURSOR} SCROLL CURSOR FOR {}", syntax::sql_of_select(&rows)?), syntax::deparse(statement)?])
}
