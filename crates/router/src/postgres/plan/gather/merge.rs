//! A query that each shard can run whole. Only its `DISTINCT`, `ORDER BY` and `LIMIT` are applied again, to their rows.

use pg_query::protobuf::{self as ast, LockWaitPolicy};
use pg_query::{Node, NodeEnum};

use super::rows::{Locking, Query, Site, Source, reference};
use super::{Attempt, Facts, Planner};
use crate::postgres::error::Report;
use crate::postgres::plan::syntax::{self, each, inner, is_star, node, sql_of, sql_of_select, target, targets};
use crate::postgres::plan::tree::{self, Branch};

/// The column of the result that an item of `ORDER BY`, `DISTINCT ON` or `GROUP BY` names or counts off.
pub fn result_column(item: &NodeEnum, names: &[String]) -> Option<usize> {
    match item {
        NodeEnum::AConst(_) => syntax::constant(item)?.parse::<usize>().ok()?.checked_sub(1),
        _ => names.iter().position(|name| Some(name) == syntax::bare_name(item)),
    }
}

/// The expressions of `ORDER BY` and `DISTINCT ON`.
pub fn keys_mut(select: &mut ast::SelectStmt) -> Vec<&mut NodeEnum> {
    let sorted = select.sort_clause.nodes_mut().into_iter().flat_map(tree::children_mut);
    select.distinct_clause.nodes_mut().into_iter().chain(sorted).collect()
}

/// The expression for each of a query's `count` columns, where it is not hidden in a `*`.
fn expressions(select: &ast::SelectStmt, count: usize) -> Vec<Option<&NodeEnum>> {
    let list: Vec<&ast::ResTarget> = targets(&select.target_list).collect();
    let mut found = vec![None; count];
    found.iter_mut().zip(list.iter().take_while(|it| !is_star(it))).for_each(|(found, it)| *found = inner(&it.val));
    let last = list.iter().rev().take_while(|it| !is_star(it));
    found.iter_mut().rev().zip(last).for_each(|(found, it)| *found = inner(&it.val));
    found
}

/// A query for the rows of `source`, which has those of `select` under these names.
pub fn read_back(select: &ast::SelectStmt, names: &[String], source: &Source) -> Result<ast::SelectStmt, Report> {
    let column = |(place, (name, given)): (usize, (&String, Option<&NodeEnum>))| match given {
        // Such a literal takes its type from a `UNION` or an `INSERT` around the query.
        Some(literal @ NodeEnum::AConst(ast::AConst { val: None | Some(ast::a_const::Val::Sval(_)), .. }))
            if select.distinct_clause.is_empty() =>
        {
            target(literal.clone(), name)
        }
        _ => target(reference(place), name),
    };
    let target_list = names.iter().zip(expressions(select, names.len())).enumerate().map(column).collect();
    Ok(ast::SelectStmt { target_list, from_clause: source.item(false)?, ..syntax::empty_select() })
}

fn is_constant(clause: &Option<Box<Node>>) -> bool {
    !tree::descendants(clause.nodes()).any(|it| matches!(it, NodeEnum::SelectStmt(_) | NodeEnum::FuncCall(_)))
}

/// How many of its rows a shard has to give, if that is known.
fn shards_limit(select: &ast::SelectStmt) -> Result<Option<NodeEnum>, Report> {
    let count =
        inner(&select.limit_count).filter(|_| is_constant(&select.limit_count) && is_constant(&select.limit_offset));
    let Some((count, offset)) = count.zip(inner(&select.limit_offset)) else { return Ok(count.cloned()) };
    let (count, offset) = (sql_of(count)?, sql_of(offset)?);
    let sum = format!("CAST({count} AS bigint)::numeric + GREATEST(CAST({offset} AS bigint), 0)");
    syntax::expression(&format!("CAST(LEAST({sum}, {}) AS bigint)", i64::MAX)).map(Some)
}

fn skips_locked(select: &ast::SelectStmt) -> bool {
    let skips =
        |it: &NodeEnum| matches!(it, NodeEnum::LockingClause(it) if it.wait_policy() == LockWaitPolicy::LockWaitSkip);
    each(&select.locking_clause).any(skips)
}

impl Planner<'_> {
    /// The query that takes the place of `select`.
    pub(super) fn merge(&mut self, select: &ast::SelectStmt, facts: &Facts) -> Attempt<Option<ast::SelectStmt>> {
        let picks_rows = select.limit_count.is_some() || select.limit_offset.is_some();
        let Some(site) = facts.site.clone().filter(|_| !(facts.found.has_side_effects && picks_rows)) else {
            return Ok(None);
        };
        let names = self.names_of(select)?;
        if site == Site::One {
            let Some(source) = self.source(select, site)? else { return Ok(None) };
            return Ok(Some(read_back(select, &names, &self.add(source, &facts.found))?));
        }

        let (mut part, mut clauses) = (select.clone(), select.clone());
        let mut texts = Vec::new();
        for expression in expressions(select, names.len()) {
            texts.push(expression.filter(|_| !keys_mut(&mut clauses).is_empty()).map(sql_of).transpose()?);
        }
        for key in keys_mut(&mut clauses) {
            let text = Some(sql_of(key)?);
            let place = result_column(key, &names).or_else(|| texts.iter().position(|it| *it == text));
            *key = reference(place.unwrap_or_else(|| {
                part.target_list.push(target(key.clone(), &format!("shardwright_{}", texts.len())));
                texts.push(text);
                texts.len() - 1
            }));
        }
        let is_distinct_on = each(&select.distinct_clause).next().is_some();
        if !select.distinct_clause.is_empty() && !is_distinct_on && texts.len() > names.len() {
            // After a plain `DISTINCT`, rows can be sorted only by columns of the result.
            let keys = each(&clauses.sort_clause).filter_map(tree::children).flatten().cloned();
            clauses.distinct_clause = keys.chain((0..names.len()).map(reference)).map(node).collect();
        }
        (part.limit_count, part.limit_offset) = (shards_limit(select)?.map(|it| node(it).into()), None);
        if part.limit_count.is_none() {
            part.limit_option = ast::LimitOption::Default.into();
            part.sort_clause.retain(|_| is_distinct_on || !select.locking_clause.is_empty());
        }

        let Some(mut source) = self.source(&part, site)? else { return Ok(None) };
        if select.limit_count.is_some() && !select.locking_clause.is_empty() {
            let winners = ast::SelectStmt {
                target_list: vec![target(reference(texts.len()), "")],
                from_clause: source.item(true)?,
                sort_clause: clauses.sort_clause.clone(),
                limit_count: Some(part.limit_count.clone().ok_or_else(unknown_limit)?),
                limit_option: select.limit_option,
                ..syntax::empty_select()
            };
            let unlocked = ast::SelectStmt { locking_clause: Vec::new(), ..part };
            source.locking = Some(Locking {
                unlocked: (!skips_locked(select)).then(|| sql_of_select(&unlocked)).transpose()?,
                winners: Query::of(NodeEnum::SelectStmt(winners.into()))?,
            });
        }
        let ast::SelectStmt { distinct_clause, sort_clause, limit_count, limit_offset, limit_option, .. } = clauses;
        let rows = read_back(select, &names, &self.add(source, &facts.found))?;
        Ok(Some(ast::SelectStmt { distinct_clause, sort_clause, limit_count, limit_offset, limit_option, ..rows }))
    }
}

fn unknown_limit() -> Report {
    Report::refusal(
        "the router cannot tell how many rows to lock on each shard",
        "Give LIMIT as a number or a parameter.",
    )
}
