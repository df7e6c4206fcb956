//! Leaves what makes a database a shard out of the catalogs that clients read. A dump with the first shard's range
//! constraints could not be restored.

use pg_query::NodeEnum;
use pg_query::protobuf::{self as ast, JoinType};

use super::catalog::quoted;
use super::syntax::{self, add_condition, alias_of, each, inner, words};
use super::tree;
use crate::postgres::error::Report;

const IS_OWN_SCHEMA: &str = "IN ('shardwright_router', 'shardwright_range_trigger')";
const IS_RANGE: &str = "OPERATOR(pg_catalog.^@) 'shardwright_range_'";

/// The tables that have a row in each row of a `FROM` clause.
fn preserved(node: &NodeEnum) -> Vec<&ast::RangeVar> {
    match node {
        NodeEnum::RangeVar(relation) => vec![relation],
        NodeEnum::JoinExpr(join) if join.alias.is_none() => {
            let left =
                inner(&join.larg).filter(|_| matches!(join.jointype(), JoinType::JoinInner | JoinType::JoinLeft));
            let right = inner(&join.rarg).filter(|_| join.jointype() == JoinType::JoinInner);
            left.into_iter().chain(right).flat_map(preserved).collect()
        }
        _ => Vec::new(),
    }
}

fn catalogs(select: &ast::SelectStmt) -> impl Iterator<Item = &ast::RangeVar> {
    each(&select.from_clause).flat_map(preserved).filter(|it| ["", "pg_catalog"].contains(&it.schemaname.as_str()))
}

/// The conditions that leave the objects out.
fn conditions(select: &ast::SelectStmt) -> Vec<String> {
    let condition = |catalog: &ast::RangeVar| {
        let names = [("pg_constraint", "conname"), ("pg_event_trigger", "evtname")];
        let (_, name) = names.into_iter().find(|(table, _)| catalog.relname == *table)?;
        Some(format!("NOT {}::text {IS_RANGE}", quoted(&[alias_of(catalog), name])))
    };
    let schemas = catalogs(select).next().filter(|it| it.relname == "pg_namespace" && select.where_clause.is_some());
    let of_schemas = schemas.map(|it| format!("NOT {} {IS_OWN_SCHEMA}", quoted(&[alias_of(it), "nspname"])));
    catalogs(select).filter_map(condition).chain(of_schemas).collect()
}

/// What takes the place of a column of the result.
fn replacement(select: &ast::SelectStmt, target: &ast::ResTarget) -> Option<(&'static str, String)> {
    let NodeEnum::ColumnRef(reference) = inner(&target.val).filter(|_| select.group_clause.is_empty())? else {
        return None;
    };
    let [alias, name] = words(&reference.fields)[..] else { return None };
    let (catalog, of) = (catalogs(select).find(|it| alias_of(it) == alias)?, quoted(&[alias]));
    let lists_all =
        select.where_clause.is_none() && matches!(each(&select.from_clause).next(), Some(NodeEnum::RangeVar(_)));
    match (catalog.relname.as_str(), name) {
        ("pg_class", "relchecks") => {
            let own =
                format!("pg_catalog.pg_constraint own WHERE own.conrelid = {of}.oid AND own.conname::text {IS_RANGE}");
            Some(("relchecks", format!("CAST({of}.relchecks - (SELECT pg_catalog.count(*) FROM {own}) AS smallint)")))
        }
        // Other catalogs refer to the schemas, so they stay, under names that pass for PostgreSQL's own.
        ("pg_namespace", "nspname") if lists_all => {
            let is_own = format!("{of}.nspname {IS_OWN_SCHEMA}");
            Some((
                "nspname",
                format!("CASE WHEN {is_own} THEN CAST('pg_' || {of}.nspname AS name) ELSE {of}.nspname END"),
            ))
        }
        _ => None,
    }
}

pub fn would_show(select: &ast::SelectStmt) -> bool {
    !conditions(select).is_empty() || syntax::targets(&select.target_list).any(|it| replacement(select, it).is_some())
}

pub fn hide(sql: &str) -> Result<String, Report> {
    let mut select = syntax::select(sql)?;
    for condition in conditions(&select) {
        add_condition(&mut select.where_clause, syntax::expression(&condition)?);
    }
    let replacements: Vec<_> = syntax::targets(&select.target_list).map(|it| replacement(&select, it)).collect();
    for (target, replacement) in tree::Branch::nodes_mut(&mut select.target_list).into_iter().zip(replacements) {
        let (NodeEnum::ResTarget(target), Some((name, value))) = (target, replacement) else { continue };
        target.val = Some(syntax::node(syntax::expression(&value)?).into());
        if target.name.is_empty() {
            target.name = name.into();
        }
    }
    syntax::deparse(NodeEnum::SelectStmt(select.into()))
}
