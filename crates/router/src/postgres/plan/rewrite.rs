//! The SQL that the router writes for a statement. A client's text enters it only through the parser and the deparser,
//! or as an escaped literal.

use std::collections::BTreeSet;

use engines::postgres::split::key_is_in;
use pg_query::protobuf::{self as ast, OnConflictAction, OverridingKind};
use pg_query::{Node, NodeEnum};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use protocol::KeyRange;

use super::catalog::{Column, Table, quoted};
use super::syntax::{self, deparse, each, inner, is_star, items, node, select, sql_of, unexpected};
use super::write::{assigned, rows};
use super::{KEY_SETTING, Parent};
use crate::postgres::error::Report;

type Result<T> = std::result::Result<T, Report>;

fn expression(sql: &str) -> Result<Node> {
    syntax::expression(sql).map(node)
}

/// Leaves out the rows whose key, in `column`, is outside `range`.
pub fn confine(sql: &str, column: &str, range: &KeyRange) -> Result<String> {
    let mut statement = syntax::statement(sql)?;
    let condition = match &mut statement {
        NodeEnum::SelectStmt(it) => &mut it.where_clause,
        NodeEnum::UpdateStmt(it) => &mut it.where_clause,
        NodeEnum::DeleteStmt(it) => &mut it.where_clause,
        _ => return Err(unexpected()),
    };
    syntax::add_condition(condition, syntax::expression(&key_is_in(column, range))?);
    deparse(statement)
}

/// Each server would salt a password differently, and the router can log in to all only with one salt.
pub fn hash_password(sql: &str) -> Result<Option<String>> {
    let mut statement = syntax::statement(sql)?;
    let options = match &mut statement {
        NodeEnum::CreateRoleStmt(it) => &mut it.options,
        NodeEnum::AlterRoleStmt(it) => &mut it.options,
        _ => return Ok(None),
    };
    for option in options {
        if let Some(NodeEnum::DefElem(option)) = &mut option.node
            && option.defname == "password"
            && let Some(NodeEnum::String(ast::String { sval })) = option.arg.as_mut().and_then(|it| it.node.as_mut())
            && !(sval.is_empty() || sval.starts_with("SCRAM-SHA-256$") || (sval.starts_with("md5") && sval.len() == 35))
        {
            *sval = postgres_protocol::password::scram_sha_256(sval.as_bytes());
        }
    }
    deparse(statement).map(Some)
}

/// An `ALTER TABLE` that adds columns with a default such as `now()`, which has to be computed once for all shards.
pub struct AddColumns(ast::AlterTableStmt);

impl AddColumns {
    pub fn new(sql: &str) -> Result<Self> {
        let NodeEnum::AlterTableStmt(statement) = syntax::statement(sql)? else { return Err(unexpected()) };
        Ok(Self(statement))
    }

    fn default(&mut self, name: &str) -> Option<&mut Box<Node>> {
        self.0.cmds.iter_mut().find_map(|command| {
            let NodeEnum::AlterTableCmd(command) = command.node.as_mut()? else { return None };
            let NodeEnum::ColumnDef(column) = command.def.as_mut()?.node.as_mut()? else { return None };
            column.constraints.iter_mut().filter(|_| column.colname == name).find_map(|it| match it.node.as_mut()? {
                NodeEnum::Constraint(it) if it.contype() == ast::ConstrType::ConstrDefault => it.raw_expr.as_mut(),
                _ => None,
            })
        })
    }

    /// A query for a column's default, as a constant in SQL.
    pub fn value_of(&mut self, column: &str) -> Result<String> {
        let default = sql_of(self.default(column).and_then(|it| it.node.as_ref()).ok_or_else(unexpected)?)?;
        Ok(format!("SELECT format('CAST(%L AS %s)', v, pg_typeof(v)) FROM (SELECT {default}) AS s (v)"))
    }

    /// Gives the present rows that constant, and later ones the default.
    pub fn fill(&mut self, column: &str, constant: &str) -> Result<()> {
        let default = std::mem::replace(self.default(column).ok_or_else(unexpected)?, expression(constant)?.into());
        let set = ast::AlterTableCmd {
            subtype: ast::AlterTableType::AtColumnDefault.into(),
            name: column.into(),
            def: Some(default),
            behavior: ast::DropBehavior::DropRestrict.into(),
            ..Default::default()
        };
        self.0.cmds.push(node(NodeEnum::AlterTableCmd(set.into())));
        Ok(())
    }

    pub fn sql(self) -> Result<String> {
        deparse(NodeEnum::AlterTableStmt(self.0))
    }
}

/// An `INSERT` into a split table, whose rows may belong to several shards.
pub struct Insert<'a> {
    statement: ast::InsertStmt,
    /// The column that decides where a row goes: the key, or the one that refers to `parent`.
    column: &'a Column,
    parent: Option<&'a Parent>,
    /// Where that column stands in each row.
    place: usize,
    /// The rows of its `VALUES`, each with a value for that column.
    rows: Option<Vec<Vec<Node>>>,
    /// Whether some row takes that value from the column's default.
    pub uses_default: bool,
}

fn cast(value: &NodeEnum, column: &Column) -> Result<String> {
    Ok(format!("CAST({} AS {})", sql_of(value)?, column.sql_type))
}

impl<'a> Insert<'a> {
    pub fn new(sql: &str, table: &'a Table, parent: Option<&'a Parent>) -> Result<Self> {
        let NodeEnum::InsertStmt(statement) = syntax::statement(sql)? else { return Err(unexpected()) };
        let column =
            parent.map_or(table.key_column(), |parent| table.column(&parent.reference.from)).ok_or_else(unexpected)?;
        if column.is_generated {
            let message = format!("the router cannot compute the generated key of {}", table.name);
            return Err(Report::refusal(message, format!("Choose a shard with SET LOCAL {KEY_SETTING} = '<key>'.")));
        }
        let rows = match statement.select_stmt {
            None => Some(vec![Vec::new()]),
            Some(_) => rows(&statement).map(|rows| each(rows).map(|row| items(row).to_vec()).collect()),
        };
        let mut insert = Self { statement: *statement, column, parent, place: 0, rows, uses_default: false };
        match insert.rows.is_some() {
            true => insert.fill_defaults(table)?,
            false => insert.type_literals(table)?,
        }
        let filled = table.filled(assigned(&insert.statement.cols));
        insert.place = filled.iter().position(|name| *name == column.name).ok_or_else(unexpected)?;
        Ok(insert)
    }

    /// Gives each row an expression for the deciding column.
    fn fill_defaults(&mut self, table: &Table) -> Result<()> {
        let (listed, rows) = (&mut self.statement.cols, self.rows.get_or_insert_default());
        let target =
            |name: &str| node(NodeEnum::ResTarget(ast::ResTarget { name: name.into(), ..Default::default() }.into()));
        if listed.is_empty() {
            *listed = table.columns.iter().take(rows.first().map_or(0, Vec::len)).map(|it| target(&it.name)).collect();
        }
        let place = assigned(listed).iter().position(|name| *name == self.column.name).unwrap_or(listed.len());
        if place == listed.len() {
            listed.push(target(&self.column.name));
            rows.iter_mut().for_each(|row| row.push(node(NodeEnum::SetToDefault(Default::default()))));
        }
        let default = expression(self.column.default.as_deref().unwrap_or("NULL"))?;
        for value in rows.iter_mut().filter_map(|row| row.get_mut(place)) {
            if let Some(NodeEnum::SetToDefault(_)) = value.node {
                (*value, self.uses_default) = (default.clone(), true);
                // The key may be an identity column that takes no other values.
                self.statement.r#override = OverridingKind::OverridingSystemValue.into();
            }
        }
        Ok(())
    }

    /// A literal takes the type of its column in an `INSERT`, but would be text in a subquery.
    fn type_literals(&mut self, table: &Table) -> Result<()> {
        let columns = table.filled(assigned(&self.statement.cols)).into_iter().map(|name| table.column(name));
        let Some(NodeEnum::SelectStmt(select)) = self.statement.select_stmt.as_mut().and_then(|it| it.node.as_mut())
        else {
            return Ok(());
        };
        for (target, column) in select.target_list.iter_mut().zip(columns) {
            let (Some(NodeEnum::ResTarget(target)), Some(column)) = (&mut target.node, column) else { continue };
            match inner(&target.val) {
                _ if is_star(target) => break,
                Some(literal @ NodeEnum::AConst(ast::AConst { val: None | Some(ast::a_const::Val::Sval(_)), .. })) => {
                    target.val = Some(expression(&cast(literal, column)?)?.into());
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// The statement's `SELECT` as an item of `FROM`, and the deciding value in its rows.
    fn source(&self) -> Result<(String, String)> {
        let query = deparse(inner(&self.statement.select_stmt).ok_or_else(unexpected)?.clone())?;
        let columns: Vec<String> = (0..=self.place).map(|place| format!("shardwright_{place}")).collect();
        Ok((
            format!("({query}) AS source ({})", columns.join(", ")),
            format!("CAST(shardwright_{} AS {})", self.place, self.column.sql_type),
        ))
    }

    /// A query for each row's deciding value, as text and in order.
    pub fn values(&self) -> Result<String> {
        let query = match &self.rows {
            None => self.source().map(|(source, value)| format!("SELECT {value}::text FROM {source}"))?,
            Some(rows) => {
                let value = |row: &Vec<Node>| {
                    Ok(format!("({}::text)", cast(each(row).nth(self.place).ok_or_else(unexpected)?, self.column)?))
                };
                format!("VALUES {}", rows.iter().map(value).collect::<Result<Vec<_>>>()?.join(", "))
            }
        };
        let with_ctes = ast::SelectStmt { with_clause: self.statement.with_clause.clone(), ..select(&query)? };
        deparse(NodeEnum::SelectStmt(with_ctes.into()))
    }

    /// If the rows take their key from a parent: a query for that of each value in the JSON array `$1`.
    pub fn parents_keys(&self) -> Option<String> {
        let Parent { table, reference } = self.parent?;
        let (key, to) = (escape_identifier(table.key.as_ref()?), escape_identifier(&reference.to));
        let key = format!(
            "SELECT p.{key}::text FROM {} p WHERE p.{to} = CAST(given.value AS {}) LIMIT 1",
            table.name, self.column.sql_type
        );
        Some(format!("SELECT ({key}) FROM json_array_elements_text($1::json) given"))
    }

    /// The statement for one shard. `own` has the number and the deciding value of each of its rows.
    pub fn part(&self, own: &[(usize, Option<&str>)], range: &KeyRange) -> Result<String> {
        let literal = |value: Option<&str>| value.map_or("NULL".into(), escape_literal);
        let source = match &self.rows {
            None => {
                let (source, value) = self.source()?;
                let values = own.iter().map(|(_, value)| literal(*value)).collect::<BTreeSet<_>>();
                let is_own = match self.parent {
                    Some(_) => format!(
                        "array_position(ARRAY[{}]::text[], {value}::text) IS NOT NULL",
                        Vec::from_iter(values).join(", ")
                    ),
                    None => key_is_in(&value, range),
                };
                select(&format!("SELECT * FROM {source} WHERE {is_own}"))?
            }
            Some(rows) => {
                let row = |(number, value): &(usize, Option<&str>)| {
                    let mut items = rows.get(*number).ok_or_else(unexpected)?.clone();
                    // The value was computed once, and may not come out the same again.
                    let val = value.map(|value| ast::a_const::Val::Sval(ast::String { sval: value.into() }));
                    items[self.place] =
                        node(NodeEnum::AConst(ast::AConst { isnull: val.is_none(), val, location: -1 }));
                    Ok(node(NodeEnum::List(ast::List { items })))
                };
                ast::SelectStmt { values_lists: own.iter().map(row).collect::<Result<_>>()?, ..select("SELECT")? }
            }
        };
        let select_stmt = Some(node(NodeEnum::SelectStmt(source.into())).into());
        deparse(NodeEnum::InsertStmt(ast::InsertStmt { select_stmt, ..self.statement.clone() }.into()))
    }
}

/// A write to a whole table, as the first shard and the others run it. Both return each row as text, in a last column.
pub struct Replay {
    pub first: String,
    /// Takes the first shard's rows, as an array of text.
    pub others: String,
    /// Whether the client's statement has a `RETURNING` of its own.
    pub returns_rows: bool,
}

impl Replay {
    pub fn new(sql: &str, table: &Table) -> Result<Self> {
        let mut statement = syntax::statement(sql)?;
        let list = |names: Vec<&str>, each: &dyn Fn(String) -> String, between| {
            let mut names: Vec<String> = names.into_iter().map(escape_identifier).collect();
            names.sort();
            names.dedup();
            names.into_iter().map(each).collect::<Vec<_>>().join(between)
        };
        let primary_key = || table.primary_key.iter().map(String::as_str).collect();
        let stored = |name: &&str| table.column(name).is_some_and(|column| !column.is_generated);
        let set = |assignments: &[Node], from: &str| {
            list(assigned(assignments).into_iter().filter(stored).collect(), &|it| format!("{it} = {from}.{it}"), ", ")
        };
        let (name, rows) = (&table.name, format!("unnest($1::text[]::{}[]) AS r", table.name));
        let same_row = list(primary_key(), &|it| format!("t.{it} = r.{it}"), " AND ");
        let (relation, returning, others) = match &mut statement {
            NodeEnum::InsertStmt(it) => {
                let columns = list(table.filled(Vec::new()).into_iter().filter(stored).collect(), &|it| it, ", ");
                let mut others =
                    format!("INSERT INTO {name} AS t ({columns}) OVERRIDING SYSTEM VALUE SELECT {columns} FROM {rows}");
                if let Some(conflict) =
                    it.on_conflict_clause.as_ref().filter(|it| it.action() == OnConflictAction::OnconflictUpdate)
                {
                    let key = list(primary_key(), &|it| it, ", ");
                    others += &format!(" ON CONFLICT ({key}) DO UPDATE SET {}", set(&conflict.target_list, "excluded"));
                }
                (&it.relation, &mut it.returning_clause, others)
            }
            NodeEnum::UpdateStmt(it) => {
                let others =
                    format!("UPDATE {name} AS t SET {} FROM {rows} WHERE {same_row}", set(&it.target_list, "r"));
                (&it.relation, &mut it.returning_clause, others)
            }
            NodeEnum::DeleteStmt(it) => (
                &it.relation,
                &mut it.returning_clause,
                format!("DELETE FROM {name} AS t USING {rows} WHERE {same_row}"),
            ),
            _ => return Err(unexpected()),
        };
        let relation = relation.as_ref().ok_or_else(unexpected)?;
        let alias = quoted(&[syntax::alias_of(relation)]);
        let returns_rows = returning.is_some();
        returning.get_or_insert_default().exprs.extend(select(&format!("SELECT CAST({alias}.* AS text)"))?.target_list);
        Ok(Self { first: deparse(statement)?, others: others + " RETURNING CAST(t.* AS text)", returns_rows })
    }
}
