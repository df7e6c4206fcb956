//! Finds the scans of split tables in a query, and the conditions that confine each to some keys or to the shard of
//! another scan's rows.

use std::ops::Range;
use std::sync::Arc;

use pg_query::protobuf::{self as ast, AExprKind, BoolExprType, JoinType, SubLinkType};
use pg_query::{Node, NodeEnum};

use super::catalog::{Lookup, Relation, Table, name_of};
use super::key::{Key, KeyType, Term};
use super::scope::{Column, Item, Origin, ScanId, Scope};
use super::syntax::{self, constant, each, inner, targets, words};
use super::{Effects, Explain, Setting, tree};
use crate::postgres::error::{Report, sqlstate};

/// Views and common table expressions are planned at each use, and a few lines can use them millions of times.
const EXPANSION_LIMIT: usize = 1000;

pub struct Scan {
    pub table: Arc<Table>,
    /// The keys that conditions confine it to directly.
    pub keys: Option<Vec<Key>>,
}

/// What one statement uses.
#[derive(Default)]
pub struct Findings {
    pub scans: Vec<Scan>,
    /// Pairs in which the second scan's rows matter only if they share a shard with the first's.
    pub links: Vec<(ScanId, ScanId)>,
    pub needs_first: Option<&'static str>,
    /// What it uses that any shard has, but for which clients should always see the same shard.
    pub prefers_first: Option<&'static str>,
    /// A function that may read split tables.
    pub opaque_function: Option<String>,
    /// Whether equal data may give different results on two shards.
    pub varies: bool,
    /// Whether they may even at one moment, as with `random()` or `LIMIT`.
    pub is_random: bool,
    pub setting: Option<Setting>,
    /// Whether running it again would do more, or give other values, than changing settings does.
    pub is_unrepeatable: bool,
    /// Whether it calls a function that runs DDL.
    pub defines: bool,
    /// How many of `scans` are in policies.
    pub policies_scans: usize,
    pub writes_whole: bool,
    pub writes_split: bool,
    pub refusal: Option<Report>,
    /// Whether the query that is being walked has an aggregate.
    aggregates: bool,
    /// For each window of that query, the columns by which it is partitioned.
    windows: Vec<Vec<Origin>>,
    /// The first scan whose columns an aggregate takes, in that query or its subqueries.
    aggregated: Option<ScanId>,
    pub volatile_calls: usize,
    /// Whether one of them may do more than give a new value.
    pub has_side_effects: bool,
    pub reads_whole: bool,
    pub reads_catalogs: bool,
    /// Whether it uses a table of which another role might see more.
    pub is_restricted: bool,
    pub has_locks: bool,
    /// Whether a name in it may stand for a column of an enclosing query.
    pub has_outer_columns: bool,
    pub has_outer_ctes: bool,
    /// Whether a subquery that a server would run once could give each shard another value.
    pub has_volatile_subquery: bool,
    expansions: usize,
}

pub struct Analysis<'a> {
    pub sql: &'a str,
    literals: &'a [Range<usize>],
    /// Within a view, positions are in its definition.
    pub is_in_view: bool,
    /// The common table expressions of the queries around the one that is walked.
    pub outer_ctes: Vec<String>,
    expanding: Vec<*const ast::CommonTableExpr>,
    in_policies_of: Vec<String>,
    pub lookup: Lookup<'a>,
    pub effects: Effects,
    pub explain: Option<Explain>,
    pub found: Findings,
}

/// A `FROM` clause, or a part of one.
#[derive(Default)]
pub struct Input {
    pub items: Vec<Item>,
    /// The scans from which each of its rows has exactly one row.
    pub anchors: Vec<ScanId>,
}

/// A query's result.
#[derive(Default)]
pub struct Output {
    pub item: Item,
    pub input: Input,
    /// Whether it has an aggregate, `GROUP BY` or `HAVING`.
    pub is_grouped: bool,
    /// For each step that makes one value of several rows, the columns in which those rows are equal.
    pub partitions: Vec<Vec<Origin>>,
    /// The same for `DISTINCT`.
    distinct: Option<Vec<Origin>>,
    /// Whether rows of several shards have to be put in order, or counted off.
    is_ordered: bool,
    has_limit: bool,
}

/// These are volatile, but nothing shows how often they were called.
const HARMLESS: [&str; 6] = ["random", "random_normal", "clock_timestamp", "gen_random_uuid", "uuidv4", "uuidv7"];

fn is_equality(operator: &[Node]) -> bool {
    matches!(words(operator)[..], ["="] | ["pg_catalog", "="])
}

/// Whether a `FOR UPDATE OF` names one.
fn locks_whole_table(select: &ast::SelectStmt, items: &[Item]) -> bool {
    let is_whole =
        |name: &str| items.iter().any(|it| it.alias == name && it.columns.iter().all(|it| it.origin.is_none()));
    each(&select.locking_clause).any(|clause| {
        let NodeEnum::LockingClause(clause) = clause else { return false };
        each(&clause.locked_rels).any(|it| matches!(it, NodeEnum::RangeVar(it) if is_whole(&it.relname)))
    })
}

impl<'a> Analysis<'a> {
    pub fn new(sql: &'a str, literals: &'a [Range<usize>], lookup: Lookup<'a>) -> Self {
        let (effects, found, is_in_view, outer_ctes, expanding, in_policies_of, explain) = Default::default();
        Self { sql, literals, is_in_view, outer_ctes, expanding, in_policies_of, lookup, effects, explain, found }
    }

    pub fn refuse(&mut self, report: Report) {
        self.found.refusal.get_or_insert(report);
    }

    /// Walks a `WITH` clause's writes, which run whether or not they are used, and then what follows the clause.
    pub fn with_ctes<T>(
        &mut self,
        clause: Option<&ast::WithClause>,
        outer: &Scope,
        body: impl FnOnce(&mut Self, &Scope) -> T,
    ) -> T {
        let Some(clause) = clause else { return body(self, outer) };
        let ctes = each(&clause.ctes)
            .filter_map(|it| if let NodeEnum::CommonTableExpr(cte) = it { Some(&**cte) } else { None });
        let ctes: Vec<_> = ctes.collect();
        let scope = Scope { items: &[], ctes: &ctes, is_recursive: clause.recursive, outer: Some(outer) };
        for (place, cte) in ctes.iter().enumerate() {
            if let Some(write) = inner(&cte.ctequery).filter(|query| !matches!(query, NodeEnum::SelectStmt(_))) {
                self.write(write, &scope.of_cte(place));
                self.effects.writes = true;
            }
        }
        body(self, &scope)
    }

    pub fn subquery(&mut self, query: Option<&NodeEnum>, scope: &Scope) -> Output {
        let Some(NodeEnum::SelectStmt(select)) = query else { return Output::default() };
        let before = (self.found.scans.len(), self.found.volatile_calls);
        let output = self.select(select, scope);
        self.found.has_volatile_subquery |= self.found.scans.len() == before.0 && self.found.volatile_calls > before.1;
        output
    }

    pub fn select(&mut self, select: &ast::SelectStmt, outer: &Scope) -> Output {
        let of_outer = (std::mem::take(&mut self.found.aggregates), std::mem::take(&mut self.found.windows));
        let (first, aggregated) = (self.found.scans.len(), self.found.aggregated.take());
        let output = self.with_ctes(select.with_clause.as_ref(), outer, |this, scope| this.select_body(select, scope));
        // An aggregate of an outer query's column belongs to that query.
        let of_outer_column = self.found.aggregated.filter(|scan| *scan < first);
        let has_outer_aggregate = of_outer_column.is_some() || (self.found.aggregates && select.from_clause.is_empty());
        self.found.aggregated = aggregated.into_iter().chain(of_outer_column).min();
        (self.found.aggregates, self.found.windows) = (of_outer.0 || has_outer_aggregate, of_outer.1);
        output
    }

    fn select_body(&mut self, select: &ast::SelectStmt, outer: &Scope) -> Output {
        let first = self.found.scans.len();
        [&select.larg, &select.rarg].into_iter().flatten().for_each(|arm| _ = self.select(arm, outer));
        let input = self.from(each(&select.from_clause), Input::default(), outer);
        let (scope, own) = (outer.with(&input.items), first..self.found.scans.len());
        self.condition(inner(&select.where_clause), &scope, &own);
        // A name that stands alone in these may be that of a result's column.
        let is_result = |it: &&NodeEnum| targets(&select.target_list).any(|of| syntax::bare_name(it) == Some(&of.name));
        let keys =
            [&select.group_clause, &select.sort_clause, &select.distinct_clause].into_iter().flat_map(|it| each(it));
        let is_own = |it: &&NodeEnum| select.larg.is_some() && syntax::bare_name(it).is_some();
        let lists =
            [&select.target_list, &select.window_clause, &select.values_lists].into_iter().flat_map(|it| each(it));
        let lists = lists.chain(keys.filter(|it| !is_result(it) && !is_own(it)));
        let single = [&select.having_clause, &select.limit_count, &select.limit_offset].into_iter().filter_map(inner);
        lists.chain(single).for_each(|expression| self.expression(expression, &scope));
        if !select.locking_clause.is_empty() {
            (self.found.prefers_first, self.found.has_locks) = (Some("locks on rows of whole tables"), true);
        }
        if locks_whole_table(select, &input.items) {
            self.found.needs_first = Some("locks on rows of whole tables");
        }

        let is_grouped = !select.group_clause.is_empty();
        let has_sets = each(&select.group_clause).any(|it| matches!(it, NodeEnum::GroupingSet(_)));
        let has_limit = select.limit_count.is_some() || select.limit_offset.is_some();
        let picks_rows = has_limit || each(&select.distinct_clause).next().is_some();
        self.found.varies |= picks_rows;
        self.found.is_random |= picks_rows;
        let mut item = self.columns(&select.target_list, &scope);
        for origin in item.columns.iter_mut().filter_map(|column| column.origin.as_mut()) {
            origin.takes_conditions &= !(picks_rows || has_sets || !self.found.windows.is_empty());
        }
        item.is_complete &= !select.target_list.is_empty();
        let is_grouped = is_grouped || self.found.aggregates || select.having_clause.is_some();
        let mut partitions = self.found.windows.clone();
        if has_sets || select.larg.is_some() {
            partitions.push(Vec::new());
        } else if is_grouped {
            partitions.push(self.groups(&select.group_clause, &item, &scope));
        }
        let distinct = (!select.distinct_clause.is_empty()).then(|| match each(&select.distinct_clause).next() {
            None => item.columns.iter().filter_map(|column| column.origin).collect(),
            // Which row stays depends on an order, so this is looked at no further.
            Some(_) => Vec::new(),
        });
        let is_ordered = !select.sort_clause.is_empty()
            || select.limit_offset.is_some()
            || (has_limit && !select.locking_clause.is_empty());
        Output { item, input, is_grouped, partitions, distinct, is_ordered, has_limit }
    }

    fn groups(&mut self, clause: &[Node], output: &Item, scope: &Scope) -> Vec<Origin> {
        let origins = each(clause).filter_map(|expression| match expression {
            NodeEnum::AConst(_) => {
                self.effects.depends_on_literals |= !self.is_in_view;
                let place = constant(expression)?.parse::<usize>().ok()?.checked_sub(1)?;
                output.columns.get(place).filter(|_| output.is_complete)?.origin
            }
            _ => self.origin(expression, scope),
        });
        origins.collect()
    }

    /// The anchors of a query's input by which each of these partitions keeps to one shard.
    pub fn anchors_within<'o>(
        &self,
        output: &Output,
        partitions: impl Iterator<Item = &'o Vec<Origin>> + Clone,
    ) -> Vec<ScanId> {
        let is_kept = |scan: &ScanId| {
            let decides_shard = |origin: &Origin| origin.scan == *scan && self.share_a_shard(*origin, *origin);
            partitions.clone().all(|columns| columns.iter().any(decides_shard))
        };
        output.input.anchors.iter().copied().filter(is_kept).collect()
    }

    /// Those for which the query's result is that of each shard, one after the other.
    pub fn anchors_of(&self, output: &Output) -> Vec<ScanId> {
        let anchors = self.anchors_within(output, output.partitions.iter().chain(&output.distinct));
        if output.is_ordered { Vec::new() } else { anchors }
    }

    fn columns(&self, list: &[Node], scope: &Scope) -> Item {
        let mut item = Item { is_complete: true, ..Item::default() };
        for target in targets(list) {
            let value = inner(&target.val);
            let fields = if let Some(NodeEnum::ColumnRef(it)) = value { &it.fields[..] } else { &[] };
            let names = words(fields);
            if names.len() < fields.len() {
                for source in scope.items.iter().filter(|it| names.last().is_none_or(|alias| it.alias == *alias)) {
                    // `USING` also moves a column to the front.
                    item.is_complete &= source.is_complete && source.columns.iter().all(|it| !it.is_merged);
                    let columns = source.columns.iter().filter(|it| !it.is_merged || !names.is_empty());
                    item.columns.extend(columns.map(|it| Column::new(&it.name, it.origin)));
                }
                continue;
            }
            let name = Some(target.name.as_str()).filter(|name| !name.is_empty()).or(names.last().copied());
            // PostgreSQL derives a name from other expressions, and expands `(row).*`.
            item.is_complete &= name.is_some() || matches!(value, Some(NodeEnum::AConst(_) | NodeEnum::ParamRef(_)));
            item.columns.push(Column::new(name.unwrap_or_default(), value.and_then(|it| self.origin(it, scope))));
        }
        item
    }

    /// Adds the items of a `FROM` clause to `input`.
    pub fn from<'n>(&mut self, clause: impl Iterator<Item = &'n NodeEnum>, mut input: Input, outer: &Scope) -> Input {
        for node in clause {
            let next = self.source(node, outer, &outer.with(&input.items));
            input.items.extend(next.items);
            input.anchors.extend(next.anchors);
        }
        input
    }

    /// `lateral` has the items to its left too.
    fn source(&mut self, node: &NodeEnum, outer: &Scope, lateral: &Scope) -> Input {
        let opaque = |name: &str, alias: &Option<ast::Alias>| Input {
            items: vec![Item::default().named(name, alias.as_ref())],
            anchors: Vec::new(),
        };
        match node {
            NodeEnum::RangeVar(relation) => self.relation(relation, outer),
            NodeEnum::JoinExpr(join) => self.join(join, outer, lateral),
            NodeEnum::RangeSubselect(it) => {
                let output = self.subquery(inner(&it.subquery), if it.lateral { lateral } else { outer });
                self.as_input(output, &[""; 0], "", it.alias.as_ref())
            }
            NodeEnum::RangeTableSample(it) => {
                (self.found.varies, self.found.is_random) = (true, true);
                each(&it.args).chain(inner(&it.repeatable)).for_each(|it| self.expression(it, lateral));
                self.from(inner(&it.relation).into_iter(), Input::default(), outer)
            }
            _ => {
                let before = self.found.volatile_calls;
                self.expression(node, lateral);
                let is_lateral = tree::descendants(vec![node]).any(|it| matches!(it, NodeEnum::ColumnRef(_)));
                self.found.has_volatile_subquery |= self.found.volatile_calls > before && !is_lateral;
                match node {
                    NodeEnum::RangeFunction(it) => opaque("", &it.alias),
                    NodeEnum::RangeTableFunc(it) => opaque("", &it.alias),
                    NodeEnum::JsonTable(it) => opaque("", &it.alias),
                    _ => opaque("", &None),
                }
            }
        }
    }

    fn as_input(&self, output: Output, columns: &[impl AsRef<str>], name: &str, alias: Option<&ast::Alias>) -> Input {
        let anchors = if output.has_limit { Vec::new() } else { self.anchors_of(&output) };
        let mut item = output.item;
        item.rename_columns(columns);
        Input { items: vec![item.named(name, alias)], anchors }
    }

    fn may_expand(&mut self) -> bool {
        self.found.expansions += 1;
        if self.found.expansions > EXPANSION_LIMIT {
            let message = format!("the statement uses views and common table expressions over {EXPANSION_LIMIT} times");
            self.refuse(Report::new(sqlstate::TOO_COMPLEX, message));
        }
        self.found.expansions <= EXPANSION_LIMIT
    }

    fn relation(&mut self, relation: &ast::RangeVar, scope: &Scope) -> Input {
        let (name, alias) = (&relation.relname, relation.alias.as_ref());
        if let Some((cte, written_in)) = scope.cte(name).filter(|_| relation.schemaname.is_empty()) {
            // A recursive reference adds no scan to those that are being walked.
            if self.expanding.contains(&std::ptr::from_ref(cte)) || !self.may_expand() {
                return self.as_input(Output::default(), &[""; 0], name, alias);
            }
            self.expanding.push(cte);
            let output = self.subquery(inner(&cte.ctequery), &written_in);
            self.expanding.pop();
            return self.as_input(output, &words(&cte.aliascolnames), name, alias);
        }
        if relation.schemaname.is_empty() && self.outer_ctes.contains(name) {
            self.found.has_outer_ctes = true;
            return self.as_input(Output::default(), &[""; 0], name, alias);
        }
        match self.lookup.relation(name_of(relation)) {
            Relation::Table(table) => return self.scan(table, relation),
            Relation::View(view) => {
                let (columns, mut output) = (&view.columns, self.view(&view.definition));
                output.is_ordered &= !view.is_materialized;
                // A view's definition lists its columns one by one.
                output.item.is_complete |= output.item.columns.len() == columns.len();
                return self.as_input(output, columns, name, alias);
            }
            Relation::System => (self.found.prefers_first, self.found.reads_catalogs) = (Some("system catalogs"), true),
            Relation::Single => self.found.needs_first = Some("sequences and foreign tables"),
            Relation::Temporary => self.use_temporary_table(),
            Relation::Unknown => self.refuse_unknown(relation),
        }
        (self.found.varies, self.found.is_random) = (true, true);
        self.as_input(Output::default(), &[""; 0], name, alias)
    }

    pub fn use_temporary_table(&mut self) {
        (self.found.needs_first, self.effects.cannot_prepare) = (Some("temporary tables"), true);
    }

    /// The server is asked first, and has the better error.
    pub fn refuse_unknown(&mut self, relation: &ast::RangeVar) {
        self.effects.depends_on_literals = true;
        let message = format!("relation {} did not exist a moment ago", name_of(relation));
        self.refuse(Report::new(sqlstate::SERIALIZATION_FAILURE, message).with_hint("Try again."));
    }

    fn view(&mut self, definition: &str) -> Output {
        let query = syntax::statement(definition).map_err(|report| self.refuse(report)).ok();
        if !self.may_expand() {
            return Output::default();
        }
        let was_in_view = std::mem::replace(&mut self.is_in_view, true);
        let outer = (std::mem::take(&mut self.outer_ctes), self.found.has_outer_columns);
        let output = self.subquery(query.as_ref(), &Scope::default());
        (self.is_in_view, (self.outer_ctes, self.found.has_outer_columns)) = (was_in_view, outer);
        output
    }

    pub fn scan(&mut self, table: &Arc<Table>, relation: &ast::RangeVar) -> Input {
        let scan = table.key.is_some().then_some(self.found.scans.len());
        self.found.scans.extend(scan.map(|_| Scan { table: table.clone(), keys: None }));
        self.found.reads_whole |= scan.is_none();
        if scan.is_none() && table.has_split_descendants && relation.inh {
            let message = format!("{} is whole, and has the rows of split tables that inherit from it", table.name);
            self.refuse(Report::refusal(message, "Write ONLY before its name, or use those tables."));
        }
        self.found.is_restricted |= table.has_row_security || table.is_unreadable;
        let columns = table.columns.iter().enumerate().map(|(column, it)| {
            Column::new(&it.name, scan.map(|scan| Origin { scan, column, takes_conditions: true }))
        });
        let item = Item { alias: String::new(), columns: columns.collect(), is_complete: true };
        self.policies(table, &[item.clone().named(&relation.relname, None)]);
        Input { items: vec![item.named(&relation.relname, relation.alias.as_ref())], anchors: Vec::from_iter(scan) }
    }

    /// A policy may read other tables.
    fn policies(&mut self, table: &Table, items: &[Item]) {
        let (before, was_in_view) = ((self.found.scans.len(), self.found.policies_scans), self.is_in_view);
        // A policy for writes may read its own table.
        if table.policies.is_empty() || self.in_policies_of.contains(&table.name) || !self.may_expand() {
            return;
        }
        self.in_policies_of.push(table.name.clone());
        self.is_in_view = true;
        let outer = (std::mem::take(&mut self.outer_ctes), self.found.has_outer_columns);
        for policy in &table.policies {
            match syntax::statement(&format!("SELECT WHERE {policy}")) {
                Ok(NodeEnum::SelectStmt(it)) => {
                    self.condition(inner(&it.where_clause), &Scope::default().with(items), &(0..0))
                }
                other => other.err().into_iter().for_each(|report| self.refuse(report)),
            }
        }
        self.in_policies_of.pop();
        (self.outer_ctes, self.found.has_outer_columns) = outer;
        (self.found.policies_scans, self.is_in_view) = (before.1 + self.found.scans.len() - before.0, was_in_view);
    }

    fn join(&mut self, join: &ast::JoinExpr, outer: &Scope, lateral: &Scope) -> Input {
        let first = self.found.scans.len();
        let mut left = inner(&join.larg).map(|it| self.source(it, outer, lateral)).unwrap_or_default();
        let middle = self.found.scans.len();
        let mut right =
            inner(&join.rarg).map(|it| self.source(it, outer, &lateral.with(&left.items))).unwrap_or_default();
        let end = self.found.scans.len();
        // An outer join keeps the rows of one side, whatever its condition says.
        let (confinable, anchors) = match join.jointype() {
            JoinType::JoinInner => (first..end, [&left.anchors[..], &right.anchors].concat()),
            JoinType::JoinLeft => (middle..end, left.anchors),
            JoinType::JoinRight => (first..middle, right.anchors),
            _ => (0..0, Vec::new()),
        };
        let mut merged: Vec<String> = words(&join.using_clause).into_iter().map(Into::into).collect();
        if join.is_natural {
            merged = left.items.iter().flat_map(|item| &item.columns).map(|column| column.name.clone()).collect();
        }
        for name in &merged {
            let [own, other] =
                [&mut left.items, &mut right.items].map(|it| it.iter_mut().find_map(|it| it.visible(name)));
            let Some((own, other)) = own.zip(other) else { continue };
            self.equate(own.origin, other.origin, &confinable);
            match join.jointype() {
                JoinType::JoinRight => own.is_merged = true,
                JoinType::JoinFull => (own.origin, other.is_merged) = (None, true),
                _ => other.is_merged = true,
            }
        }
        let mut items = [left.items, right.items].concat();
        self.condition(inner(&join.quals), &lateral.with(&items), &confinable);
        if join.alias.is_some() || (!merged.is_empty() && items.iter().any(|item| !item.is_complete)) {
            // A name may now stand for a column that is not known.
            items.iter_mut().flat_map(|item| &mut item.columns).for_each(|column| column.is_merged = true);
            items.retain(|_| join.alias.is_none());
            items.push(Item::default().named("", join.alias.as_ref()));
        }
        items.extend(join.join_using_alias.as_ref().map(|alias| Item::default().named("", Some(alias))));
        Input { items, anchors }
    }

    fn origin(&self, expression: &NodeEnum, scope: &Scope) -> Option<Origin> {
        match expression {
            NodeEnum::ColumnRef(reference) => scope.resolve(reference),
            // A view's definition compares `varchar` as `text`.
            NodeEnum::TypeCast(cast) if words(&cast.type_name.as_ref()?.names).last() == Some(&"text") => {
                self.origin(inner(&cast.arg)?, scope).filter(|origin| self.key_type(*origin) == Some(KeyType::Text))
            }
            _ => None,
        }
    }

    /// `None` unless the column is its table's key.
    fn key_type(&self, origin: Origin) -> Option<KeyType> {
        let table = &self.found.scans[origin.scan].table;
        let column = &table.columns[origin.column];
        column.key_type.filter(|_| table.key.as_ref() == Some(&column.name))
    }

    /// Whether both columns are keys, and equal values in them have one id.
    pub fn have_one_key(&self, one: Origin, other: Origin) -> bool {
        self.key_type(one).zip(self.key_type(other)).is_some_and(|(one, other)| one.spells_like(other))
    }

    /// Whether rows that are equal in these columns are on one shard. A split is held if a foreign key would cross shards.
    fn share_a_shard(&self, one: Origin, other: Origin) -> bool {
        let describe = |origin: Origin| {
            let table = &*self.found.scans[origin.scan].table;
            (table, &table.columns[origin.column])
        };
        let refers = |(from, to)| {
            let ((table, column), (target, referred)) = (describe(from), describe(to));
            table
                .references
                .iter()
                .any(|it| (&it.from, &it.table, &it.to) == (&column.name, &target.name, &referred.name))
        };
        let ((table, column), (other_table, _)) = (describe(one), describe(other));
        let is_generated_id = table.primary_key == [column.name.as_str()] && column.default_varies;
        self.have_one_key(one, other)
            || [(one, other), (other, one)].into_iter().any(refers)
            || (is_generated_id && table.name == other_table.name && one.column == other.column)
    }

    fn equate(&mut self, one: Option<Origin>, other: Option<Origin>, confinable: &Range<ScanId>) {
        let Some((one, other)) = one.zip(other).filter(|(one, other)| self.share_a_shard(*one, *other)) else { return };
        let directions = [(one, other), (other, one)].into_iter();
        let links = directions.filter(|(_, to)| to.takes_conditions && confinable.contains(&to.scan));
        self.found.links.extend(links.map(|(from, to)| (from.scan, to.scan)));
    }

    /// Walks a condition that rows of the `confinable` scans have to meet in order to matter.
    pub fn condition(&mut self, condition: Option<&NodeEnum>, scope: &Scope, confinable: &Range<ScanId>) {
        let Some(condition) = condition else { return };
        match condition {
            NodeEnum::BoolExpr(all) if all.boolop() == BoolExprType::AndExpr => {
                return each(&all.args).for_each(|part| self.condition(Some(part), scope, confinable));
            }
            NodeEnum::SubLink(link)
                if link.sub_link_type() == SubLinkType::AnySublink
                    && (link.oper_name.is_empty() || is_equality(&link.oper_name)) =>
            {
                let first = self.found.scans.len();
                let found = self.subquery(inner(&link.subselect), scope).item.columns.first().and_then(|it| it.origin);
                let tested = inner(&link.testexpr).and_then(|it| self.origin(it, scope));
                self.equate(tested, found, confinable);
                self.equate(tested, found, &(first..self.found.scans.len()));
                return inner(&link.testexpr).into_iter().for_each(|it| self.expression(it, scope));
            }
            NodeEnum::AExpr(it) if it.kind() == AExprKind::AexprOp && is_equality(&it.name) => {
                let [one, other] = [&it.lexpr, &it.rexpr].map(|side| self.origin(inner(side)?, scope));
                self.equate(one, other, confinable);
            }
            _ => {}
        }
        for (origin, keys) in self.keys_in(condition, scope) {
            if origin.takes_conditions && confinable.contains(&origin.scan) {
                self.found.scans[origin.scan].keys.get_or_insert(keys);
            }
        }
        self.expression(condition, scope);
    }

    /// The key columns that have to have one of some values for a condition to hold.
    fn keys_in(&mut self, condition: &NodeEnum, scope: &Scope) -> Vec<(Origin, Vec<Key>)> {
        match condition {
            NodeEnum::AExpr(it) if is_equality(&it.name) => Vec::from_iter(self.keys_in_comparison(it, scope)),
            NodeEnum::BoolExpr(all) if all.boolop() == BoolExprType::AndExpr => {
                each(&all.args).flat_map(|part| self.keys_in(part, scope)).collect()
            }
            NodeEnum::BoolExpr(any) if any.boolop() == BoolExprType::OrExpr => {
                let parts = each(&any.args).map(|part| self.keys_in(part, scope));
                let common = parts.reduce(|mut common, part| {
                    common.retain_mut(|(origin, keys)| {
                        let same = part.iter().find(|(other, _)| other == origin);
                        same.map(|(_, more)| keys.extend_from_slice(more)).is_some()
                    });
                    common
                });
                common.unwrap_or_default()
            }
            _ => Vec::new(),
        }
    }

    fn keys_in_comparison(&mut self, comparison: &ast::AExpr, scope: &Scope) -> Option<(Origin, Vec<Key>)> {
        let (mut column, mut value) = (inner(&comparison.lexpr)?, inner(&comparison.rexpr)?);
        if comparison.kind() == AExprKind::AexprOp && self.origin(column, scope).is_none() {
            std::mem::swap(&mut column, &mut value);
        }
        let origin = self.origin(column, scope)?;
        let table = self.key_type(origin).map(|_| self.found.scans[origin.scan].table.clone())?;
        let values = match (comparison.kind(), value) {
            (AExprKind::AexprOp, _) => vec![value],
            (AExprKind::AexprIn, NodeEnum::List(list)) => each(&list.items).collect(),
            (AExprKind::AexprOpAny, NodeEnum::AArrayExpr(array)) => each(&array.elements).collect(),
            (AExprKind::AexprOpAny, _) => return Some((origin, vec![self.key(value, &table, true)?])),
            _ => return None,
        };
        Some((origin, values.into_iter().map(|value| self.key(value, &table, false)).collect::<Option<_>>()?))
    }

    /// A value for a table's key, if it is a constant or a parameter.
    pub fn key(&mut self, value: &NodeEnum, table: &Table, is_array: bool) -> Option<Key> {
        let column = table.key_column()?;
        let key_type = column.key_type?;
        let NodeEnum::TypeCast(cast) = value else { return Some(Key { term: self.term(value)?, key_type, is_array }) };
        let name =
            cast.type_name.as_ref().filter(|it| it.typmods.is_empty() && it.array_bounds.is_empty() != is_array)?;
        let name = *words(&name.names).last()?;
        let cast_to = KeyType::named(name).or((column.sql_type.rsplit('.').next() == Some(name)).then_some(key_type));
        let key = self.key(inner(&cast.arg)?, table, is_array)?;
        Some(Key { key_type: cast_to.filter(|it| it.spells_like(key_type))?, ..key })
    }

    pub fn term(&mut self, value: &NodeEnum) -> Option<Term> {
        use ast::a_const::Val;
        let constant = match value {
            NodeEnum::ParamRef(it) => return Some(Term::Parameter(usize::try_from(it.number).ok()?.checked_sub(1)?)),
            NodeEnum::AConst(constant) => constant,
            _ => return None,
        };
        let term = match constant.val {
            None => return Some(Term::Null),
            Some(Val::Boolval(_)) => return syntax::constant(value).map(Term::String),
            Some(Val::Sval(_)) => Term::String(syntax::constant(value)?),
            Some(_) => Term::Number(syntax::constant(value)?),
        };
        // `FETCH FIRST ROW ONLY` has a constant that is not in the text.
        if self.is_in_view || constant.location < 0 {
            return Some(term);
        }
        // The parser folds a minus sign into its number.
        let position = usize::try_from(constant.location).ok()?;
        let is_negated = self.sql.as_bytes().get(position) == Some(&b'-');
        let index = self.literals.binary_search_by_key(&(position + usize::from(is_negated)), |it| it.start).ok();
        self.effects.depends_on_literals |= index.is_none();
        Some(index.map_or(term, |index| Term::Literal { index, is_negated }))
    }

    pub fn expression(&mut self, expression: &NodeEnum, scope: &Scope) {
        match expression {
            NodeEnum::SelectStmt(_) => return drop(self.subquery(Some(expression), scope)),
            NodeEnum::ColumnRef(it) => self.found.has_outer_columns |= !scope.has(it),
            NodeEnum::WindowDef(it) => self.window(it, scope),
            NodeEnum::FuncCall(call) => self.call(call, scope),
            NodeEnum::JsonArrayAgg(_) | NodeEnum::JsonObjectAgg(_) => {
                self.found.aggregates = true;
                self.found.windows.push(Vec::new());
            }
            NodeEnum::SqlvalueFunction(_) | NodeEnum::SetToDefault(_) => self.found.varies = true,
            NodeEnum::TypeCast(it)
                if it.type_name.iter().flat_map(|it| words(&it.names)).any(|it| it.starts_with("reg")) =>
            {
                self.found.prefers_first = Some("system catalogs");
            }
            _ => {}
        }
        match tree::children(expression) {
            Some(operands) => operands.into_iter().for_each(|operand| self.expression(operand, scope)),
            None => self.found.opaque_function = Some("an expression that the router does not know".into()),
        }
    }

    fn window(&mut self, window: &ast::WindowDef, scope: &Scope) {
        if window.refname.is_empty() {
            let columns = each(&window.partition_clause).filter_map(|it| self.origin(it, scope)).collect();
            self.found.windows.push(columns);
        }
    }

    fn call(&mut self, call: &ast::FuncCall, scope: &Scope) {
        let name = words(&call.funcname).pop().unwrap_or_default();
        // One with a name is in the `WINDOW` clause.
        call.over.iter().filter(|it| it.name.is_empty()).for_each(|window| self.window(window, scope));
        match name {
            "set_config" => self.set_config(call),
            "currval" | "lastval" => self.effects.reads_last_value = true,
            "nextval" => (self.effects.draws, self.effects.calls_nextval) = (true, true),
            "set_limit" => self.effects.add_setting("pg_trgm.similarity_threshold"),
            "setseed" | "dblink_connect" => self.effects.pins = true,
            "pg_notify" => self.effects.cannot_prepare = true,
            "setval" => (self.found.needs_first, self.effects.draws) = (Some("sequences"), true),
            "ts_stat" | "crosstab" | "connectby" => self.found.opaque_function = Some(format!("function {name}")),
            _ if name.contains("_to_xml") => self.found.opaque_function = Some(format!("function {name}")),
            _ if name.starts_with("pg_") && name.contains("_advisory_") => {
                self.effects.may_pin |= !name.contains("_xact_");
                self.found.needs_first = Some("advisory locks");
            }
            _ if name.starts_with("lo_") || ["loread", "lowrite"].contains(&name) => {
                (self.found.needs_first, self.effects.writes) = (Some("large objects"), true);
            }
            _ => {}
        }
        let Some(function) = self.lookup.function(name) else { return };
        self.found.aggregates |= function.is_aggregate && call.over.is_none();
        if function.is_aggregate && call.over.is_none() {
            let scans = each(&call.args).filter_map(|argument| Some(self.origin(argument, scope)?.scan));
            self.found.aggregated = scans.chain(self.found.aggregated).min();
        }
        self.found.volatile_calls += usize::from(function.is_volatile);
        self.found.has_side_effects |= function.is_volatile
            && !HARMLESS.contains(&name)
            && (function.is_built_in || ["nextval", "notify"].iter().any(|it| function.source.contains(it)));
        if function.source.contains("advisory_") {
            self.found.needs_first = Some("advisory locks");
        }
        self.found.varies |= !function.is_immutable;
        self.found.is_random |= function.is_volatile;
        if function.is_volatile || name.starts_with("pg_") || name.starts_with("to_reg") {
            self.found.prefers_first.get_or_insert("volatile and system functions");
        }
        let source = self.effects.add_code(function);
        self.found.is_unrepeatable |= !function.is_immutable && !["set_config", "current_setting"].contains(&name);
        self.found.defines |= source.defines;
        if source.changes_other_settings || !source.settings.is_empty() {
            self.add_settings((!source.changes_other_settings).then_some(source.settings));
        }
        self.effects.depends_on_literals |= !function.exists;
        if source.writes_rows || source.is_dynamic || source.defines || function.names_split_table {
            self.found.opaque_function = Some(format!("function {name}"));
        }
    }

    /// `None` stands for settings whose names are not known.
    fn add_settings(&mut self, more: Option<Vec<String>>) {
        let names = &mut self.found.setting.get_or_insert(Setting::of(Vec::new())).names;
        *names = names.take().zip(more).map(|(names, more)| [names, more].concat());
    }

    fn set_config(&mut self, call: &ast::FuncCall) {
        let argument = |place: usize| each(&call.args).nth(place).and_then(constant);
        let is_local = argument(2).is_some_and(|it| ["true", "t", "on"].contains(&it.to_lowercase().as_str()));
        self.add_settings(argument(0).map(|name| vec![name.to_lowercase()]));
        match argument(0) {
            _ if is_local => {}
            Some(name) => self.effects.add_setting(&name),
            None => self.effects.pins = true,
        }
        self.effects.depends_on_literals = true;
    }
}
