//! Replaces the tables in a `FROM` by their rows, which are fetched with the conditions and columns that matter.

use std::collections::BTreeSet;
use std::sync::Arc;

use pg_query::NodeEnum;
use pg_query::protobuf::{self as ast, JoinType};

use super::merge::result_column;
use super::rows::{Column, Site};
use super::{Attempt, Halt, Planner, go_on};
use crate::postgres::error::Report;
use crate::postgres::plan::catalog::{Relation, Table, View, name_of};
use crate::postgres::plan::place::still_trimming;
use crate::postgres::plan::syntax::{self, alias_of, column, each, inner, is_star, node, target, targets, words};
use crate::postgres::plan::tree::{self, Branch};

/// Their values mean nothing on another shard.
const SYSTEM_COLUMNS: [&str; 6] = ["ctid", "tableoid", "xmin", "xmax", "cmin", "cmax"];
/// They have no equality.
const UNGROUPABLE: [&str; 8] = ["json", "xml", "point", "box", "path", "polygon", "circle", "lseg"];

/// The columns that a statement names, anywhere. That is more than a table has to give, but never less.
#[derive(Default)]
pub struct Names {
    /// Each with its table's alias, or an empty one. `*` is an empty name.
    columns: BTreeSet<(String, String)>,
    has_natural_join: bool,
}

impl Names {
    pub fn of(nodes: Vec<&NodeEnum>) -> Self {
        let mut names = Self::default();
        names.add(nodes);
        names
    }

    pub fn add(&mut self, nodes: Vec<&NodeEnum>) {
        for node in tree::descendants(nodes) {
            match node {
                NodeEnum::ColumnRef(it) => {
                    let mut parts = words(&it.fields);
                    parts.resize(it.fields.len(), "");
                    let [name, alias] = [(); 2].map(|()| parts.pop().unwrap_or_default().to_owned());
                    self.columns.insert((alias, name));
                }
                NodeEnum::JoinExpr(join) => {
                    self.has_natural_join |= join.is_natural;
                    self.columns.extend(words(&join.using_clause).into_iter().map(|it| (String::new(), it.into())));
                }
                _ => {}
            }
        }
    }

    pub fn has(&self, alias: &str, name: &str) -> bool {
        ["", alias].iter().any(|alias| self.columns.contains(&((*alias).into(), name.into())))
    }

    pub fn has_anywhere(&self, name: &str) -> bool {
        self.columns.iter().any(|(_, it)| it == name)
    }

    /// Whether the statement takes a table's rows whole: as `t`, as `t.*`, or as `t.function`.
    fn has_row(&self, alias: &str, columns: &[&str]) -> bool {
        let is_row = |(of, name): &(String, String)| match of.as_str() {
            "" => name == alias && !columns.contains(&alias),
            of => of == alias && !columns.contains(&name.as_str()),
        };
        self.has_natural_join || self.columns.iter().any(is_row)
    }
}

/// What the query around a `FROM` item asks of it.
#[derive(Clone)]
pub struct Enclosing<'a> {
    /// A row of the item matters only if it meets those of these that are about it alone.
    pub conditions: Vec<&'a NodeEnum>,
    pub has_star: bool,
    pub is_locking: bool,
    pub is_nested: bool,
}

/// A table that has been replaced by its rows.
pub struct Fetched {
    alias: String,
    table: Arc<Table>,
    columns: Vec<Column>,
}

/// A query may use all columns of a table by whose primary key it groups, but rows from parameters have no such key.
pub fn group_by_dependants(select: &mut ast::SelectStmt, fetched: &[Fetched]) {
    if each(&select.group_clause).any(|it| matches!(it, NodeEnum::GroupingSet(_))) {
        return;
    }
    let list: Vec<&ast::ResTarget> = targets(&select.target_list).take_while(|it| !is_star(it)).collect();
    let resolved = each(&select.group_clause).filter_map(|item| match result_column(item, &[]) {
        Some(place) => inner(&list.get(place)?.val),
        None => Some(item),
    });
    let groups = Names::of(resolved.filter(|it| matches!(it, NodeEnum::ColumnRef(_))).collect());
    let lists = [&select.target_list, &select.sort_clause, &select.distinct_clause, &select.window_clause];
    let used = Names::of(lists.into_iter().flat_map(Branch::nodes).chain(select.having_clause.nodes()).collect());
    for Fetched { alias, table, columns } in fetched {
        if table.primary_key.is_empty() || !table.primary_key.iter().all(|name| groups.has(alias, name)) {
            continue;
        }
        let is_wanted = |it: &&Column| {
            (used.has(alias, &it.name) || used.has(alias, ""))
                && !UNGROUPABLE.contains(&it.sql_type.trim_end_matches("[]"))
        };
        select.group_clause.extend(columns.iter().filter(is_wanted).map(|it| node(column(&[alias, &it.name]))));
    }
}

fn as_subquery(select: ast::SelectStmt, aliasname: &str, colnames: Vec<pg_query::Node>) -> NodeEnum {
    let alias = Some(ast::Alias { aliasname: aliasname.into(), colnames });
    let subquery = Some(node(NodeEnum::SelectStmt(select.into())).into());
    NodeEnum::RangeSubselect(ast::RangeSubselect { lateral: false, subquery, alias }.into())
}

fn cannot_lock() -> Halt {
    let message = "the router cannot lock the rows of a join or a subquery that spans shards";
    Report::refusal(message, "Find their ids first, and lock them by those.").into()
}

impl Planner<'_> {
    pub(super) fn from(&mut self, items: Vec<&mut NodeEnum>, enclosing: &Enclosing) -> Attempt<Vec<Fetched>> {
        let mut fetched = Vec::new();
        items.into_iter().try_for_each(|item| self.item(item, enclosing, &mut fetched))?;
        Ok(fetched)
    }

    fn item(&mut self, item: &mut NodeEnum, enclosing: &Enclosing, fetched: &mut Vec<Fetched>) -> Attempt {
        match item {
            NodeEnum::JoinExpr(join) => self.join(join, enclosing, fetched),
            NodeEnum::RangeVar(_) | NodeEnum::RangeTableSample(_) => go_on(self.relation(item, enclosing, fetched)),
            NodeEnum::RangeSubselect(it) => {
                let (is_nested, before) = (enclosing.is_nested || it.lateral, self.sources.len());
                self.subqueries(item, is_nested)?;
                if enclosing.is_locking && self.sources.len() > before { Err(cannot_lock()) } else { Ok(()) }
            }
            _ => self.subqueries(item, true),
        }
    }

    fn join(&mut self, join: &mut ast::JoinExpr, enclosing: &Enclosing, fetched: &mut Vec<Fetched>) -> Attempt {
        let (kind, merged) = (join.jointype(), words(&join.using_clause));
        let is_merged =
            |it: &NodeEnum| syntax::bare_name(it).is_some_and(|it| join.is_natural || merged.contains(&&**it));
        let mut outer = enclosing.conditions.clone();
        outer.retain(|it| join.alias.is_none() && !tree::descendants(vec![it]).any(is_merged));
        // An outer join keeps the rows of one side whatever its condition says, and makes up rows for the other.
        let own = syntax::conjuncts(inner(&join.quals));
        let conditions = match kind {
            JoinType::JoinInner => [(); 2].map(|()| [&outer[..], &own].concat()),
            JoinType::JoinLeft => [outer, own],
            JoinType::JoinRight => [own, outer],
            _ => Default::default(),
        };
        let (has_star, before) = (enclosing.has_star || join.alias.is_some(), fetched.len());
        for (side, conditions) in [&mut join.larg, &mut join.rarg].into_iter().zip(conditions) {
            let enclosing = Enclosing { conditions, has_star, ..*enclosing };
            side.nodes_mut().into_iter().try_for_each(|item| self.item(item, &enclosing, fetched))?;
        }
        fetched.truncate(if join.alias.is_some() { before } else { fetched.len() });
        join.quals.nodes_mut().into_iter().try_for_each(|condition| self.subqueries(condition, true))
    }

    /// Whether a shard can apply a condition to a table, and would find the same as the rest of the statement does.
    fn is_about(&mut self, condition: &NodeEnum, alias: &str, columns: &[&str]) -> bool {
        let mut has_column = false;
        let fits = tree::descendants(vec![condition]).all(|node| match node {
            NodeEnum::ColumnRef(it) => {
                has_column = true;
                match (&words(&it.fields)[..], it.fields.len()) {
                    ([name], 1) => columns.contains(name),
                    ([of, name], 2) => *of == alias && columns.contains(name),
                    _ => false,
                }
            }
            NodeEnum::FuncCall(call) => {
                let name = words(&call.funcname).pop().unwrap_or_default();
                !name.starts_with("pg_") && self.analysis.lookup.function(name).is_some_and(|it| !it.is_volatile)
            }
            other => !matches!(other, NodeEnum::SelectStmt(_)) && tree::children(other).is_some(),
        });
        fits && has_column
    }

    /// A query for what the statement needs of a table or a view with these columns.
    fn scan(
        &mut self,
        item: &NodeEnum,
        relation: &ast::RangeVar,
        columns: &[&str],
        enclosing: &Enclosing,
    ) -> ast::SelectStmt {
        let (alias, mut scan) = (alias_of(relation), syntax::empty_select());
        scan.from_clause = vec![node(item.clone())];
        let is_renamed = relation.alias.as_ref().is_some_and(|it| !it.colnames.is_empty());
        scan.target_list = if is_renamed || enclosing.has_star || self.names.has_row(alias, columns) {
            let fields = vec![node(NodeEnum::AStar(ast::AStar {}))];
            vec![target(NodeEnum::ColumnRef(ast::ColumnRef { fields, location: -1 }), "")]
        } else {
            columns.iter().filter(|name| self.names.has(alias, name)).map(|name| target(column(&[name]), "")).collect()
        };
        for condition in enclosing.conditions.iter().filter(|_| !is_renamed) {
            if self.is_about(condition, alias, columns) {
                syntax::add_condition(&mut scan.where_clause, (*condition).clone());
            }
        }
        scan
    }

    fn relation(&mut self, item: &mut NodeEnum, enclosing: &Enclosing, fetched: &mut Vec<Fetched>) -> Attempt {
        let named = if let NodeEnum::RangeTableSample(it) = &*item { inner(&it.relation) } else { Some(&*item) };
        let Some(NodeEnum::RangeVar(relation)) = named.cloned() else { return Ok(()) };
        if relation.schemaname.is_empty() && self.analysis.outer_ctes.contains(&relation.relname) {
            return Ok(());
        }
        let (alias, known) = (alias_of(&relation), self.analysis.lookup.relation(name_of(&relation)));
        let columns: Vec<&str> = match known {
            Relation::Table(table) => table.filled(Vec::new()),
            Relation::View(view) => view.columns.iter().map(String::as_str).collect(),
            _ => return Ok(()),
        };
        let scan = self.scan(item, &relation, &columns, enclosing);
        let facts = self.examine(&scan)?;
        let system_column = SYSTEM_COLUMNS.into_iter().find(|name| self.names.has(alias, name));
        let stays = enclosing.is_locking || system_column.is_some() || facts.site.is_none();
        if !self.needs_rows(&facts.found) || (facts.found.scans.is_empty() && stays) {
            return Ok(());
        }
        if enclosing.is_locking {
            return Err(cannot_lock());
        }
        if let Some(name) = system_column {
            return Err(Report::refusal(format!("{name} means nothing across shards"), "Use the primary key.").into());
        }
        let source = facts.site.clone().map(|site| self.source(&scan, site)).transpose()?.flatten();
        *item = match (source, known) {
            (Some(source), _) => {
                let source = self.add(source, &facts.found);
                if let Relation::Table(table) = known {
                    fetched.push(Fetched {
                        alias: alias.into(),
                        table: table.clone(),
                        columns: source.columns.clone(),
                    });
                }
                as_subquery(source.select()?, alias, Vec::new())
            }
            (None, Relation::View(view)) if !view.is_materialized => self.expand(view, &relation, scan)?,
            (None, _) if self.conditions.is_trimming => return Err(still_trimming().into()),
            (None, Relation::View(_)) => {
                let message =
                    format!("each shard has filled materialized view {} from its own rows alone", relation.relname);
                return Err(Report::refusal(message, "Use a view, or a table that INSERT ... SELECT fills.").into());
            }
            (None, _) => {
                let message = format!("a policy of {} reads rows that may be on other shards", relation.relname);
                return Err(Report::refusal(
                    message,
                    "Have the policy compare keys, or choose a shard with shardwright.key.",
                )
                .into());
            }
        };
        Ok(())
    }

    /// Puts a view's definition in its place. `scan` is what the statement needs of it.
    fn expand(&mut self, view: &View, relation: &ast::RangeVar, mut scan: ast::SelectStmt) -> Attempt<NodeEnum> {
        let mut definition = syntax::select(&view.definition)?;
        let outer_ctes = std::mem::take(&mut self.analysis.outer_ctes);
        let names = std::mem::replace(&mut self.names, Names::of(definition.nodes()));
        // A table that stayed might have the name of one of the statement's common table expressions.
        let has_snapshot = self.conditions.has_snapshot;
        self.conditions.has_snapshot &= outer_ctes.is_empty();
        let planned = self.examine(&definition).and_then(|facts| {
            if facts.found.is_restricted && !view.reads_as_client {
                let message =
                    format!("view {} combines rows of several shards with its owner's rights", relation.relname);
                return Err(
                    Report::refusal(message, "Give it security_invoker, and let the role read its tables.").into()
                );
            }
            self.query(&mut definition, false)
        });
        (self.analysis.outer_ctes, self.names, self.conditions.has_snapshot) = (outer_ctes, names, has_snapshot);

        // A server checks the rights on the view itself, by a query that has no rows.
        scan.where_clause = Some(node(syntax::expression("false")?).into());
        let check = ast::SelectStmt {
            from_clause: vec![node(as_subquery(scan, "view", Vec::new()))],
            ..syntax::empty_select()
        };
        if let Some(source) = self.source(&check, Site::One)? {
            self.add(source, &Default::default());
        }
        let given = relation.alias.iter().flat_map(|alias| &alias.colnames).cloned();
        let names = given.clone().chain(view.columns.iter().skip(given.count()).map(|name| syntax::word(name)));
        planned.map(|()| as_subquery(definition, alias_of(relation), names.collect()))
    }
}
