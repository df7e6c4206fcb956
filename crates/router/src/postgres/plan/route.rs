//! Makes a route of what a statement has been found to use.

use pg_query::NodeEnum;
use pg_query::protobuf as ast;

use super::query::{Analysis, Scan};
use super::scope::{Item, ScanId, Scope, reference_to};
use super::syntax::inner;
use super::{Across, Anchor, KEY_SETTING, Route, Split, own_objects};
use crate::postgres::error::Report;

pub fn sees_one_shard(function: &str) -> String {
    format!("{function} may use tables, and would see only the shard that it runs on")
}

impl Analysis<'_> {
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
            (None, _) | (_, Some(None)) => Ok(Across::Gather),
            (_, Some(_)) if self.found.has_side_effects => Ok(Across::Gather),
            (_, limit) => Ok(Across::Concatenate { limit: limit.flatten() }),
        };
        let anchor = kept.or_else(|| self.anchor(&output.input.anchors, &output.input.items));
        match self.route(anchor, across) {
            Route::First(_) if self.found.reads_catalogs && own_objects::would_show(select) => Route::Catalogs,
            route => route,
        }
    }

    /// The route of a statement that has been walked. The error of `across` names what cannot span shards.
    pub fn route(&mut self, anchor: Option<Anchor>, across: Result<Across, &str>) -> Route {
        if let Some(refusal) = self.found.refusal.take() {
            return Route::Refused(refusal);
        }
        if self.found.writes_whole {
            return self.whole_write(None, false);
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
        let is_for_one_shard = self.found.needs_first.is_some()
            || self.found.has_volatile_subquery
            || !self.effects.copied_settings.is_empty();
        let across = match (&self.found.opaque_function, across) {
            (Some(function), _) => Err(sees_one_shard(function)),
            (_, Ok(_)) if is_for_one_shard => Ok(Across::Gather),
            (_, across) => across.map_err(|what| format!("{what} is not supported across shards")),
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
            (Some(function), ..) => Route::needing_key(sees_one_shard(function)),
            _ if self.effects.reads_last_value => Route::Last,
            (_, Some(what)) => Route::First(what),
            _ if !self.effects.copied_settings.is_empty() => Route::Any,
            _ => self.found.prefers_first.map_or(Route::Any, Route::First),
        }
    }
}
