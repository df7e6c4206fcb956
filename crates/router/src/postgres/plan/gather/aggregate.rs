//! A query whose `FROM` and `WHERE` each shard can run. The shards give partial aggregates where that is possible, and
//! otherwise the columns that the rest of the query needs.

use pg_query::protobuf::{self as ast, CoercionForm};
use pg_query::{Node, NodeEnum};

use super::merge::{keys_mut, result_column};
use super::rows::{Column, reference};
use super::{Attempt, Facts, Planner, cte_names};
use crate::postgres::plan::catalog::{Catalog, quoted};
use crate::postgres::plan::scope::Item;
use crate::postgres::plan::syntax::{self, each, inner, is_star, node, sql_of, target, targets, words};
use crate::postgres::plan::tree::{self, Branch};
use crate::postgres::wire::oid::{FLOAT4, FLOAT8, INT8, INTERVAL, MONEY, NUMERIC};

/// Applying one of these to its results on each shard gives its result on all.
const IDEMPOTENT: [&str; 8] = ["min", "max", "bool_and", "bool_or", "every", "bit_and", "bit_or", "bit_xor"];

/// A query in two parts.
struct Division<'a> {
    catalog: &'a Catalog,
    /// Whether the shards aggregate.
    is_partial: bool,
    /// Of the shards' part, once they are known.
    types: &'a [Column],
    columns: Vec<Pushed>,
    /// How many of `columns`, from the first, are the expressions of `GROUP BY`.
    groups: usize,
    is_grouped: bool,
    /// Whether all of those are plain columns. Any other column that the query has outside an aggregate is then one of
    /// them under another name, or depends on a primary key among them, so grouping by it too changes nothing.
    admits_columns: bool,
    admitted: Vec<usize>,
    /// The subqueries that stay in the rest.
    subqueries: Vec<ast::SelectStmt>,
}

/// A column of the shards' part.
struct Pushed {
    sql: String,
    value: NodeEnum,
    is_aggregate: bool,
}

/// The expressions of a `GROUP BY`, also within its grouping sets.
fn grouped(item: &mut NodeEnum) -> Vec<&mut NodeEnum> {
    let is_list = matches!(item, NodeEnum::GroupingSet(_))
        || matches!(item, NodeEnum::RowExpr(row) if row.row_format() == CoercionForm::CoerceImplicitCast);
    if is_list { tree::children_mut(item).into_iter().flat_map(grouped).collect() } else { vec![item] }
}

/// The expression that an item of `GROUP BY` stands for. There a name is that of an input's column first.
fn resolve<'a>(
    item: &'a NodeEnum,
    select: &'a ast::SelectStmt,
    names: &[String],
    inputs: &[Item],
) -> Option<&'a NodeEnum> {
    let Some(place) = result_column(item, names) else { return Some(item) };
    let is_input = |name: &String| inputs.iter().flat_map(|it| &it.columns).any(|it| it.name == *name);
    match syntax::bare_name(item) {
        Some(name) if is_input(name) => Some(item),
        Some(_) if !inputs.iter().all(|it| it.is_complete) => {
            let given = targets(&select.target_list).nth(place)?;
            Some(item).filter(|_| given.name.is_empty() && matches!(inner(&given.val), Some(NodeEnum::ColumnRef(_))))
        }
        _ => inner(&targets(&select.target_list).nth(place)?.val),
    }
}

impl Division<'_> {
    fn push(&mut self, value: &NodeEnum, is_aggregate: bool) -> Option<usize> {
        let sql = sql_of(value).ok()?;
        Some(self.columns.iter().position(|it| it.sql == sql).unwrap_or_else(|| {
            self.columns.push(Pushed { sql, value: value.clone(), is_aggregate });
            self.columns.len() - 1
        }))
    }

    /// Returns the shards' part and the rest, which has yet to get its `FROM`.
    fn divide(&mut self, select: &ast::SelectStmt, names: &[String], inputs: &[Item]) -> Option<[ast::SelectStmt; 2]> {
        let mut rest = select.clone();
        let mut part = ast::SelectStmt {
            with_clause: rest.with_clause.take(),
            from_clause: std::mem::take(&mut rest.from_clause),
            where_clause: rest.where_clause.take(),
            ..syntax::empty_select()
        };
        self.admits_columns = !each(&rest.group_clause).any(|it| matches!(it, NodeEnum::GroupingSet(_)));
        for item in rest.group_clause.nodes_mut().into_iter().flat_map(grouped) {
            // Where the rest has such a value, it could not be told from a constant or a new call of its own.
            let has_column =
                |value: &&NodeEnum| tree::descendants(vec![value]).any(|it| matches!(it, NodeEnum::ColumnRef(_)));
            let value = resolve(item, select, names, inputs).filter(has_column)?;
            self.admits_columns &= matches!(value, NodeEnum::ColumnRef(_));
            *item = reference(self.push(value, false)?);
        }
        self.groups = self.columns.len();

        for (target, name) in rest.target_list.nodes_mut().into_iter().zip(names) {
            let NodeEnum::ResTarget(target) = target else { return None };
            target.name.clone_from(name);
        }
        let keys = keys_mut(&mut rest).into_iter().filter(|key| result_column(key, names).is_none());
        keys.into_iter().try_for_each(|key| self.rewrite(key, false))?;
        let lists = [&mut rest.target_list, &mut rest.window_clause].into_iter().flat_map(Branch::nodes_mut);
        let clauses = [&mut rest.having_clause, &mut rest.limit_count, &mut rest.limit_offset];
        lists.chain(clauses.into_iter().flat_map(Branch::nodes_mut)).try_for_each(|it| self.rewrite(it, false))?;
        rest.group_clause.extend(self.admitted.iter().map(|place| node(reference(*place))));

        let named = |(place, it): (usize, &Pushed)| target(it.value.clone(), &format!("shardwright_{place}"));
        part.target_list = self.columns.iter().enumerate().map(named).collect();
        let keys = self.columns.iter().enumerate().filter(|(_, it)| self.is_partial && !it.is_aggregate);
        part.group_clause = keys.map(|(place, _)| node(syntax::integer(place + 1))).collect();
        Some([part, rest])
    }

    /// Makes an expression one of the shards' columns.
    fn rewrite(&mut self, expression: &mut NodeEnum, is_in_aggregate: bool) -> Option<()> {
        let is_alike = |it: &Pushed| std::mem::discriminant(&it.value) == std::mem::discriminant(expression);
        if self.columns[..self.groups].iter().any(is_alike)
            && let sql = sql_of(expression).ok()?
            && let Some(place) = self.columns[..self.groups].iter().position(|it| it.sql == sql)
        {
            *expression = reference(place);
            return Some(());
        }
        let is_aggregate = match &*expression {
            NodeEnum::ColumnRef(it) => {
                let is_dependant = self.is_grouped && !is_in_aggregate;
                if words(&it.fields).len() < it.fields.len() || (is_dependant && !self.admits_columns) {
                    return None;
                }
                let place = self.push(expression, false)?;
                self.admitted.extend(is_dependant.then_some(place));
                *expression = reference(place);
                return Some(());
            }
            NodeEnum::SelectStmt(select) => {
                self.subqueries.push((**select).clone());
                return Some(());
            }
            NodeEnum::FuncCall(call) => {
                call.over.is_none() && self.catalog.functions.get(*words(&call.funcname).last()?)?.is_aggregate
            }
            other => matches!(other, NodeEnum::JsonArrayAgg(_) | NodeEnum::JsonObjectAgg(_)),
        };
        if is_aggregate && self.is_partial {
            let NodeEnum::FuncCall(call) = &*expression else { return None };
            *expression = syntax::expression(&self.combined(call)?).ok()?;
            return Some(());
        }
        let is_in_aggregate = is_in_aggregate || is_aggregate;
        tree::children_mut(expression).into_iter().try_for_each(|child| self.rewrite(child, is_in_aggregate))
    }

    /// An aggregate's result, from the parts that the shards compute.
    fn combined(&mut self, call: &ast::FuncCall) -> Option<String> {
        let name = *words(&call.funcname).last()?;
        if !self.catalog.functions.get(name)?.is_built_in || !call.agg_order.is_empty() {
            return None;
        }
        let given = quoted(&words(&call.funcname));
        let text = |place: usize| sql_of(&reference(place)).ok();
        let mut partial = |funcname: Vec<Node>| {
            self.push(&NodeEnum::FuncCall(ast::FuncCall { funcname, ..call.clone() }.into()), true)
        };
        let built_in = |name: &str| vec![syntax::word("pg_catalog"), syntax::word(name)];
        match name {
            _ if IDEMPOTENT.contains(&name) && !(call.agg_distinct && name == "bit_xor") => {
                Some(format!("{given}({})", text(partial(call.funcname.clone())?)?))
            }
            // The shards group by the argument too.
            "count" | "sum" | "avg" if call.agg_distinct => {
                let is_star =
                    |it: &&NodeEnum| matches!(it, NodeEnum::ColumnRef(it) if words(&it.fields).len() < it.fields.len());
                let argument = each(&call.args).next().filter(|it| call.agg_filter.is_none() && !is_star(it))?;
                Some(format!("{given}(DISTINCT {})", text(self.push(argument, false)?)?))
            }
            "count" => Some(format!("COALESCE(pg_catalog.sum({}), 0)::bigint", text(partial(built_in("count"))?)?)),
            "sum" => {
                let place = partial(call.funcname.clone())?;
                match self.types.get(place).map_or(NUMERIC, |it| it.type_oid) {
                    INT8 => Some(format!("pg_catalog.sum({})::bigint", text(place)?)),
                    NUMERIC | FLOAT4 | FLOAT8 | INTERVAL | MONEY => Some(format!("pg_catalog.sum({})", text(place)?)),
                    _ => None,
                }
            }
            "avg" => {
                let (sum, count) = (partial(vec![syntax::word("sum")])?, partial(built_in("count"))?);
                let divisor = match self.types.get(sum).map_or(NUMERIC, |it| it.type_oid) {
                    INT8 | NUMERIC => "numeric",
                    FLOAT8 | INTERVAL => "float8",
                    _ => return None,
                };
                Some(format!("pg_catalog.sum({}) / pg_catalog.sum({})::{divisor}", text(sum)?, text(count)?))
            }
            _ => None,
        }
    }
}

impl Planner<'_> {
    /// The query that takes the place of `select`.
    pub(super) fn aggregate(&mut self, select: &ast::SelectStmt, facts: &Facts) -> Attempt<Option<ast::SelectStmt>> {
        if facts.output.input.anchors.is_empty()
            || !select.locking_clause.is_empty()
            || targets(&select.target_list).any(is_star)
        {
            return Ok(None);
        }
        let (names, is_grouped) = (self.names_of(select)?, facts.output.is_grouped);
        // A volatile argument has to be evaluated once for each aggregate.
        for is_partial in [is_grouped && facts.found.volatile_calls == 0, false] {
            let catalog = self.analysis.lookup.catalog;
            let divide = |types| {
                let (columns, groups, admits_columns, admitted, subqueries) = Default::default();
                let mut division = Division {
                    catalog,
                    is_partial,
                    types,
                    columns,
                    groups,
                    is_grouped,
                    admits_columns,
                    admitted,
                    subqueries,
                };
                Some((division.divide(select, &names, &facts.output.input.items)?, division.subqueries))
            };
            let Some(([part, _], subqueries)) = divide(&[]) else { continue };
            if !self.are_closed(&subqueries, &select.with_clause)? {
                continue;
            }
            let input = self.examine_part(&part)?;
            let Some(site) = input.site.filter(|_| !input.found.scans.is_empty()) else { return Ok(None) };
            let Some(source) = self.source(&part, site)? else { continue };
            let Some(([_, rest], _)) = divide(&source.columns) else { continue };
            let from_clause = self.add(source.clone(), &input.found).item(false)?;
            return Ok(Some(ast::SelectStmt { from_clause, ..rest }));
        }
        Ok(None)
    }

    /// Whether the shards can run a part, apart from its grouping.
    fn examine_part(&mut self, part: &ast::SelectStmt) -> Attempt<Facts> {
        let mut input = ast::SelectStmt { group_clause: Vec::new(), ..part.clone() };
        let arguments = targets(&part.target_list).filter_map(|it| inner(&it.val)).flat_map(|value| match value {
            NodeEnum::FuncCall(call) if self.is_aggregate(call) => call.nodes(),
            other => vec![other],
        });
        input.target_list = arguments.map(|it| target(it.clone(), "")).collect();
        self.examine(&input)
    }

    fn is_aggregate(&self, call: &ast::FuncCall) -> bool {
        let name = words(&call.funcname).pop().unwrap_or_default();
        ["count", "sum"].contains(&name)
            || self.analysis.lookup.catalog.functions.get(name).is_some_and(|it| it.is_aggregate)
    }

    fn are_closed(&mut self, subqueries: &[ast::SelectStmt], clause: &Option<ast::WithClause>) -> Attempt<bool> {
        let outer = self.analysis.outer_ctes.len();
        self.analysis.outer_ctes.extend(cte_names(clause));
        let closed = subqueries.iter().try_fold(true, |all, it| Ok(all && self.examine(it)?.is_closed(true)));
        self.analysis.outer_ctes.truncate(outer);
        closed
    }
}
