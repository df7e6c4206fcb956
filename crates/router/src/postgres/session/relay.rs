//! Passes a server's replies on to the client.

use std::collections::VecDeque;

use bytes::BufMut;

use super::Session;
use super::transaction::Block;
use crate::postgres::error::{Error, Result};
use crate::postgres::plan::copy_out::Encoder;
use crate::postgres::server::{Audience, BUFFER_LIMIT, too_many_rows};
use crate::postgres::wire::{self, Message, Tag, reply};

/// From this many bytes on, rows are written from the buffer that they were read into.
const UNCOPIED: usize = 8 << 10;

/// The replies to a statement whose rows the client fetches in parts.
#[derive(Default)]
pub struct Kept {
    pub replies: VecDeque<Message>,
    size: usize,
}

/// What the client gets of a statement that the router runs for it, on one shard or several.
pub struct Delivery {
    /// Whether the next description of rows is passed on.
    pub describes: bool,
    /// How many more rows are, if there is a limit.
    pub limit: Option<u64>,
    pub passes_notices: bool,
    /// Rows to go before the server's.
    pub heading: Vec<Message>,
    /// It makes rows the data of a `COPY`.
    pub encoder: Option<Encoder>,
    /// The sum of the shards' tags.
    pub tag: Tag,
}

impl Delivery {
    pub fn new(describes: bool) -> Self {
        Self { describes, limit: None, passes_notices: true, heading: Vec::new(), encoder: None, tag: Tag::default() }
    }

    /// For a shard that does the same as one whose answer the client has had.
    pub fn silent() -> Self {
        Self { limit: Some(0), passes_notices: false, ..Self::new(false) }
    }
}

impl Session {
    /// Passes on the replies that are due from the current connection.
    pub(super) async fn settle(&mut self) -> Result {
        let Some(place) = self.current else { return Ok(()) };
        let lease = &mut self.held[place].lease;
        match (lease.is_unsynced, self.transaction.block) {
            (true, Block::None) if lease.backlog() > 0 => lease.flush(),
            (true, Block::None) | (false, _) => {}
            (true, _) => lease.sync(),
        }
        self.relay(place, &mut Delivery::silent()).await
    }

    /// Reads every reply that is due from a connection. An error is returned at the end, and is not passed on.
    pub(super) async fn relay(&mut self, place: usize, delivery: &mut Delivery) -> Result {
        let mut error = None;
        while let Some(audience) = self.held[place].lease.audience() {
            if audience == Audience::Client || (audience == Audience::Router && self.takes_all_rows(delivery)) {
                self.pass_rows_on(place);
            }
            let Some((message, audience)) = self.held[place].lease.try_next()? else {
                self.client.flush().await?;
                self.held[place].lease.exchange().await?;
                continue;
            };
            match (message.tag(), audience) {
                (reply::ERROR, _) => _ = error.get_or_insert(Error::Statement(message)),
                (reply::READY, _) | (_, Audience::Nobody) => {}
                (reply::COPY_IN, _) => {
                    self.client.output.put_slice(message.bytes());
                    match Box::pin(self.copy_rows(&[place], None)).await {
                        Err(failed @ Error::Statement(_)) => _ = error.get_or_insert(failed),
                        copied => copied?,
                    }
                }
                (_, Audience::Client) => self.client.output.put_slice(message.bytes()),
                (_, Audience::Router) => error = error.or(self.deliver(message, delivery).err()),
            }
        }
        error.map_or(Ok(()), Err)
    }

    fn takes_all_rows(&self, delivery: &Delivery) -> bool {
        delivery.limit.is_none() && delivery.heading.is_empty() && delivery.encoder.is_none() && self.kept.is_none()
    }

    fn pass_rows_on(&mut self, place: usize) {
        let (input, output) = (&mut self.held[place].lease.socket.input, &mut self.client.output);
        let Some(tag) = input.first().copied().filter(|tag| [reply::ROW, reply::COPY_DATA].contains(tag)) else {
            return;
        };
        match input.split_to(wire::run_of(tag, input)) {
            rows if rows.len() >= UNCOPIED && output.is_empty() => *output = rows,
            rows => output.put_slice(&rows),
        }
    }

    fn deliver(&mut self, message: Message, delivery: &mut Delivery) -> Result {
        match message.tag() {
            reply::ROW_DESCRIPTION if std::mem::take(&mut delivery.describes) => self.emit(&message)?,
            reply::ROW_DESCRIPTION | reply::NO_DATA => {}
            reply::ROW if delivery.limit == Some(0) => {}
            reply::ROW => {
                delivery.limit = delivery.limit.map(|limit| limit - 1);
                std::mem::take(&mut delivery.heading).iter().try_for_each(|row| self.emit(row))?;
                match &delivery.encoder {
                    Some(encoder) => encoder.put(&message, &mut self.client.output)?,
                    None => self.emit(&message)?,
                }
            }
            reply::NOTICE if !delivery.passes_notices => {}
            reply::COMMAND_COMPLETE => delivery.tag.add(&Tag::read(&message)),
            _ => self.emit(&message)?,
        }
        Ok(())
    }

    /// Sends the client a reply to a statement that the router runs for it.
    pub(super) fn emit(&mut self, message: &Message) -> Result {
        match self.kept.as_mut().filter(|_| message.tag() != reply::NOTICE) {
            Some(kept) if kept.size > BUFFER_LIMIT => return Err(too_many_rows().into()),
            Some(kept) => {
                kept.size += message.bytes().len();
                kept.replies.push_back(message.clone());
            }
            None => self.client.output.put_slice(message.bytes()),
        }
        Ok(())
    }

    pub(super) fn pass_asides_on(&mut self) {
        for message in self.held.iter_mut().flat_map(|held| held.lease.asides.drain(..)) {
            self.client.output.put_slice(message.bytes());
        }
    }
}
