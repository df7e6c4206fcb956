//! A write that reads rows of other shards. What it reads is replaced by those rows, and it is then routed as any other.

use pg_query::protobuf::{self as ast, SubLinkType};
use pg_query::{Node, NodeEnum};

use super::merge::read_back;
use super::rows::Site;
use super::tables::{Enclosing, Names};
use super::{Attempt, Halt, Planner, Wanted};
use crate::postgres::error::Report;
use crate::postgres::plan::catalog::{Relation, Table, name_of, quoted};
use crate::postgres::plan::query::Findings;
use crate::postgres::plan::scope::Scope;
use crate::postgres::plan::syntax::{self, alias_of, inner, is_star, node, target, targets, words};
use crate::postgres::plan::tree::{self, Branch};
use crate::postgres::plan::write::{assigned, rows};

/// The clauses that `UPDATE` and `DELETE` have in common.
struct Change<'a> {
    relation: &'a ast::RangeVar,
    with: &'a mut Option<ast::WithClause>,
    from: &'a mut Vec<Node>,
    condition: &'a mut Option<Box<Node>>,
    returning: &'a mut Option<ast::ReturningClause>,
}

/// Whether a condition chooses the rows to change by their primary key.
fn picks_by_key(condition: &NodeEnum, alias: &str, table: &Table) -> bool {
    let sides = match condition {
        NodeEnum::SubLink(it) if it.sub_link_type() == SubLinkType::AnySublink && it.oper_name.is_empty() => {
            it.testexpr.nodes()
        }
        NodeEnum::AExpr(it) if words(&it.name) == ["="] => it.nodes(),
        _ => return false,
    };
    let columns = sides.into_iter().flat_map(|it| if let NodeEnum::RowExpr(row) = it { row.nodes() } else { vec![it] });
    let names = Names::of(columns.filter(|it| matches!(it, NodeEnum::ColumnRef(_))).collect());
    table.primary_key.iter().all(|name| names.has(alias, name))
}

impl<'a> Planner<'a> {
    pub(super) fn write(&mut self, statement: &mut NodeEnum) -> Attempt {
        if self.names.has_anywhere("ctid") {
            return Err(Report::refusal("ctid means nothing across shards", "Use the primary key.").into());
        }
        self.analysis.write(statement, &Scope::default());
        let found = self.findings()?;
        self.is_repeated = true;
        let (relation, with, from, condition, returning, assignments) = match statement {
            NodeEnum::InsertStmt(insert) => return self.insert(insert),
            NodeEnum::UpdateStmt(it) => {
                let ast::UpdateStmt { relation, with_clause, from_clause, where_clause, returning_clause, target_list } =
                    &mut **it;
                (relation, with_clause, from_clause, where_clause, returning_clause, target_list.nodes_mut())
            }
            NodeEnum::DeleteStmt(it) => {
                let ast::DeleteStmt { relation, with_clause, using_clause, where_clause, returning_clause } = &mut **it;
                (relation, with_clause, using_clause, where_clause, returning_clause, Vec::new())
            }
            _ => return Err(syntax::unexpected().into()),
        };
        let relation = relation.as_ref().ok_or_else(syntax::unexpected)?;
        let mut change = Change { relation, with, from, condition, returning };
        self.keep_to_snapshot(&mut change, &found)?;
        self.ctes(change.with, false)?;
        let enclosing = Enclosing {
            conditions: syntax::conjuncts(inner(change.condition)),
            has_star: change.returning.iter().flat_map(|it| targets(&it.exprs)).any(is_star),
            is_locking: false,
            is_nested: false,
        };
        self.from(change.from.nodes_mut(), &enclosing)?;
        let expressions = [change.condition.nodes_mut(), change.returning.nodes_mut(), assignments];
        expressions.into_iter().flatten().try_for_each(|it| self.subqueries(it, true))
    }

    fn table(&mut self, relation: &ast::RangeVar) -> Attempt<&'a Table> {
        match self.analysis.lookup.relation(name_of(relation)) {
            Relation::Table(table) => Ok(table),
            _ => Err(syntax::unexpected().into()),
        }
    }

    /// The write runs after its sources were read. It has to leave alone the rows that did not meet its condition then.
    fn keep_to_snapshot(&mut self, change: &mut Change, found: &Findings) -> Attempt {
        let (table, alias) = (self.table(change.relation)?, alias_of(change.relation));
        let reads_others = found.scans.len() > usize::from(table.key.is_some());
        let is_picked = !table.primary_key.is_empty()
            && syntax::conjuncts(inner(change.condition)).into_iter().any(|it| picks_by_key(it, alias, table));
        if self.conditions.has_snapshot || !reads_others || is_picked || found.has_locks {
            return Ok(());
        }
        let key: Vec<String> = table.primary_key.iter().map(|name| quoted(&[alias, name])).collect();
        let mut then = syntax::select(&format!("SELECT {}", key.join(", ")))?;
        then.from_clause =
            [node(NodeEnum::RangeVar(change.relation.clone()))].into_iter().chain(change.from.clone()).collect();
        then.where_clause = change.condition.clone();
        let with_ctes = ast::SelectStmt { with_clause: change.with.clone(), ..then.clone() };
        if key.is_empty() || self.examine(&with_ctes)?.found.volatile_calls > 0 {
            return Err(Report::refusal(
                "a write that reads other shards needs a primary key, and a condition without volatile functions",
                "Run it under REPEATABLE READ.",
            )
            .into());
        }
        let NodeEnum::SubLink(mut met) = syntax::expression(&format!("({}) IN (SELECT)", key.join(", ")))? else {
            return Err(syntax::unexpected().into());
        };
        met.subselect = Some(node(NodeEnum::SelectStmt(then.into())).into());
        self.names.add(met.testexpr.nodes());
        syntax::add_condition(change.condition, NodeEnum::SubLink(met));
        Ok(())
    }

    fn insert(&mut self, insert: &mut ast::InsertStmt) -> Attempt {
        if rows(insert).is_none()
            && let Some(NodeEnum::SelectStmt(source)) = inner(&insert.select_stmt)
        {
            let mut source = (**source).clone();
            if insert.with_clause.is_some() && source.with_clause.is_some() {
                source = self.enclose(source)?;
            }
            source.with_clause = source.with_clause.or(insert.with_clause.take());
            self.add_key(insert, &mut source)?;
            self.evaluate_once(&mut source)?;
            let clauses = [insert.on_conflict_clause.nodes_mut(), insert.returning_clause.nodes_mut()];
            insert.select_stmt = Some(node(NodeEnum::SelectStmt(source.into())).into());
            return clauses.into_iter().flatten().try_for_each(|it| self.subqueries(it, true));
        }
        self.ctes(&mut insert.with_clause, false)?;
        let ast::InsertStmt { select_stmt, on_conflict_clause, returning_clause, .. } = insert;
        let values = select_stmt.nodes_mut().into_iter().flat_map(tree::children_mut).collect();
        let expressions = [values, on_conflict_clause.nodes_mut(), returning_clause.nodes_mut()];
        expressions.into_iter().flatten().try_for_each(|it| self.subqueries(it, true))
    }

    fn enclose(&self, select: ast::SelectStmt) -> Attempt<ast::SelectStmt> {
        Ok(syntax::select(&format!("SELECT * FROM ({}) AS source", syntax::sql_of_select(&select)?))?)
    }

    /// A key that comes from its column's default has to be known before the rows can be sent to their shards.
    fn add_key(&mut self, insert: &mut ast::InsertStmt, source: &mut ast::SelectStmt) -> Attempt {
        let table = self.table(insert.relation.as_ref().ok_or_else(syntax::unexpected)?)?;
        let listed =
            |name: &str| node(NodeEnum::ResTarget(ast::ResTarget { name: name.into(), ..Default::default() }.into()));
        let Some((key, default)) = table.key_column().and_then(|key| Some((&key.name, key.default.as_ref()?))) else {
            return Ok(());
        };
        if insert.cols.is_empty() {
            insert.cols = table.columns.iter().take(self.names_of(source)?.len()).map(|it| listed(&it.name)).collect();
        }
        if !assigned(&insert.cols).contains(&key.as_str()) {
            if source.larg.is_some() || !source.distinct_clause.is_empty() || !source.values_lists.is_empty() {
                *source = self.enclose(source.clone())?;
            }
            source.target_list.push(target(syntax::expression(default)?, "shardwright_key"));
            insert.cols.push(listed(key));
            insert.r#override = ast::OverridingKind::OverridingSystemValue.into();
        }
        Ok(())
    }

    /// Has one shard evaluate a query, so that all get the same rows from it.
    pub(super) fn evaluate_once(&mut self, select: &mut ast::SelectStmt) -> Attempt {
        let (given, found) = (select.clone(), self.examine(select)?.found);
        self.is_repeated = false;
        let planned = self.query(select, false);
        self.is_repeated = true;
        planned?;
        if self.wanted != Wanted::default() || self.analysis.lookup.missing != Default::default() {
            return Err(Halt::Lookup);
        }
        if let Some(source) = self.source(select, Site::Step)? {
            let names: Vec<String> = source.columns.iter().map(|column| column.name.clone()).collect();
            *select = read_back(&given, &names, &self.add(source, &found))?;
        }
        Ok(())
    }
}
