//! A query whose shards' rows are concatenated, and which the client reads in parts. Each shard has a cursor for its own.

use std::sync::Arc;

use postgres_protocol::escape::escape_identifier;

use super::Session;
use super::across::{Part, Start};
use super::execute::Call;
use super::relay::Delivery;
use crate::postgres::Shard;
use crate::postgres::error::{Report, Result, sqlstate};
use crate::postgres::plan::Fetch;
use crate::postgres::server::Audience;
use crate::postgres::wire::{Arguments, Tag};

impl Session {
    /// The shards of a cursor from `DECLARE`, if it has several.
    pub(super) fn shards_of_cursor(&self, name: &[u8]) -> Option<Vec<Arc<Shard>>> {
        self.cursors.get(name).filter(|shards| shards.len() > 1 && self.extended.shard_of(name).is_none()).cloned()
    }

    /// Each part declares the cursor on its shard.
    pub(super) async fn declare(
        &mut self,
        name: &str,
        call: &Call<'_>,
        shards: &[Arc<Shard>],
        parts: &[Part<'_>],
    ) -> Result {
        parts.iter().for_each(|(place, _)| self.note(*place, &call.plan().effects));
        self.take_snapshots(call, shards, parts, Start::Cursor(name)).await?;
        self.cursors.insert(name.into(), shards.into());
        Ok(())
    }

    pub(super) async fn use_cursor(
        &mut self,
        name: &str,
        fetch: Fetch,
        call: &Call<'_>,
        delivery: &mut Delivery,
    ) -> Result {
        let (command, count) = match fetch {
            Fetch::Rows(count) => ("FETCH", count),
            Fetch::Skip(count) => ("MOVE", count),
            Fetch::Close => {
                delivery.tag = Tag::of("CLOSE CURSOR");
                return self.close_cursor(name).await;
            }
            Fetch::Other => {
                let refusal = Report::new(sqlstate::NOT_IN_PREREQUISITE_STATE, "cursor can only scan forward");
                return Err(refusal.with_hint("Declare it with SCROLL option to enable backward scan.").into());
            }
        };
        for shard in self.cursors.get(name.as_bytes()).cloned().unwrap_or_default() {
            let left = count.saturating_sub(delivery.tag.rows.unwrap_or(0));
            if left == 0 {
                break;
            }
            let count = if count == u64::MAX { "ALL".into() } else { left.to_string() };
            let sql = format!("{command} FORWARD {count} FROM {}", escape_identifier(name));
            let place = self.enlist_all(&[shard]).await?[0];
            let lease = &mut self.held[place].lease;
            // Only in the simple protocol does a cursor's own `BINARY` count.
            match call.is_simple {
                true => {
                    lease.sync();
                    lease.send_query(sql, Audience::Router);
                }
                false => {
                    let result_formats = call.arguments.result_formats.clone();
                    lease.run(sql.as_bytes(), &[], &Arguments { result_formats, ..Arguments::default() });
                }
            }
            self.relay(place, delivery).await?;
        }
        Ok(())
    }

    pub(super) async fn close_cursor(&mut self, name: &str) -> Result {
        let shards = self.cursors.get(name.as_bytes()).cloned().unwrap_or_default();
        let places = self.enlist_all(&shards).await?;
        places.iter().for_each(|place| self.held[*place].may_pin = true);
        self.cursors.remove(name.as_bytes());
        self.on_places(&places, &format!("CLOSE {}", escape_identifier(name))).await
    }
}
