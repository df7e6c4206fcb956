//! Finds the scans of split tables in a query, and the conditions that confine each to some keys or to the shard of
//! another scan's rows.

use std::ops::Range;
use std::sync::Arc;

use pg_query::protobuf::{self as ast, AExprKind, BoolExprType, JoinType, SubLinkType};
use pg_query::{Node, NodeEnum};

use super::catalog::{Lookup, Relation, Table, name_of};
use super::key::{Key, KeyType, Term};
use super::scope::{Column, Item, Origin, ScanId, Scope, reference_to};
use super::syntax::{self, constant, each, inner, targets, words};
use super::{Across, Anchor, Effects, Explain, KEY_SETTING, Route, Setting, Split};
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
    is_unrepeatable: bool,
    /// Whether it calls a function that runs DDL.
    defines: bool,
    /// How many of `scans` are in policies.
    pub policies_scans: usize,
    pub writes_whole: bool,
    pub writes_split: bool,
    pub refusal: Option<Report>,
    /// Whether the query that is being walked has an aggregate, and a window function.
    aggregates: bool,
    has_window: bool,
    /// The first scan whose columns an aggregate takes, in that query or its subqueries.
    aggregated: Option<ScanId>,
    volatile_calls: usize,
    /// Whether a subquery that a server would run once could give each shard another value.
    pub has_volatile_subquery: bool,
    expansions: usize,
}

pub struct Analysis<'a> {
    pub sql: &'a str,
    literals: &'a [Range<usize>],
    /// Within a view, positions are in its definition.
    is_in_view: bool,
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
    /// What it does to rows that may come from several shards, if anything.
    pub combines: Option<&'static str>,
    /// The columns by which it groups.
    groups: Option<Vec<Origin>>,
    has_limit: bool,
}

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
        let (effects, found, expanding, in_policies_of) = Default::default();
        Self { sql, literals, is_in_view: false, expanding, in_policies_of, lookup, effects, explain: None, found }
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
        let of_outer = (std::mem::take(&mut self.found.aggregates), std::mem::take(&mut self.found.has_window));
        let (first, aggregated) = (self.found.scans.len(), self.found.aggregated.take());
        let output = self.with_ctes(select.with_clause.as_ref(), outer, |this, scope| this.select_body(select, scope));
        // An aggregate of an outer query's column belongs to that query.
        let of_outer_column = self.found.aggregated.filter(|scan| *scan < first);
        let has_outer_aggregate = of_outer_column.is_some() || (self.found.aggregates && select.from_clause.is_empty());
        self.found.aggregated = aggregated.into_iter().chain(of_outer_column).min();
        (self.found.aggregates, self.found.has_window) = (of_outer.0 || has_outer_aggregate, of_outer.1);
        output
    }

    fn select_body(&mut self, select: &ast::SelectStmt, outer: &Scope) -> Output {
        let first = self.found.scans.len();
        [&select.larg, &select.rarg].into_iter().flatten().for_each(|arm| _ = self.select(arm, outer));
        let input = self.from(each(&select.from_clause), Input::default(), outer);
        let (scope, own) = (outer.with(&input.items), first..self.found.scans.len());
        self.condition(inner(&select.where_clause), &scope, &own);
        let lists = [&select.target_list, &select.group_clause, &select.sort_clause, &select.distinct_clause];
        let lists = lists.into_iter().chain([&select.window_clause, &select.values_lists]).flat_map(|list| each(list));
        let single = [&select.having_clause, &select.limit_count, &select.limit_offset].into_iter().filter_map(inner);
        lists.chain(single).for_each(|expression| self.expression(expression, &scope));
        if !select.locking_clause.is_empty() {
            self.found.prefers_first = Some("locks on rows of whole tables");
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
            origin.takes_conditions &= !(picks_rows || has_sets || self.found.has_window);
        }
        item.is_complete &= !select.target_list.is_empty();
        let combinations = [
            (select.larg.is_some(), "a set operation"),
            (self.found.has_window, "a window function"),
            (has_sets, "grouping sets"),
            (!is_grouped && (self.found.aggregates || select.having_clause.is_some()), "an aggregate"),
            (!select.distinct_clause.is_empty(), "DISTINCT"),
            (!select.sort_clause.is_empty(), "ORDER BY"),
            (select.limit_offset.is_some(), "OFFSET"),
            (has_limit && !select.locking_clause.is_empty(), "LIMIT with a locking clause"),
        ];
        let combines = combinations.into_iter().find(|(applies, _)| *applies).map(|(_, what)| what);
        let groups = is_grouped.then(|| self.groups(&select.group_clause, &item, &scope));
        Output { item, combines, groups, has_limit, input }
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

    /// The anchors of a query's input that it also has one row of, or one key, in each row of its result.
    fn anchors_of(&self, output: &Output) -> Vec<ScanId> {
        let is_kept = |scan: &ScanId| {
            let is_its_key = |origin: &Origin| origin.scan == *scan && self.key_type(*origin).is_some();
            output.combines.is_none() && output.groups.as_ref().is_none_or(|groups| groups.iter().any(is_its_key))
        };
        output.input.anchors.iter().copied().filter(is_kept).collect()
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
                self.expression(node, lateral);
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
        match self.lookup.relation(name_of(relation)) {
            Relation::Table(table) => return self.scan(table, relation),
            Relation::View { definition, columns } => {
                let mut output = self.view(definition);
                // A view's definition lists its columns one by one.
                output.item.is_complete |= output.item.columns.len() == columns.len();
                return self.as_input(output, columns, name, alias);
            }
            Relation::System => self.found.prefers_first = Some("system catalogs"),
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
        let output = self.subquery(query.as_ref(), &Scope::default());
        self.is_in_view = was_in_view;
        output
    }

    pub fn scan(&mut self, table: &Arc<Table>, relation: &ast::RangeVar) -> Input {
        let scan = table.key.is_some().then_some(self.found.scans.len());
        self.found.scans.extend(scan.map(|_| Scan { table: table.clone(), keys: None }));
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
        for policy in &table.policies {
            match syntax::statement(&format!("SELECT WHERE {policy}")) {
                Ok(NodeEnum::SelectStmt(it)) => {
                    self.condition(inner(&it.where_clause), &Scope::default().with(items), &(0..0))
                }
                other => other.err().into_iter().for_each(|report| self.refuse(report)),
            }
        }
        self.in_policies_of.pop();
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
            NodeEnum::SubLink(it) => _ = self.subquery(inner(&it.subselect), scope),
            NodeEnum::JsonArrayQueryConstructor(it) => _ = self.subquery(inner(&it.query), scope),
            NodeEnum::FuncCall(call) => self.call(call, scope),
            NodeEnum::JsonArrayAgg(_) | NodeEnum::JsonObjectAgg(_) => {
                (self.found.aggregates, self.found.has_window) = (true, true);
            }
            NodeEnum::SqlvalueFunction(_) | NodeEnum::SetToDefault(_) => self.found.varies = true,
            NodeEnum::TypeCast(it)
                if it.type_name.iter().flat_map(|it| words(&it.names)).any(|it| it.starts_with("reg")) =>
            {
                self.found.prefers_first = Some("system catalogs");
            }
            _ => {}
        }
        match syntax::operands(expression) {
            Some(operands) => operands.into_iter().for_each(|operand| self.expression(operand, scope)),
            None => self.found.opaque_function = Some("an expression that the router does not know".into()),
        }
    }

    fn call(&mut self, call: &ast::FuncCall, scope: &Scope) {
        let name = words(&call.funcname).pop().unwrap_or_default();
        self.found.has_window |= call.over.is_some();
        match name {
            "set_config" => self.set_config(call),
            "currval" | "lastval" => self.effects.reads_last_value = true,
            "nextval" => self.effects.draws = true,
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

    /// Whether each scan is linked, directly or not, to one of `start`.
    fn reached_from(&self, start: impl Iterator<Item = ScanId>) -> Vec<bool> {
        let (mut reached, mut open) = (vec![false; self.found.scans.len()], Vec::from_iter(start));
        while let Some(scan) = open.pop() {
            if !std::mem::replace(&mut reached[scan], true) {
                open.extend(self.found.links.iter().filter(|(from, _)| *from == scan).map(|(_, to)| *to));
            }
        }
        reached
    }

    /// The first of `candidates` to which every other scan is linked. One that has keys is preferred.
    pub fn anchor(&self, candidates: &[ScanId], items: &[Item]) -> Option<Anchor> {
        let fitting = candidates.iter().filter(|scan| !self.reached_from([**scan].into_iter()).contains(&false));
        let id = *fitting.min_by_key(|scan| self.found.scans[**scan].keys.is_none())?;
        let Scan { table, keys } = &self.found.scans[id];
        let key = table.columns.iter().position(|column| table.key.as_ref() == Some(&column.name))?;
        Some(Anchor { keys: keys.clone(), column: reference_to(items, id, key) })
    }

    pub fn read(&mut self, select: &ast::SelectStmt) -> Route {
        let output = self.select(select, &Scope::default());
        let kept = self.anchor(&self.anchors_of(&output), &output.input.items);
        let limit = inner(&select.limit_count).map(|count| match count {
            NodeEnum::TypeCast(cast) => self.term(inner(&cast.arg)?),
            _ => self.term(count),
        });
        let across = match (&kept, limit) {
            _ if self.found.writes_split => Err("a write in WITH"),
            (Some(_), Some(None)) => Err("a LIMIT that is an expression"),
            (Some(_), limit) => Ok(Across::Concatenate { limit: limit.flatten() }),
            (None, _) if output.groups.is_some() => Err(output.combines.unwrap_or("GROUP BY without the key")),
            (None, _) => Err(output.combines.unwrap_or("this join or subquery")),
        };
        let anchor = kept.or_else(|| self.anchor(&output.input.anchors, &output.input.items));
        self.route(anchor, across)
    }

    /// The route of a statement that has been walked. The error of `across` names what cannot span shards.
    pub fn route(&mut self, anchor: Option<Anchor>, across: Result<Across, &str>) -> Route {
        if let Some(refusal) = self.found.refusal.take() {
            return Route::Refused(refusal);
        }
        if self.found.writes_whole {
            return self.whole_write(None);
        }
        if self.found.scans.is_empty() && self.found.defines {
            return self.run_code_everywhere();
        }
        if let Some(setting) = self.found.setting.take() {
            let stands_alone =
                self.found.scans.is_empty() && self.found.opaque_function.is_none() && self.found.needs_first.is_none();
            match setting.names {
                Some(names) if self.found.is_unrepeatable || !stands_alone => self.effects.copied_settings = names,
                _ if stands_alone => return Route::Setting(setting),
                _ => {
                    let message = "the router cannot tell which settings this statement changes";
                    return Route::Refused(Report::refusal(message, "Change them in a statement of their own."));
                }
            }
        }
        if self.found.scans.is_empty() {
            return self.route_without_split_tables();
        }
        let scans = &self.found.scans;
        let confined = self.reached_from((0..scans.len()).filter(|scan| scans[*scan].keys.is_some()));
        let unconfined = scans.iter().zip(confined).find(|(_, is_confined)| !is_confined).map(|(scan, _)| &scan.table);
        let keys = scans.iter().flat_map(|scan| scan.keys.iter().flatten().cloned());
        let table = unconfined.unwrap_or(&scans[0].table);
        let hint = format!(
            "Confine {} to one {} with =, or choose a shard with SET LOCAL {KEY_SETTING} = '<key>'.",
            table.name,
            table.key.as_deref().unwrap_or_default()
        );
        let across = match (&self.found.opaque_function, self.found.needs_first) {
            (Some(function), _) => {
                Err(format!("{function} may use tables, and would see only the shard that it runs on"))
            }
            (_, Some(what)) => Err(format!("a statement on several shards cannot use {what}")),
            _ if !self.effects.copied_settings.is_empty() => {
                Err("a statement on several shards cannot change settings".into())
            }
            _ if self.found.has_volatile_subquery => {
                Err("a subquery with a volatile function is not supported across shards".into())
            }
            _ => across.map_err(|what| format!("{what} is not supported across shards")),
        };
        Route::Split(Box::new(Split {
            keys: unconfined.is_none().then(|| keys.collect()),
            unconfined: unconfined.map(|table| table.name.clone()),
            anchor,
            key_type: table.key_column().and_then(|key| key.key_type),
            needs_first: self.found.needs_first,
            across: across.map_err(|why| Report::refusal(why, hint)),
        }))
    }

    fn route_without_split_tables(&mut self) -> Route {
        match (&self.found.opaque_function, self.found.needs_first) {
            (Some(function), ..) => {
                Route::needing_key(format!("{function} may use tables, and would see only the shard that it runs on"))
            }
            _ if self.effects.reads_last_value => Route::Last,
            (_, Some(what)) => Route::First(what),
            _ if !self.effects.copied_settings.is_empty() => Route::Any,
            _ => self.found.prefers_first.map_or(Route::Any, Route::First),
        }
    }
}
