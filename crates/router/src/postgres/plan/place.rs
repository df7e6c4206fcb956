//! Applies a plan for split tables to one run's values: which shards, and what each is sent.

use super::key::{Key, Values};
use super::{Across, Effects, KEY_SETTING, Split};
use crate::postgres::error::{Report, sqlstate};
use crate::topology::{KeyId, Layout};

/// Shards are given by their place in the layout.
#[derive(Debug, PartialEq)]
pub enum Placement<'a> {
    /// The statement runs there as it is.
    One(usize),
    /// The client has chosen a shard that still has copies of its siblings' rows. `column` tells them apart.
    Confined {
        shard: usize,
        column: &'a str,
    },
    Across {
        shards: Vec<usize>,
        how: &'a Across,
        column: Option<&'a str>,
    },
}

enum Shards {
    /// The keys are an empty array.
    None,
    One(usize),
    Several(Vec<usize>),
}

/// `None` if some key can be spelt only by the server.
fn shards_of<P>(keys: &[Key], values: &Values, layout: &Layout<P>) -> Option<Shards> {
    let mut shards = Shards::None;
    for key in keys {
        values.ids(key, |id| match (&mut shards, layout.place_of(id)) {
            (Shards::None, place) => shards = Shards::One(place),
            (&mut Shards::One(first), place) if first != place => shards = Shards::Several(vec![first, place]),
            (Shards::Several(all), place) if !all.contains(&place) => all.push(place),
            _ => {}
        })?;
    }
    Some(shards)
}

/// `chosen` is the id of the session's `shardwright.key`.
pub fn place<'a, P>(
    split: &'a Split,
    effects: &Effects,
    values: &Values,
    layout: &Layout<P>,
    chosen: Option<KeyId>,
) -> Result<Placement<'a>, Report> {
    let column = split.anchor.as_ref().and_then(|anchor| anchor.column.as_deref());
    let keyed = split.keys.as_ref().and_then(|keys| shards_of(keys, values, layout));
    let placement = match (chosen.map(|id| layout.place_of(id)), keyed) {
        (None, Some(Shards::None)) => Placement::One(0),
        (None, Some(Shards::One(shard))) => Placement::One(shard),
        (Some(chosen), Some(Shards::One(shard))) if shard == chosen => Placement::One(shard),
        (Some(_), Some(Shards::One(_) | Shards::Several(_))) if effects.writes_rows => {
            let message = format!("the statement writes a key of another shard than that of {KEY_SETTING}");
            return Err(Report::refusal(message, format!("Run RESET {KEY_SETTING} first.")));
        }
        (Some(shard), _) => match (layout.shards[shard].is_trimming(), column, &split.across) {
            (true, Some(column), _) => Placement::Confined { shard, column },
            (true, None, Ok(how)) if split.unconfined.is_some() && !matches!(how, Across::Insert(..)) => {
                gathered(vec![shard], how)
            }
            (true, None, Err(_)) if split.unconfined.is_some() => return Err(still_trimming()),
            _ => Placement::One(shard),
        },
        (None, keyed) => {
            let how = split.across.as_ref().map_err(Clone::clone)?;
            let of_anchor = split.anchor.as_ref().and_then(|anchor| shards_of(anchor.keys.as_ref()?, values, layout));
            let mut shards = match of_anchor.or(keyed) {
                Some(Shards::None) => vec![0],
                Some(Shards::One(shard)) => vec![shard],
                Some(Shards::Several(shards)) => shards,
                None => (0..layout.shards.len()).collect(),
            };
            shards.sort_unstable();
            let is_trimming = shards.iter().any(|shard| layout.shards[*shard].is_trimming());
            match how {
                Across::Concatenate { .. } | Across::Write(_) if is_trimming && column.is_none() => {
                    gathered(shards, how)
                }
                _ => Placement::Across { shards, how, column },
            }
        }
    };
    match (&placement, split.needs_first, &split.across) {
        (Placement::One(shard @ 1..) | Placement::Confined { shard: shard @ 1.., .. }, Some(what), how) => match how {
            Ok(how) if !effects.writes_rows => Ok(gathered(vec![*shard], how)),
            _ => Err(Report::refusal(
                format!("the first shard has the group's {what}, and another shard has this statement's rows"),
                "Use a statement for each.",
            )),
        },
        _ => Ok(placement),
    }
}

fn gathered(shards: Vec<usize>, how: &Across) -> Placement<'_> {
    Placement::Across { shards, how: if *how == Across::CopyOut { how } else { &Across::Gather }, column: None }
}

pub fn still_trimming() -> Report {
    let message = "a shard still has copies of rows from before its split, and this statement cannot leave them out";
    Report::new(sqlstate::NOT_IN_PREREQUISITE_STATE, message)
        .with_hint("Confine each split table by its key, or try again once the split has finished.")
}
