//! Decides where a statement runs, without I/O. A [`Plan`] holds for every statement of one shape, and
//! [`place`] applies it to one run's values.

pub mod catalog;
pub mod copy;
pub mod copy_out;
mod effects;
pub mod explain;
pub mod gather;
pub mod key;
pub mod own_objects;
pub mod place;
mod query;
pub mod rewrite;
mod route;
mod scope;
pub mod shape;
pub mod snapshot;
pub mod syntax;
#[cfg(test)]
mod tests;
mod tree;
mod utility;
mod write;

use std::ops::Range;
use std::sync::Arc;

use pg_query::NodeEnum;

use self::catalog::{Catalog, Isolation, Lookup, Missing, Reference, Table};
pub use self::effects::Effects;
use self::key::{Key, KeyType, Term};
use self::query::Analysis;
use super::error::Report;

/// The setting with which a client chooses a shard.
pub const KEY_SETTING: &str = "shardwright.key";

#[derive(Debug, PartialEq)]
pub struct Plan {
    pub route: Route,
    pub effects: Effects,
    pub explain: Option<Explain>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Explain {
    pub is_text: bool,
    pub runs: bool,
}

#[derive(Debug, PartialEq)]
pub enum Route {
    /// Every shard gives the same answer.
    Any,
    /// It uses this, which the first shard keeps for the group.
    First(&'static str),
    /// It reads the first shard's catalogs, from which the router's [own objects](own_objects) are left out.
    Catalogs,
    /// It asks about the session's last statement, as `currval` does.
    Last,
    /// To the shards on which this cursor was declared.
    Cursor(String, Fetch),
    Split(Box<Split>),
    Whole(WholeWrite),
    CopyIn(Arc<Table>),
    /// To every shard, within the transaction.
    Everywhere(Option<Review>),
    /// To every shard in turn, since it cannot run in a transaction.
    Separately(Option<NewIndex>),
    /// To each shard of the transaction, also those that join later.
    Setting(Setting),
    Control(Control),
    /// To each connection that the session holds, as `DISCARD ALL` has to.
    Held,
    Deallocate(String),
    /// Several statements, each of which is planned when its turn comes.
    Script,
    Refused(Report),
}

/// What is asked of a cursor. `ALL` is the greatest count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fetch {
    Rows(u64),
    Skip(u64),
    Close,
    /// It needs a cursor that can go backwards.
    Other,
}

/// A statement that uses split tables, or may.
#[derive(Debug, PartialEq)]
pub struct Split {
    /// The statement needs no rows but those with these keys.
    pub keys: Option<Vec<Key>>,
    /// A table that the statement does not confine to any keys.
    pub unconfined: Option<String>,
    pub anchor: Option<Anchor>,
    /// How its tables spell the key that a client chooses.
    pub key_type: Option<KeyType>,
    /// What else it uses, which the first shard keeps for the group.
    pub needs_first: Option<&'static str>,
    /// How it runs if it concerns several shards.
    pub across: Result<Across, Report>,
}

/// A table from which each result has one row, and with which all the other rows of that result share a shard.
#[derive(Debug, PartialEq)]
pub struct Anchor {
    pub keys: Option<Vec<Key>>,
    /// Its key as the outermost `WHERE` can name it.
    pub column: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Across {
    Concatenate {
        limit: Option<Term>,
    },
    /// The rows that it reads are [brought together](gather) first.
    Gather,
    /// The router runs the query of a `COPY TO`, and formats its rows.
    CopyOut,
    /// Each shard updates or deletes its own rows. The table is given if it has to keep to one [`snapshot`].
    Write(Option<Arc<Table>>),
    /// Each shard is sent its own rows.
    Insert(Arc<Table>, Option<Parent>),
}

/// The table from which a trigger is taken to fill the key of new rows, as it does for an ORM's join table.
#[derive(Debug, PartialEq)]
pub struct Parent {
    pub table: Arc<Table>,
    pub reference: Reference,
}

#[derive(Debug, PartialEq)]
pub enum WholeWrite {
    /// The first shard runs the statement, and the others take the rows that it made.
    Replay(Arc<Table>),
    /// The statement gives the same rows on every shard.
    Repeat,
    /// It reads split tables, whose rows are [brought together](gather) first.
    Gather,
}

/// A table that DDL may turn from whole to split or back, or fill differently on each shard.
#[derive(Debug, Default, PartialEq)]
pub struct Review {
    pub name: String,
    /// Whether the statement makes it. Otherwise it may get another name.
    pub is_new: bool,
    pub key_before: Option<String>,
    pub may_differ: bool,
    /// New columns whose default gives all rows one value, which is not the same on each shard.
    pub stable_defaults: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub struct NewIndex {
    /// Empty if the server chooses it.
    pub name: String,
    pub table: String,
}

#[derive(Debug, Default, PartialEq)]
pub struct Setting {
    /// `None` if only running it shows which settings it changes.
    pub names: Option<Vec<String>>,
    pub is_of_transaction: bool,
    pub isolation: Option<Isolation>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Control {
    Begin(Isolation),
    Commit { chain: bool },
    Rollback { chain: bool },
    Savepoint(String),
    Release(String),
    RollbackTo(String),
}

impl Plan {
    /// Whether it is a `BEGIN` or a `SET TRANSACTION`, which a chained transaction takes over.
    pub fn sets_characteristics(&self) -> bool {
        match &self.route {
            Route::Setting(setting) => setting.is_of_transaction,
            route => matches!(route, Route::Control(Control::Begin(_))),
        }
    }
}

impl Setting {
    fn of(names: Vec<String>) -> Self {
        Self { names: Some(names), ..Self::default() }
    }
}

impl Route {
    /// For what works only on a shard that the client has chosen.
    fn needing_key(why: String) -> Self {
        let across = Err(Report::refusal(why, format!("Choose a shard with SET LOCAL {KEY_SETTING} = '<key>'.")));
        Self::Split(Box::new(Split {
            keys: None,
            unconfined: None,
            anchor: None,
            key_type: None,
            needs_first: None,
            across,
        }))
    }
}

/// `literals` are those of the statement's shape, if it has one.
pub fn plan(sql: &[u8], literals: &[Range<usize>], catalog: &Catalog) -> Result<Plan, Missing> {
    let text = String::from_utf8_lossy(sql);
    let statements = match syntax::parse(&text) {
        Ok(statements) => statements,
        Err(report) => return Ok(unreadable(report, &text, catalog)),
    };
    let mut analysis = Analysis::new(&text, literals, Lookup { catalog, missing: Missing::default() });
    let statements: Vec<&NodeEnum> = statements.iter().filter_map(|raw| syntax::inner(&raw.stmt)).collect();
    let mut route = match statements[..] {
        [] => Route::Any,
        [only] => analysis.statement(only),
        _ if catalog.is_sharded => Route::Script,
        _ => statements.iter().fold(Route::Any, |any, statement| (analysis.statement(statement), any).1),
    };
    match route {
        Route::Deallocate(_) => {}
        _ if !catalog.is_sharded => route = Route::Any,
        // These have to work in a failed transaction, or let a client put its settings right.
        Route::Control(_) | Route::Setting(_) | Route::Script => {}
        _ if analysis.lookup.defaults().is_some_and(|defaults| !defaults.is_standard) => {
            route = Route::Refused(Report::refusal(
                "a group of several shards needs client_encoding UTF8 and standard_conforming_strings on",
                "Set both for the session.",
            ));
        }
        _ => {}
    }
    let Analysis { lookup, effects, explain, .. } = analysis;
    if lookup.missing != Missing::default() {
        return Err(lookup.missing);
    }
    Ok(Plan { route, effects, explain: explain.filter(|_| catalog.is_sharded) })
}

/// A single shard can judge the statement itself, but it might do anything to its session there.
fn unreadable(report: Report, text: &str, catalog: &Catalog) -> Plan {
    let mut effects = Effects { depends_on_literals: true, ..Effects::default() };
    if catalog.is_sharded {
        return Plan { route: Route::Refused(report), effects, explain: None };
    }
    effects.add_source(text);
    Plan { route: Route::Any, effects, explain: None }
}
