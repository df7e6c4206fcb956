//! `COPY FROM STDIN`: passes the client's data to one shard, to all, or row by row to the shard of each key.

use bytes::{BufMut, BytesMut};

use super::Session;
use super::execute::Call;
use super::relay::Delivery;
use crate::postgres::error::{Error, Report, Result, sqlstate};
use crate::postgres::plan::catalog::Table;
use crate::postgres::plan::copy::{Destination, Rows};
use crate::postgres::server::Audience;
use crate::postgres::wire::{self, Message, Tag, reply, request};

impl Session {
    pub(super) async fn copy_across(&mut self, call: &Call<'_>, table: &Table, delivery: &mut Delivery) -> Result {
        let rows = table.key.is_some().then(|| Rows::new(call.text()?, table).map_err(Error::from)).transpose()?;
        let places = self.enlist_data(&self.layout.shards.clone()).await?;
        let before = self.count_whole_writes(&places, &call.plan().effects, &table.name).await?;
        self.copy_to(&places, call, rows, delivery).await?;
        self.check_whole_writes(&places, &call.plan().effects, (&table.name, delivery.tag.rows.unwrap_or(0)), before)
            .await
    }

    /// Without `rows`, each of the connections gets all of the data.
    pub(super) async fn copy_to(
        &mut self,
        places: &[usize],
        call: &Call<'_>,
        rows: Option<Rows>,
        delivery: &mut Delivery,
    ) -> Result {
        let (is_divided, mut invitation) = (rows.is_some(), None);
        for place in places {
            self.note_direct(*place, call.plan());
            let lease = &mut self.held[*place].lease;
            lease.open(call.sql, call.types, call.arguments);
            lease.start(Audience::Router);
            lease.flush();
            while !lease.is_copying {
                match lease.try_next()? {
                    Some((error, _)) if error.tag() == reply::ERROR => return Err(Error::Statement(error)),
                    Some((message, _)) => invitation = Some(message),
                    None => lease.exchange().await?,
                }
            }
        }
        invitation.iter().for_each(|message| self.client.output.put_slice(message.bytes()));
        self.copy_rows(places, rows).await?;
        for place in places {
            if !is_divided {
                delivery.tag = Tag::default();
            }
            self.held[*place].lease.end();
            self.relay(*place, delivery).await?;
        }
        Ok(())
    }

    /// Passes data on until the client has sent all. `places` are in the layout's order.
    pub(super) async fn copy_rows(&mut self, places: &[usize], mut rows: Option<Rows>) -> Result {
        let mut chunks = vec![BytesMut::new(); places.len()];
        loop {
            if let ([only], None) = (places, &rows) {
                let data = self.client.input.split_to(wire::run_of(request::COPY_DATA, &self.client.input));
                self.held[*only].lease.socket.output.unsplit(data);
            }
            let message = Message::take(&mut self.client.input, wire::CLIENT_LIMIT)?;
            let is_last =
                message.as_ref().is_some_and(|it| [request::COPY_DONE, request::COPY_FAIL].contains(&it.tag()));
            let mut add = |destination, data: &[u8]| match destination {
                Destination::Key(key) => chunks[self.layout.place_of(key)].put_slice(data),
                Destination::All => chunks.iter_mut().for_each(|chunk| chunk.put_slice(data)),
            };
            match (message.as_ref().map(|it| (it.tag(), it.body())), &mut rows) {
                (Some((request::COPY_DATA, data)), Some(rows)) => rows.divide(data, add)?,
                (Some((request::COPY_DATA, data)), None) => add(Destination::All, data),
                (Some((request::COPY_DONE, _)), Some(rows)) => rows.finish(add),
                // A client of the extended protocol has sent its `SYNC` before it knew that a `COPY` would follow.
                (None | Some((request::COPY_DONE | request::COPY_FAIL | request::SYNC | request::FLUSH, _)), _) => {}
                _ => {
                    return Err(Report::new(
                        sqlstate::PROTOCOL_VIOLATION,
                        "unexpected message type during COPY from stdin",
                    )
                    .fatal());
                }
            }
            if message.is_some() && !is_last {
                continue;
            }
            for (place, chunk) in places.iter().zip(&mut chunks) {
                self.send_rows(*place, chunk.split()).await?;
            }
            if let Some(last) = message {
                places.iter().for_each(|place| self.held[*place].lease.end_copy(&last));
                return Ok(());
            }
            self.client.exchange().await?;
        }
    }

    async fn send_rows(&mut self, place: usize, data: BytesMut) -> Result {
        let lease = &mut self.held[place].lease;
        if !data.is_empty() {
            wire::put(&mut lease.socket.output, request::COPY_DATA, |body| body.put_slice(&data));
        }
        lease.push().await?;
        while let Some((message, _)) = lease.try_next()? {
            if message.tag() == reply::ERROR {
                return Err(Error::Statement(message));
            }
            self.client.output.put_slice(message.bytes());
        }
        Ok(())
    }
}
