//! Plans a statement by its kind, and those that are neither queries nor writes.

use pg_query::protobuf::{
    self as ast, AlterTableType, ConstrType, DiscardMode, ObjectType, ReindexObjectType, TransactionStmtKind,
    VariableSetKind,
};
use pg_query::{Node, NodeEnum};

use super::catalog::{Isolation, Relation, name_of, quoted};
use super::query::{Analysis, Findings};
use super::scope::Scope;
use super::syntax::{each, inner, is_on, items, option, words};
use super::{Across, Control, Explain, Fetch, NewIndex, Review, Route, Setting};
use crate::postgres::error::Report;

const SEPARATELY: Route = Route::Separately(None);
/// `CURSOR_OPT_HOLD`.
pub const SCROLL: i32 = 0x2;
const WITH_HOLD: i32 = 0x20;

fn refused(message: &str, hint: &str) -> Route {
    Route::Refused(Report::refusal(message, hint))
}

fn isolation(options: &[Node]) -> Option<Isolation> {
    serde_json::from_value(option(options, "transaction_isolation")?.into()).ok()
}

fn is_temporary(relation: &ast::RangeVar) -> bool {
    relation.relpersistence == "t" || relation.schemaname == "pg_temp"
}

fn commands(alter: &ast::AlterTableStmt) -> impl Iterator<Item = &ast::AlterTableCmd> {
    each(&alter.cmds).filter_map(|it| if let NodeEnum::AlterTableCmd(command) = it { Some(&**command) } else { None })
}

fn constraint(column: &ast::ColumnDef, kind: ConstrType) -> Option<&ast::Constraint> {
    each(&column.constraints).find_map(|it| match it {
        NodeEnum::Constraint(it) if it.contype() == kind => Some(&**it),
        _ => None,
    })
}

fn default_of(column: &ast::ColumnDef) -> Option<&NodeEnum> {
    inner(&constraint(column, ConstrType::ConstrDefault)?.raw_expr)
}

fn is_numbered(column: &ast::ColumnDef) -> bool {
    let is_serial = column.type_name.iter().flat_map(|it| words(&it.names)).any(|name| name.contains("serial"));
    is_serial || constraint(column, ConstrType::ConstrIdentity).is_some()
}

impl Analysis<'_> {
    pub fn statement(&mut self, statement: &NodeEnum) -> Route {
        use NodeEnum::*;
        self.found = Findings::default();
        match statement {
            SelectStmt(it) if it.into_clause.is_some() => self.create_from(it.into_clause.as_deref(), statement, false),
            SelectStmt(select) => self.read(select),
            InsertStmt(_) | UpdateStmt(_) | DeleteStmt(_) | MergeStmt(_) => self.top_write(statement),
            CopyStmt(copy) => self.copy(copy),
            TransactionStmt(it) => self.control(it),
            VariableSetStmt(it) => self.set(it),
            ExplainStmt(it) => {
                let is_text = option(&it.options, "format").is_none_or(|format| format.eq_ignore_ascii_case("text"));
                self.explain = Some(Explain { is_text, runs: is_on(&it.options, "analyze") });
                self.effects.depends_on_literals = true;
                let route = inner(&it.query).map_or(Route::Any, |query| self.statement(query));
                self.effects.writes |= self.effects.writes_rows;
                if route == Route::Catalogs { Route::First("system catalogs") } else { route }
            }
            DeclareCursorStmt(it) => {
                self.effects.declares_cursor = Some(it.portalname.clone());
                if it.options & WITH_HOLD != 0 {
                    (self.effects.may_pin, self.effects.cannot_prepare) = (true, true);
                }
                let streams = |own: &Across| *own == Across::Concatenate { limit: None } && it.options & SCROLL == 0;
                let across = |own| if streams(&own) { own } else { Across::Gather };
                inner(&it.query).map_or(Route::Any, |query| self.enclosed(query, across))
            }
            FetchStmt(it) => {
                self.effects.depends_on_literals = true;
                let count = u64::try_from(it.how_many)
                    .ok()
                    .filter(|count| *count > 0 && it.direction() == ast::FetchDirection::FetchForward);
                let count = count.map(|count| if count == i64::MAX as u64 { u64::MAX } else { count });
                Route::Cursor(
                    it.portalname.clone(),
                    count.map_or(Fetch::Other, if it.ismove { Fetch::Skip } else { Fetch::Rows }),
                )
            }
            ClosePortalStmt(it) => {
                self.effects.may_pin = true;
                if it.portalname.is_empty() { Route::Held } else { Route::Cursor(it.portalname.clone(), Fetch::Close) }
            }
            DiscardStmt(it) => {
                self.effects.may_pin = true;
                self.effects.forgets_statements |= it.target() == DiscardMode::DiscardAll;
                Route::Held
            }
            DeallocateStmt(it) => {
                self.effects.may_pin = true;
                self.effects.forgets_statements |= it.isall;
                if it.isall { Route::Held } else { Route::Deallocate(it.name.clone()) }
            }
            PrepareStmt(it) => self.prepare(it),
            ExecuteStmt(_) => Route::First("statements from PREPARE"),
            CallStmt(it) => {
                it.funccall.iter().for_each(|call| self.expression(&FuncCall(call.clone()), &Scope::default()));
                self.route(None, Err("CALL"))
            }
            DoStmt(it) => self.block(&option(&it.args, "as").unwrap_or_default()),
            VariableShowStmt(_) => self.without_snapshot(Route::Any),
            NotifyStmt(_) => {
                self.effects.cannot_prepare = true;
                self.without_snapshot(Route::Any)
            }
            ListenStmt(_) | UnlistenStmt(_) => {
                (self.effects.may_pin, self.effects.cannot_prepare) = (true, true);
                self.without_snapshot(Route::Everywhere(None))
            }
            LockStmt(it) => {
                let route = self.on_tables(each(&it.relations), Route::Everywhere(None));
                self.without_snapshot(route)
            }
            ConstraintsSetStmt(_) => self.without_snapshot(Route::Setting(Setting::of(Vec::new()))),
            LoadStmt(_) => {
                self.effects.pins = true;
                Route::Everywhere(None)
            }
            VacuumStmt(it) => {
                let tables = each(&it.rels)
                    .filter_map(|it| if let VacuumRelation(it) = it { it.relation.clone() } else { None });
                let tables: Vec<NodeEnum> = tables.map(RangeVar).collect();
                self.on_tables(tables.iter(), if it.is_vacuumcmd { SEPARATELY } else { Route::Everywhere(None) })
            }
            CheckPointStmt(_) | ClusterStmt(_) | AlterSystemStmt(_) => SEPARATELY,
            _ => self.definition(statement),
        }
    }

    fn without_snapshot(&mut self, route: Route) -> Route {
        self.effects.takes_no_snapshot = true;
        route
    }

    /// For the query of a cursor or a `COPY`, which spans shards as `across` says.
    fn enclosed(&mut self, query: &NodeEnum, across: impl FnOnce(Across) -> Across) -> Route {
        let refusal = || Report::refusal("COPY cannot run a write on several shards", "Run the write by itself.");
        match self.statement(query) {
            Route::Split(mut split) => {
                let across =
                    |own| if matches!(query, NodeEnum::SelectStmt(_)) { Ok(across(own)) } else { Err(refusal()) };
                (split.anchor, split.across) = (None, split.across.and_then(across));
                Route::Split(split)
            }
            Route::Whole(_) => Route::Refused(refusal()),
            Route::Setting(_) => Route::Any,
            Route::Catalogs => Route::First("system catalogs"),
            route => route,
        }
    }

    /// The server keeps such a statement, and the router cannot see into its `EXECUTE`.
    fn prepare(&mut self, prepare: &ast::PrepareStmt) -> Route {
        let route = inner(&prepare.query).map_or(Route::Any, |query| self.statement(query));
        self.effects.may_pin = true;
        self.effects.pins |= !self.effects.settings.is_empty();
        match route {
            Route::Any | Route::First(_) | Route::Catalogs => Route::First("statements from PREPARE"),
            _ => refused(
                "in a group of several shards, PREPARE takes only reads of whole tables",
                "Use the driver's prepared statements, which work for any statement.",
            ),
        }
    }

    fn control(&mut self, statement: &ast::TransactionStmt) -> Route {
        use TransactionStmtKind::*;
        let (name, chain) = (statement.savepoint_name.clone(), statement.chain);
        let control = match statement.kind() {
            TransStmtBegin | TransStmtStart if !self.lookup.catalog.is_sharded => return Route::Any,
            TransStmtBegin | TransStmtStart => {
                let usual = self.lookup.defaults().map(|defaults| defaults.isolation);
                Control::Begin(isolation(&statement.options).or(usual).unwrap_or_default())
            }
            TransStmtCommit => Control::Commit { chain },
            TransStmtRollback => Control::Rollback { chain },
            TransStmtSavepoint => Control::Savepoint(name),
            TransStmtRelease => Control::Release(name),
            TransStmtRollbackTo => Control::RollbackTo(name),
            TransStmtPrepare | TransStmtCommitPrepared | TransStmtRollbackPrepared | Undefined => {
                return refused(
                    "a group of several shards does not take its clients' prepared transactions",
                    "Use COMMIT, which is atomic across shards.",
                );
            }
        };
        self.without_snapshot(Route::Control(control))
    }

    fn set(&mut self, set: &ast::VariableSetStmt) -> Route {
        let names: Option<Vec<String>> = match (set.kind(), set.name.as_str()) {
            (VariableSetKind::VarResetAll, _) => None,
            (VariableSetKind::VarSetMulti, "SESSION CHARACTERISTICS") => {
                Some(["isolation", "read_only", "deferrable"].map(|it| format!("default_transaction_{it}")).into())
            }
            (VariableSetKind::VarSetMulti, "TRANSACTION SNAPSHOT") => {
                return refused("a snapshot of one shard cannot be used in a group of several", "Use one session.");
            }
            (VariableSetKind::VarSetMulti, _) => Some(Vec::new()),
            (_, name) => Some(vec![name.to_lowercase()]),
        };
        if !set.is_local {
            names.iter().flatten().for_each(|name| self.effects.add_setting(name));
            // Any of the session's settings may have changed, and all are read back together.
            self.effects.may_pin |= names.is_none();
        }
        let level =
            each(&set.args).next().and_then(super::syntax::constant).filter(|_| set.name == "transaction_isolation");
        self.effects.depends_on_literals |= level.is_some();
        let isolation = match level {
            Some(level) => serde_json::from_value(level.to_lowercase().into()).ok(),
            None => isolation(&set.args).filter(|_| set.name == "TRANSACTION"),
        };
        self.without_snapshot(Route::Setting(Setting {
            names,
            is_of_transaction: set.name == "TRANSACTION",
            isolation,
        }))
    }

    /// For code that changes the schema, as migrations have it.
    pub fn run_code_everywhere(&mut self) -> Route {
        let effects = &mut self.effects;
        (effects.changes_schema, effects.changes_tables, effects.needs_review) = (true, true, true);
        Route::Everywhere(None)
    }

    fn block(&mut self, source: &str) -> Route {
        (self.effects.depends_on_literals, self.effects.writes, self.effects.draws) = (true, true, true);
        if self.effects.add_source(source).defines {
            return self.run_code_everywhere();
        }
        let source = source.to_lowercase();
        if !["(", "from", "into", "update", "truncate", "table", "execute"].iter().any(|it| source.contains(it)) {
            return Route::Any;
        }
        self.effects.may_write_whole = true;
        Route::needing_key("a DO block that may use tables would see only the shard that it runs on".into())
    }

    fn copy(&mut self, copy: &ast::CopyStmt) -> Route {
        self.effects.copies_in |= copy.is_from;
        if !copy.filename.is_empty() {
            return refused("each shard has files of its own", "Use COPY with STDIN or STDOUT, or psql's \\copy.");
        }
        let Some(relation) = &copy.relation else {
            return inner(&copy.query).map_or(Route::Any, |query| self.enclosed(query, |_| Across::CopyOut));
        };
        if !copy.is_from {
            return match self.lookup.relation(name_of(relation)) {
                // The server refuses these.
                Relation::Table(table) if table.is_partitioned => Route::Any,
                Relation::View(view) if !view.is_materialized => Route::Any,
                _ => {
                    let from_clause = vec![super::syntax::node(NodeEnum::RangeVar(relation.clone()))];
                    let select = ast::SelectStmt { from_clause, ..Default::default() };
                    self.enclosed(&NodeEnum::SelectStmt(select.into()), |_| Across::CopyOut)
                }
            };
        }
        (self.effects.writes_rows, self.effects.draws) = (true, true);
        self.add_code_of(relation);
        let table = match self.lookup.relation(name_of(relation)) {
            Relation::Table(table) => table,
            Relation::View(_) => {
                return refused("COPY to a view is not supported across shards", "Copy to its table.");
            }
            Relation::Temporary => {
                self.use_temporary_table();
                return Route::First("temporary tables");
            }
            Relation::System | Relation::Single | Relation::Unknown => {
                self.effects.depends_on_literals = true;
                return Route::First("sequences and foreign tables");
            }
        };
        self.add_triggers(table);
        if table.key.is_none() && !table.triggers.is_empty() {
            return refused("COPY to a whole table with triggers could give each shard different rows", "Use INSERT.");
        }
        let listed = table.filled(words(&copy.attlist));
        let is_needed = |name: &String, varies| table.key.as_ref().map_or(varies, |key| key == name);
        match table
            .columns
            .iter()
            .find(|it| is_needed(&it.name, it.default_varies) && !listed.contains(&it.name.as_str()))
        {
            Some(column) => refused(
                &format!("in a group of several shards, COPY to {} needs values for {}", table.name, column.name),
                "Add that column to the data, or use INSERT.",
            ),
            None => Route::CopyIn(table.clone()),
        }
    }

    /// `route`, unless the statement is about a temporary table.
    fn on_tables<'n>(&mut self, tables: impl Iterator<Item = &'n NodeEnum>, route: Route) -> Route {
        let names = tables.filter_map(|table| match table {
            NodeEnum::RangeVar(relation) => Some(name_of(relation)),
            NodeEnum::List(_) => Some(quoted(&words(items(table)))),
            _ => None,
        });
        let are_temporary: Vec<bool> =
            names.map(|name| matches!(self.lookup.relation(name), Relation::Temporary)).collect();
        self.effects.depends_on_literals = true;
        match (are_temporary.contains(&true), are_temporary.contains(&false)) {
            (false, _) => route,
            (true, false) => self.temporary(),
            (true, true) => refused("this names both temporary and other tables", "Use a statement for each kind."),
        }
    }

    fn on_table(&mut self, table: &Option<ast::RangeVar>, route: Route) -> Route {
        if table.as_ref().is_some_and(is_temporary) {
            return self.temporary();
        }
        self.on_tables(table.clone().map(NodeEnum::RangeVar).iter(), route)
    }

    fn temporary(&mut self) -> Route {
        (self.effects.may_pin, self.effects.cannot_prepare, self.effects.changes_tables) = (true, true, false);
        Route::First("temporary tables")
    }

    fn create_from(&mut self, into: Option<&ast::IntoClause>, query: &NodeEnum, is_view: bool) -> Route {
        let Some(table) = into.and_then(|into| into.rel.as_ref()) else { return Route::Any };
        (self.effects.writes, self.effects.changes_schema, self.effects.depends_on_literals) = (true, true, true);
        if let (true, NodeEnum::SelectStmt(select)) = (is_view, query) {
            return self.materialize(select);
        }
        let source = if let NodeEnum::SelectStmt(select) = query { self.read(select) } else { self.statement(query) };
        let is_empty = into.is_some_and(|into| into.skip_data);
        match source {
            Route::Refused(_) => source,
            Route::Split(mut split) if is_temporary(table) && !is_empty => {
                self.temporary();
                let refusal = Report::refusal("temporary tables are on the first shard", "Use a WITH query.");
                (split.anchor, split.needs_first, split.across) = (None, Some("temporary tables"), Err(refusal));
                Route::Split(split)
            }
            _ if is_temporary(table) => self.temporary(),
            Route::Split(_) | Route::Whole(_) if !is_empty => {
                refused("CREATE TABLE AS cannot read split tables", "Create the table, and fill it with INSERT.")
            }
            _ => Route::Everywhere(Some(Review {
                name: name_of(table),
                is_new: true,
                may_differ: true,
                ..Review::default()
            })),
        }
    }

    /// Each shard fills a materialized view from its own rows.
    fn materialize(&mut self, select: &ast::SelectStmt) -> Route {
        let sort_clause = if select.limit_count.is_some() { select.sort_clause.clone() } else { Vec::new() };
        match self.read(&ast::SelectStmt { sort_clause, ..select.clone() }) {
            Route::Split(split) if split.across != Ok(Across::Concatenate { limit: None }) => refused(
                "a materialized view cannot combine the rows of several shards, since each fills its own",
                "Group and join it by the key, or use a table that INSERT ... SELECT fills.",
            ),
            _ => Route::Everywhere(None),
        }
    }

    fn review(&mut self, table: &Option<ast::RangeVar>, review: Review) -> Route {
        let review = match table.as_ref().map(|table| self.lookup.relation(name_of(table))) {
            Some(Relation::Table(it)) => Some(Review { name: it.name.clone(), key_before: it.key.clone(), ..review }),
            _ => None,
        };
        self.on_table(table, Route::Everywhere(review))
    }

    fn alter_table(&mut self, alter: &ast::AlterTableStmt) -> Route {
        let mut review = Review::default();
        for command in commands(alter) {
            match (command.subtype(), inner(&command.def)) {
                (_, Some(NodeEnum::PartitionCmd(it))) if it.concurrent => return SEPARATELY,
                (AlterTableType::AtAlterColumnType, _) => review.may_differ = true,
                (AlterTableType::AtAddColumn, Some(NodeEnum::ColumnDef(column))) => {
                    self.found = Findings::default();
                    default_of(column).into_iter().for_each(|default| self.expression(default, &Scope::default()));
                    review.may_differ |= self.found.varies || is_numbered(column);
                    let is_stable = self.found.varies && !self.found.is_random && !command.missing_ok;
                    review.stable_defaults.extend(is_stable.then(|| column.colname.clone()));
                }
                _ => {}
            }
        }
        self.review(&alter.relation, review)
    }

    /// DDL.
    fn definition(&mut self, statement: &NodeEnum) -> Route {
        use NodeEnum::*;
        (self.effects.writes, self.effects.changes_schema, self.effects.depends_on_literals) = (true, true, true);
        self.effects.changes_tables |= matches!(statement, CreateStmt(_) | AlterTableStmt(_) | CreateSchemaStmt(_));
        self.effects.changes_sessions |= matches!(
            statement,
            CreatedbStmt(_)
                | DropdbStmt(_)
                | AlterDatabaseStmt(_)
                | AlterDatabaseSetStmt(_)
                | AlterRoleSetStmt(_)
                | DropRoleStmt(_)
        );
        self.effects.sets_password |= matches!(statement, CreateRoleStmt(_) | AlterRoleStmt(_));
        let everywhere = Route::Everywhere(None);
        match statement {
            CreateTableAsStmt(it) => {
                let is_view = it.objtype() == ObjectType::ObjectMatview;
                inner(&it.query).map_or(everywhere, |query| self.create_from(it.into.as_deref(), query, is_view))
            }
            CreateStmt(ast::CreateStmt { relation: Some(it), .. })
            | CreateSeqStmt(ast::CreateSeqStmt { sequence: Some(it), .. })
                if is_temporary(it) =>
            {
                self.temporary()
            }
            ViewStmt(it) if it.view.as_ref().is_some_and(is_temporary) => self.temporary(),
            CreateFunctionStmt(it) if words(&it.funcname).first() == Some(&"pg_temp") => self.temporary(),
            CreateTrigStmt(it) => self.on_table(&it.relation, everywhere),
            TruncateStmt(it) => self.on_tables(each(&it.relations), everywhere),
            IndexStmt(it) => {
                self.effects.changes_tables |= it.unique;
                let index =
                    it.relation.as_ref().map(|table| NewIndex { name: it.idxname.clone(), table: name_of(table) });
                self.on_table(&it.relation, if it.concurrent { Route::Separately(index) } else { everywhere })
            }
            DropStmt(it) => {
                // In a group of one shard, this is how a session is seen to give up its last temporary table.
                self.effects.may_pin = true;
                let kinds = [
                    ObjectType::ObjectTable,
                    ObjectType::ObjectView,
                    ObjectType::ObjectSequence,
                    ObjectType::ObjectIndex,
                ];
                let tables = each(&it.objects).filter(|_| kinds.contains(&it.remove_type()));
                self.on_tables(tables, if it.concurrent { SEPARATELY } else { everywhere })
            }
            AlterTableStmt(it) => self.alter_table(it),
            // `LIKE` may copy a range constraint.
            CreateStmt(it) if each(&it.table_elts).any(|it| matches!(it, TableLikeClause(_))) => {
                Route::Everywhere(it.relation.as_ref().map(|it| Review {
                    name: name_of(it),
                    is_new: true,
                    ..Review::default()
                }))
            }
            AlterSeqStmt(it)
                if it.options.len() == 1 && option(&it.options, "restart").is_some_and(|at| at != "true") =>
            {
                Route::First("sequences")
            }
            RenameStmt(it) => {
                self.effects.changes_sessions |= it.rename_type() == ObjectType::ObjectDatabase;
                self.review(&it.relation, Review::default())
            }
            AlterObjectSchemaStmt(it) => self.review(&it.relation, Review::default()),
            ReindexStmt(it) => {
                let is_of_one =
                    [ReindexObjectType::ReindexObjectIndex, ReindexObjectType::ReindexObjectTable].contains(&it.kind());
                self.on_table(
                    &it.relation,
                    if is_of_one && !is_on(&it.params, "concurrently") { everywhere } else { SEPARATELY },
                )
            }
            CreatedbStmt(_)
            | DropdbStmt(_)
            | AlterDatabaseStmt(_)
            | CreateTableSpaceStmt(_)
            | DropTableSpaceStmt(_) => SEPARATELY,
            CreateSubscriptionStmt(_) => {
                refused("every shard would take all rows of a subscription", "Write through the router.")
            }
            _ => everywhere,
        }
    }
}
