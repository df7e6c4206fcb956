//! Plans `INSERT`, `UPDATE`, `DELETE` and `MERGE`.

use std::sync::Arc;

use pg_query::protobuf::{self as ast, OnConflictAction};
use pg_query::{Node, NodeEnum};

use super::catalog::{Relation, Table, name_of};
use super::query::{Analysis, Input};
use super::scope::{Origin, ScanId, Scope};
use super::snapshot::picks_one_row;
use super::syntax::{alias_of, each, inner, is_star, items, targets};
use super::{Across, Anchor, Parent, Route, WholeWrite, tree};
use crate::postgres::error::Report;

/// A write that has been walked.
#[derive(Default)]
pub struct Write {
    table: Option<Arc<Table>>,
    anchor: Option<Anchor>,
    across: Option<Across>,
    /// Whether the rows that it returns from a whole table tell the other shards what to do.
    can_be_replayed: bool,
}

pub fn assigned(list: &[Node]) -> Vec<&str> {
    targets(list).map(|target| target.name.as_str()).collect()
}

/// The rows of a plain `VALUES`.
pub fn rows(insert: &ast::InsertStmt) -> Option<&[Node]> {
    let Some(NodeEnum::SelectStmt(select)) = inner(&insert.select_stmt) else { return None };
    let is_plain = select.limit_count.is_none() && select.limit_offset.is_none() && select.sort_clause.is_empty();
    Some(&select.values_lists[..]).filter(|rows| is_plain && !rows.is_empty())
}

/// The columns that an `INSERT` has values for. Without a list, its rows may be shorter than the table's.
fn given<'a>(insert: &'a ast::InsertStmt, table: &'a Table) -> Vec<&'a str> {
    let mut columns = table.filled(assigned(&insert.cols));
    columns.truncate(rows(insert).and_then(|rows| each(rows).next()).map_or(usize::MAX, |row| items(row).len()));
    columns
}

/// Where the key stands in the rows of an `INSERT`.
fn key_place(insert: &ast::InsertStmt, table: &Table) -> Option<usize> {
    given(insert, table).iter().position(|name| Some(*name) == table.key.as_deref())
}

fn keeps_primary_key(table: &Table, assignments: &[Node]) -> bool {
    !table.primary_key.is_empty()
        && assigned(assignments).iter().all(|name| !table.primary_key.iter().any(|it| it == name))
}

fn returned(clause: &Option<ast::ReturningClause>) -> impl Iterator<Item = &NodeEnum> {
    clause.iter().flat_map(|clause| each(&clause.exprs))
}

impl Analysis<'_> {
    pub fn top_write(&mut self, statement: &NodeEnum) -> Route {
        let Write { table, anchor, across, can_be_replayed } = self.write(statement, &Scope::default());
        // A write in `WITH` sets this.
        let is_alone = !self.effects.writes || !has_ctes(statement);
        self.effects.writes_rows = true;
        let can_gather = is_alone && table.is_some() && !matches!(statement, NodeEnum::MergeStmt(_));
        if self.found.writes_whole && self.found.refusal.is_none() {
            return self.whole_write(table.filter(|_| can_be_replayed && is_alone), can_gather);
        }
        let across = across.filter(|_| is_alone).or((can_gather && !is_at_cursor(statement)).then_some(Across::Gather));
        self.route(anchor, across.ok_or("this form of write"))
    }

    pub fn write(&mut self, statement: &NodeEnum, outer: &Scope) -> Write {
        match statement {
            NodeEnum::InsertStmt(it) => {
                self.with_ctes(it.with_clause.as_ref(), outer, |this, scope| this.insert(it, scope))
            }
            NodeEnum::UpdateStmt(it) => self.with_ctes(it.with_clause.as_ref(), outer, |this, scope| {
                let rest = each(&it.target_list).chain(returned(&it.returning_clause));
                let mut write = this.change(&it.relation, each(&it.from_clause), inner(&it.where_clause), rest, scope);
                write.can_be_replayed =
                    write.table.as_ref().is_some_and(|table| keeps_primary_key(table, &it.target_list));
                write.table.iter().for_each(|table| this.check_assignments(table, &it.target_list));
                write
            }),
            NodeEnum::DeleteStmt(it) => self.with_ctes(it.with_clause.as_ref(), outer, |this, scope| {
                let rest = returned(&it.returning_clause);
                let write = this.change(&it.relation, each(&it.using_clause), inner(&it.where_clause), rest, scope);
                Write { can_be_replayed: write.table.as_ref().is_some_and(|it| keeps_primary_key(it, &[])), ..write }
            }),
            NodeEnum::MergeStmt(it) => {
                self.with_ctes(it.with_clause.as_ref(), outer, |this, scope| this.merge(it, scope))
            }
            _ => Write::default(),
        }
    }

    fn target(&mut self, relation: &Option<ast::RangeVar>) -> (Option<Arc<Table>>, Input) {
        let Some(relation) = relation else { return Default::default() };
        self.add_code_of(relation);
        match self.lookup.relation(name_of(relation)) {
            Relation::Table(table) => {
                self.found.writes_whole |= table.key.is_none();
                self.found.writes_split |= table.key.is_some();
                self.add_triggers(table);
                return (Some(table.clone()), self.scan(table, relation));
            }
            Relation::View(_) => {
                (self.effects.writes, self.effects.may_write_whole) = (true, true);
                self.found.opaque_function = Some(format!("a write to view {}", name_of(relation)));
            }
            Relation::System => self.found.writes_whole = true,
            Relation::Single => self.found.needs_first = Some("sequences and foreign tables"),
            Relation::Temporary => self.use_temporary_table(),
            Relation::Unknown => self.refuse_unknown(relation),
        }
        let items = vec![super::scope::Item::default().named(&relation.relname, relation.alias.as_ref())];
        (None, Input { items, anchors: Vec::new() })
    }

    /// What a write to a table may do besides, as other sessions see the schema.
    pub fn add_code_of(&mut self, relation: &ast::RangeVar) {
        self.effects.pins |= relation.relname == "pg_settings";
        if let Some(code) = self.lookup.triggers(&relation.relname) {
            self.effects.add_code(code);
        }
    }

    /// The same for its own triggers, which this transaction may have made.
    pub fn add_triggers(&mut self, table: &Table) {
        self.found.varies |= table.has_rules || !table.triggers.is_empty();
        self.effects.writes |= table.has_rules;
        self.effects.may_write_whole |= table.has_rules;
        for function in table.triggers.iter().filter_map(|name| self.lookup.function(name)) {
            self.effects.add_code(function);
        }
    }

    /// A shard's range constraint refuses a new key of another shard's. Without it, the row would be lost.
    fn check_assignments(&mut self, table: &Table, assignments: &[Node]) {
        if let Some(key) = table.key.as_deref().filter(|key| !table.is_guarded && assigned(assignments).contains(key)) {
            let message = format!("{} has no range constraint, so its {key} cannot be assigned", table.name);
            self.refuse(Report::refusal(message, "Leave the key out of SET."));
        }
    }

    /// An `UPDATE` or a `DELETE`.
    fn change<'n>(
        &mut self,
        relation: &Option<ast::RangeVar>,
        from: impl Iterator<Item = &'n NodeEnum>,
        condition: Option<&NodeEnum>,
        expressions: impl Iterator<Item = &'n NodeEnum>,
        outer: &Scope,
    ) -> Write {
        let first = self.found.scans.len();
        let (table, target) = self.target(relation);
        let candidates = target.anchors.clone();
        let input = self.from(from, target, outer);
        let scope = outer.with(&input.items);
        self.condition(condition, &scope, &(first..self.found.scans.len()));
        // The cursor evaluates the condition once more, and takes the right to read every row.
        let has_cursor = |table: &&Arc<Table>| {
            let alias = relation.as_ref().map_or("", alias_of);
            !(picks_one_row(condition, alias, table) || table.is_unreadable || table.has_rules)
                && (condition.is_some() || table.policies.is_empty())
                && self.found.volatile_calls == 0
                && !self.found.has_locks
        };
        let across = Across::Write(table.as_ref().filter(has_cursor).cloned());
        expressions.for_each(|expression| self.expression(expression, &scope));
        let is_at_cursor = matches!(condition, Some(NodeEnum::CurrentOfExpr(_)));
        let anchor = self.anchor(&candidates, &input.items).filter(|_| !is_at_cursor);
        Write { table, across: anchor.is_some().then_some(across), anchor, can_be_replayed: false }
    }

    /// No condition confines a `MERGE`, which also acts on the rows that do not match.
    fn merge(&mut self, merge: &ast::MergeStmt, outer: &Scope) -> Write {
        self.effects.draws = true;
        let (table, target) = self.target(&merge.relation);
        let input = self.from(inner(&merge.source_relation).into_iter(), target, outer);
        let expressions = inner(&merge.join_condition).into_iter().chain(each(&merge.merge_when_clauses));
        expressions
            .chain(returned(&merge.returning_clause))
            .for_each(|it| self.expression(it, &outer.with(&input.items)));
        self.found.varies |= table.iter().flat_map(|table| &table.columns).any(|column| column.default_varies);
        Write { table, ..Write::default() }
    }

    fn insert(&mut self, insert: &ast::InsertStmt, outer: &Scope) -> Write {
        self.effects.draws = true;
        let scans_before = self.found.scans.len();
        let source = self.subquery(inner(&insert.select_stmt), outer).item;
        // Each row's values come from one shard.
        self.found.has_volatile_subquery = false;
        let (table, target) = self.target(&insert.relation);
        let conflict = insert.on_conflict_clause.as_deref();
        let updates = conflict.filter(|it| it.action() == OnConflictAction::OnconflictUpdate).map(|it| &it.target_list);
        let on_conflict = conflict.into_iter().flat_map(|it| each(&it.target_list).chain(inner(&it.where_clause)));
        on_conflict
            .chain(returned(&insert.returning_clause))
            .for_each(|it| self.expression(it, &outer.with(&target.items)));
        let Some(table) = table else { return Write::default() };

        updates.iter().for_each(|assignments| self.check_assignments(&table, assignments));
        let listed = assigned(&insert.cols);
        self.found.varies |= table.columns.iter().any(|it| it.default_varies && !listed.contains(&it.name.as_str()));
        let place = key_place(insert, &table);
        if let [scan] = target.anchors[..] {
            let origin = place.filter(|_| source.is_complete).and_then(|place| source.columns.get(place)?.origin);
            self.confine_inserted(insert, scan, place, origin);
        }
        let given = given(insert, &table);
        let parent = self.parent(&table, &given).filter(|_| place.is_none());
        let place = place
            .or_else(|| given.iter().position(|name| parent.as_ref().is_some_and(|it| it.reference.from == *name)));
        let is_only_scan = self.found.scans.len() == 1 + self.found.policies_scans && scans_before == 0;
        let can_be_divided = is_only_scan
            && match (inner(&insert.select_stmt), place) {
                (Some(NodeEnum::SelectStmt(select)), Some(place)) if rows(insert).is_none() => {
                    self.has_stable_keys(select, place, outer)
                }
                (source, _) => source.is_none() || rows(insert).is_some(),
            };
        Write {
            across: can_be_divided.then(|| Across::Insert(table.clone(), parent)),
            can_be_replayed: updates.is_none_or(|assignments| keeps_primary_key(&table, assignments)),
            table: Some(table),
            anchor: None,
        }
    }

    fn parent(&mut self, table: &Table, listed: &[&str]) -> Option<Parent> {
        table.key_column().filter(|key| key.default.is_none() && !table.triggers.is_empty())?;
        let mut references = table.references.iter().filter(|it| listed.contains(&it.from.as_str()));
        references.find_map(|reference| match self.lookup.relation(reference.table.clone()) {
            Relation::Table(table) if table.key.is_some() => {
                Some(Parent { table: table.clone(), reference: reference.clone() })
            }
            _ => None,
        })
    }

    /// Each shard runs the `SELECT` and keeps its own rows, so the keys have to come out the same on all.
    fn has_stable_keys(&mut self, select: &ast::SelectStmt, place: usize, outer: &Scope) -> bool {
        let mut keys = select.clone();
        if !targets(&select.target_list).any(is_star) {
            keys.target_list = Vec::from_iter(select.target_list.get(place).cloned());
        }
        self.found.is_random = false;
        self.select(&keys, outer);
        !self.found.is_random
    }

    /// `origin` is where a `SELECT` takes the new rows' key from.
    fn confine_inserted(
        &mut self,
        insert: &ast::InsertStmt,
        scan: ScanId,
        place: Option<usize>,
        origin: Option<Origin>,
    ) {
        let table = self.found.scans[scan].table.clone();
        let column = table.columns.iter().position(|it| Some(&it.name) == table.key.as_ref()).unwrap_or_default();
        if let Some(origin) =
            origin.filter(|it| self.have_one_key(*it, Origin { scan, column, takes_conditions: true }))
        {
            return self.found.links.push((origin.scan, scan));
        }
        let values: Option<Vec<&NodeEnum>> = match (rows(insert), inner(&insert.select_stmt), place) {
            (Some(rows), _, Some(place)) => each(rows).map(|row| each(items(row)).nth(place)).collect(),
            (_, Some(NodeEnum::SelectStmt(select)), Some(place)) => {
                let list: Vec<_> = targets(&select.target_list).filter_map(|target| inner(&target.val)).collect();
                let has_one_value_each = !targets(&select.target_list).any(is_star)
                    && list.len() == table.filled(assigned(&insert.cols)).len();
                list.get(place).filter(|_| has_one_value_each).map(|value| vec![*value])
            }
            _ => None,
        };
        self.found.scans[scan].keys =
            values.and_then(|all| all.into_iter().map(|it| self.key(it, &table, false)).collect());
    }

    /// `replayed` is the table, if the statement's rows can be replayed.
    pub fn whole_write(&mut self, replayed: Option<Arc<Table>>, can_gather: bool) -> Route {
        if can_gather && !self.found.scans.is_empty() && self.found.opaque_function.is_none() {
            return Route::Whole(WholeWrite::Gather);
        }
        let split = self.found.scans.first().map(|scan| format!("split table {}", scan.table.name));
        let other = split.or(self.found.opaque_function.take()).or(self.found.needs_first.map(Into::into));
        let rounds_floats = self.lookup.defaults().is_some_and(|defaults| defaults.rounds_floats);
        let replayed = replayed.filter(|table| !(table.has_rules || table.is_unreadable || rounds_floats));
        self.effects.depends_on_literals |= replayed.is_none();
        self.found.varies |= self.sql.to_lowercase().contains("'now'");
        match (other, replayed) {
            (Some(other), _) => Route::Refused(Report::refusal(
                format!("a write to a whole table runs on every shard, and cannot use {other}"),
                "Read the values first, and write them with a statement of their own.",
            )),
            (None, Some(table)) => Route::Whole(WholeWrite::Replay(table)),
            (None, None) if !self.found.varies => Route::Whole(WholeWrite::Repeat),
            (None, None) => Route::Refused(Report::refusal(
                "this write to a whole table could give each shard different rows",
                "Give the table a primary key, and use a plain INSERT, UPDATE or DELETE that leaves that key alone. \
                 The role has to be able to read the table, and extra_float_digits has to be positive.",
            )),
        }
    }
}

fn is_at_cursor(statement: &NodeEnum) -> bool {
    tree::children(statement).into_iter().flatten().any(|it| matches!(it, NodeEnum::CurrentOfExpr(_)))
}

fn has_ctes(statement: &NodeEnum) -> bool {
    match statement {
        NodeEnum::InsertStmt(it) => it.with_clause.is_some(),
        NodeEnum::UpdateStmt(it) => it.with_clause.is_some(),
        NodeEnum::DeleteStmt(it) => it.with_clause.is_some(),
        _ => true,
    }
}
