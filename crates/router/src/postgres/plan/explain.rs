//! Says where a statement goes, and why, for `EXPLAIN`.

use super::gather::Gather;
use super::gather::rows::Site;
use super::place::Placement;
use super::{Across, KEY_SETTING, Route, WholeWrite};
use crate::postgres::error::Report;

/// The shards, by their place among `count`. None are given if the session decides, or the statement is refused.
pub fn describe(
    route: &Route,
    placement: Option<&Result<Placement, Report>>,
    count: usize,
    has_chosen: bool,
) -> (Vec<usize>, String) {
    let all = || Vec::from_iter(0..count);
    let unconfined = if let Route::Split(split) = route { split.unconfined.as_ref() } else { None };
    let (shards, why) = match (route, placement) {
        (Route::Refused(refusal), _) | (_, Some(Err(refusal))) => {
            return (Vec::new(), format!("refused, since {}", refusal.message));
        }
        (_, Some(Ok(Placement::One(shard) | Placement::Confined { shard, .. }))) if has_chosen => {
            return (vec![*shard], format!("chosen by {KEY_SETTING}"));
        }
        (_, Some(Ok(Placement::One(shard) | Placement::Confined { shard, .. }))) => {
            (vec![*shard], "it has all of the statement's keys")
        }
        (_, Some(Ok(Placement::Across { how: Across::Insert(..), .. }))) => {
            (all(), "each row goes to the shard of its key")
        }
        (_, Some(Ok(Placement::Across { shards, how, .. }))) => {
            let cause = unconfined
                .map_or("the keys may be on several shards".into(), |table| format!("no key confines {table}"));
            let then = match how {
                Across::Write(_) | Across::Insert(..) => "each writes its own rows",
                Across::Concatenate { .. } => "their rows are concatenated",
                Across::Gather => "their rows are brought together",
                Across::CopyOut => "the router formats their rows",
            };
            return (shards.clone(), format!("{cause}; {then}"));
        }
        (Route::First(what), _) => return (vec![0], format!("the first shard has the group's {what}")),
        (Route::Whole(WholeWrite::Replay(_)), _) => {
            (all(), "the first writes the whole table, and the others take its rows")
        }
        (Route::Catalogs, _) => (vec![0], "the first shard has the group's system catalogs"),
        (Route::Whole(WholeWrite::Gather), _) => (all(), "their rows are brought together, and each writes its copy"),
        (Route::Whole(WholeWrite::Repeat), _) => (all(), "each writes its copy of the whole table"),
        (Route::Everywhere(_), _) => (all(), "within the transaction"),
        (Route::Separately(_), _) => (all(), "each in turn, outside a transaction"),
        (Route::CopyIn(table), _) if table.key.is_some() => (all(), "each row goes to the shard of its key"),
        (Route::CopyIn(_), _) => (all(), "each writes its copy of the whole table"),
        (Route::Setting(_) | Route::Control(_) | Route::Held, _) => (Vec::new(), "each shard that the session uses"),
        (Route::Last | Route::Cursor(..) | Route::Deallocate(_), _) => {
            (Vec::new(), "the shard of an earlier statement")
        }
        (Route::Script, _) => (Vec::new(), "each statement goes its own way"),
        (Route::Any | Route::Split(_), _) => (Vec::new(), "any shard, since it uses no split table"),
    };
    (shards, why.into())
}

/// What the shards are asked, and what is done with their rows.
pub fn steps(Gather { sources, statement }: &Gather) -> Vec<String> {
    let lines = sources.iter().map(|source| {
        let site = match source.site {
            Site::Each(_) => "Each shard",
            Site::One | Site::Step => "One shard",
        };
        format!("  {site}: {}", source.query.sql)
    });
    lines.chain([format!("  Then: {}", statement.sql)]).collect()
}
