//! Plans a statement whose rows have to be brought together from several shards.
//!
//! Each part of it that shards can run by themselves becomes a [`Source`]. The router fetches those, and passes their
//! rows to the rest of the statement as arrays. So PostgreSQL evaluates everything, as the client's own role.

mod aggregate;
mod merge;
pub mod rows;
mod tables;
mod writes;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use pg_query::NodeEnum;
use pg_query::protobuf::{self as ast, SubLinkType};

use self::rows::{Column, Query, Site, Source};
use self::tables::{Enclosing, Names};
use super::catalog::{Catalog, Lookup, Missing};
use super::query::{Analysis, Findings, Output};
use super::scope::Scope;
use super::syntax::{self, each, inner, is_star, node, sql_of_select, targets, words};
use super::tree::{self, Branch};
use super::utility::SCROLL;
use crate::postgres::error::{Report, sqlstate};
use crate::postgres::wire::Oid;

/// Each subquery is examined once for every query around it.
const EXAMINATION_LIMIT: usize = 5000;
/// `CURSOR_OPT_NO_SCROLL`.
const NO_SCROLL: i32 = 0x4;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Conditions {
    /// Whether a shard still has copies of its siblings' rows.
    pub is_trimming: bool,
    /// Whether the transaction keeps one snapshot, so that a later statement sees what an earlier one did.
    pub has_snapshot: bool,
}

pub struct Gather {
    /// Their rows are parameters, in this order, after the client's own.
    pub sources: Vec<Source>,
    /// It reads no split table but one that it writes.
    pub statement: Query,
}

/// What a server has said of queries, by their text.
#[derive(Default)]
pub struct Described {
    /// How many parameters the client's statement has.
    pub parameters: usize,
    pub names: HashMap<String, Vec<String>>,
    pub columns: HashMap<String, Vec<Column>>,
}

/// What has to be looked up before the planner is run again.
#[derive(Default, PartialEq)]
pub struct Wanted {
    pub catalog: Missing,
    pub names: BTreeSet<String>,
    /// With the types of the parameters that follow the client's.
    pub columns: BTreeMap<String, Vec<Oid>>,
}

pub enum Stop {
    Wants(Box<Wanted>),
    Refused(Report),
}

/// Why a part of the statement cannot be planned.
enum Halt {
    Lookup,
    Refused(Report),
}

impl From<Report> for Halt {
    fn from(report: Report) -> Self {
        Self::Refused(report)
    }
}

type Attempt<T = ()> = Result<T, Halt>;

/// The other parts of the statement may want lookups too, and all are made at once.
fn go_on(attempt: Attempt) -> Attempt {
    if let Err(Halt::Lookup) = attempt { Ok(()) } else { attempt }
}

struct Planner<'a> {
    analysis: Analysis<'a>,
    described: &'a Described,
    conditions: Conditions,
    wanted: Wanted,
    sources: Vec<Source>,
    names: Names,
    /// Whether several shards may run the part that is being planned, and have to agree on its rows.
    is_repeated: bool,
    examinations: usize,
}

/// What a query uses, and what it gives.
struct Facts {
    found: Findings,
    output: Output,
    /// Where it can run, if its `ORDER BY`, `DISTINCT` and `LIMIT` are applied again afterwards.
    site: Option<Site>,
}

impl Facts {
    fn is_closed(&self, is_nested: bool) -> bool {
        !(self.found.has_outer_ctes || (is_nested && self.found.has_outer_columns))
    }
}

pub fn plan(sql: &str, catalog: &Catalog, described: &Described, conditions: Conditions) -> Result<Gather, Stop> {
    let mut statement = syntax::statement(sql).map_err(Stop::Refused)?;
    let mut analysis = Analysis::new("", &[], Lookup { catalog, missing: Missing::default() });
    analysis.is_in_view = true;
    let (wanted, sources, names, is_repeated, examinations) = Default::default();
    let mut planner = Planner { analysis, described, conditions, wanted, sources, names, is_repeated, examinations };
    let planned = planner.statement(&mut statement);
    let Planner { analysis, wanted, sources, .. } = planner;
    let wanted = Wanted { catalog: analysis.lookup.missing, ..wanted };
    match planned {
        Err(Halt::Refused(report)) if wanted == Wanted::default() => Err(Stop::Refused(report)),
        Ok(()) if wanted == Wanted::default() => {
            rows::check(&sources, described.parameters).map_err(Stop::Refused)?;
            Ok(Gather { sources, statement: Query::of(statement).map_err(Stop::Refused)? })
        }
        _ => Err(Stop::Wants(wanted.into())),
    }
}

/// A table that is replaced by its rows has no schema.
fn drop_schemas(statement: &mut NodeEnum) {
    tree::change_all(statement, &mut |node| {
        if let NodeEnum::ColumnRef(reference) = node {
            reference.fields.drain(..reference.fields.len().saturating_sub(2));
        }
    });
}

/// `EXISTS` needs one row, and none of its columns.
fn shorten(select: &mut ast::SelectStmt) {
    if select.larg.is_none() && select.locking_clause.is_empty() && select.limit_count.is_none() {
        (select.limit_count, select.limit_option) =
            (Some(node(syntax::integer(1)).into()), ast::LimitOption::Count.into());
    }
    let has_positions =
        [&select.sort_clause, &select.group_clause, &select.distinct_clause].iter().any(|it| !it.is_empty());
    let is_all = |it: &ast::ResTarget| is_star(it) && matches!(inner(&it.val), Some(NodeEnum::ColumnRef(_)));
    if !has_positions && targets(&select.target_list).all(is_all) {
        select.target_list.clear();
    }
}

impl Planner<'_> {
    fn statement(&mut self, statement: &mut NodeEnum) -> Attempt {
        drop_schemas(statement);
        self.names = Names::of(vec![statement]);
        match statement {
            NodeEnum::SelectStmt(select) => self.query(select, false),
            NodeEnum::DeclareCursorStmt(cursor) => {
                // A server lets the cursor of a simple query go backwards without being asked to.
                if cursor.options & NO_SCROLL == 0 {
                    cursor.options |= SCROLL;
                }
                cursor.query.nodes_mut().into_iter().try_for_each(|query| self.statement(query))
            }
            NodeEnum::ExplainStmt(explain) => {
                *statement = inner(&explain.query).ok_or_else(syntax::unexpected)?.clone();
                self.statement(statement)
            }
            _ => self.write(statement),
        }
    }

    /// What the analysis has found since it was last asked.
    fn findings(&mut self) -> Attempt<Findings> {
        let mut found = std::mem::take(&mut self.analysis.found);
        self.examinations += 1;
        match found.refusal.take() {
            _ if self.analysis.lookup.missing != Missing::default() => Err(Halt::Lookup),
            Some(refusal) => Err(refusal.into()),
            None if self.examinations > EXAMINATION_LIMIT => {
                Err(Report::new(sqlstate::TOO_COMPLEX, "the statement has too many parts to run across shards").into())
            }
            None => Ok(found),
        }
    }

    fn examine(&mut self, select: &ast::SelectStmt) -> Attempt<Facts> {
        self.analysis.effects.reads_last_value = false;
        let output = self.analysis.select(select, &Scope::default());
        let anchors = self.analysis.anchors_within(&output, output.partitions.iter());
        let (anchor, found) = (self.analysis.anchor(&anchors, &output.input.items), self.findings()?);
        let needs_one_session = found.needs_first.is_some()
            || found.setting.is_some()
            || found.has_volatile_subquery
            || self.analysis.effects.reads_last_value;
        let site = match anchor {
            _ if needs_one_session => None,
            _ if found.scans.is_empty() => Some(Site::One),
            Some(anchor) if anchor.column.is_some() || !self.conditions.is_trimming => Some(Site::Each(anchor.column)),
            _ => None,
        };
        Ok(Facts { found, output, site })
    }

    /// Whole tables are fetched too, since the rest of the statement would see them at a later moment.
    fn needs_rows(&self, found: &Findings) -> bool {
        !found.scans.is_empty() || (found.reads_whole && !found.has_locks && !self.conditions.has_snapshot)
    }

    /// Rewrites a query so that it reads rows from parameters. `is_nested` says whether it may use outer columns.
    fn query(&mut self, select: &mut ast::SelectStmt, is_nested: bool) -> Attempt {
        let attempt = self.examine(select).and_then(|facts| {
            if self.is_repeated && facts.found.is_random && facts.is_closed(is_nested) {
                return self.evaluate_once(select);
            }
            if !self.needs_rows(&facts.found) {
                return Ok(());
            }
            if facts.is_closed(is_nested) && !facts.found.reads_catalogs {
                let mut rest = self.merge(select, &facts)?;
                if rest.is_none() && !facts.found.scans.is_empty() {
                    rest = self.aggregate(select, &facts)?;
                }
                if let Some(rest) = rest {
                    *select = rest;
                    return self.expressions(select);
                }
            }
            self.parts(select, is_nested)
        });
        go_on(attempt)
    }

    fn parts(&mut self, select: &mut ast::SelectStmt, is_nested: bool) -> Attempt {
        let outer = self.ctes(&mut select.with_clause, is_nested)?;
        [&mut select.larg, &mut select.rarg].into_iter().flatten().try_for_each(|arm| self.query(arm, is_nested))?;
        let enclosing = Enclosing {
            conditions: syntax::conjuncts(inner(&select.where_clause)),
            has_star: targets(&select.target_list).any(is_star),
            is_locking: !select.locking_clause.is_empty(),
            is_nested,
        };
        let fetched = self.from(select.from_clause.nodes_mut(), &enclosing)?;
        tables::group_by_dependants(select, &fetched);
        self.expressions(select)?;
        self.analysis.outer_ctes.truncate(outer);
        Ok(())
    }

    /// Leaves their names in force, and returns how many were before.
    fn ctes(&mut self, clause: &mut Option<ast::WithClause>, is_nested: bool) -> Attempt<usize> {
        let outer = self.analysis.outer_ctes.len();
        let names: Vec<String> = cte_names(clause).collect();
        let is_recursive = clause.as_ref().is_some_and(|clause| clause.recursive);
        for (place, cte) in clause.nodes_mut().into_iter().enumerate() {
            self.analysis.outer_ctes.extend_from_slice(if is_recursive { &names } else { &names[..place] });
            self.subqueries(cte, is_nested)?;
            self.analysis.outer_ctes.truncate(outer);
        }
        self.analysis.outer_ctes.extend(names);
        Ok(outer)
    }

    /// Plans the subqueries in a query's own expressions.
    fn expressions(&mut self, select: &mut ast::SelectStmt) -> Attempt {
        let ast::SelectStmt { with_clause, larg, rarg, from_clause, .. } = select;
        let others = (with_clause.take(), larg.take(), rarg.take(), std::mem::take(from_clause));
        let planned = select.nodes_mut().into_iter().try_for_each(|node| self.subqueries(node, true));
        (select.with_clause, select.larg, select.rarg, select.from_clause) = others;
        planned
    }

    fn subqueries(&mut self, node: &mut NodeEnum, is_nested: bool) -> Attempt {
        match node {
            NodeEnum::SelectStmt(select) => return self.query(select, is_nested),
            NodeEnum::SubLink(link) if link.sub_link_type() == SubLinkType::ExistsSublink => {
                if let Some(NodeEnum::SelectStmt(select)) = link.subselect.nodes_mut().pop() {
                    shorten(select);
                }
            }
            _ => {}
        }
        tree::children_mut(node).into_iter().try_for_each(|child| self.subqueries(child, is_nested))
    }

    /// The names of a query's columns.
    fn names_of(&mut self, select: &ast::SelectStmt) -> Attempt<Vec<String>> {
        let name = |target: &ast::ResTarget| match inner(&target.val).filter(|_| !is_star(target))? {
            _ if !target.name.is_empty() => Some(target.name.clone()),
            NodeEnum::ColumnRef(it) => words(&it.fields).pop().map(Into::into),
            NodeEnum::FuncCall(it) => words(&it.funcname).pop().map(Into::into),
            _ => None,
        };
        let has_list = select.larg.is_none() && select.values_lists.is_empty();
        if let Some(names) = targets(&select.target_list).map(name).collect::<Option<_>>().filter(|_| has_list) {
            return Ok(names);
        }
        let sql = sql_of_select(select)?;
        self.described.names.get(&sql).cloned().ok_or_else(|| {
            self.wanted.names.insert(sql);
            Halt::Lookup
        })
    }

    /// `None` if some value cannot be passed to a server, as an anonymous record cannot.
    fn source(&mut self, select: &ast::SelectStmt, site: Site) -> Attempt<Option<Source>> {
        let query = Query::of(NodeEnum::SelectStmt(select.clone().into()))?;
        let Some(columns) = self.described.columns.get(&query.sql) else {
            let types = if site == Site::Step { rows::parameter_types(&self.sources) } else { Vec::new() };
            self.wanted.columns.insert(query.sql, types);
            return Err(Halt::Lookup);
        };
        let first = self.described.parameters + rows::parameter_types(&self.sources).len();
        let source = Source { query, site, columns: columns.clone(), first, locking: None };
        Ok(columns.iter().all(Column::can_be_passed).then_some(source))
    }

    /// Returns the source as it will be fetched. Two that are the same are fetched once, unless they are volatile.
    fn add(&mut self, source: Source, found: &Findings) -> Source {
        let same = self.sources.iter().find(|it| it.query.sql == source.query.sql && found.volatile_calls == 0);
        same.cloned().unwrap_or_else(|| {
            self.sources.push(source.clone());
            source
        })
    }
}

fn cte_names(clause: &Option<ast::WithClause>) -> impl Iterator<Item = String> {
    let ctes = clause.iter().flat_map(|clause| each(&clause.ctes));
    ctes.filter_map(|it| if let NodeEnum::CommonTableExpr(cte) = it { Some(cte.ctename.clone()) } else { None })
}
