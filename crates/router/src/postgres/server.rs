//! A connection to a shard's leader. It knows which request each reply answers, so requests can be pipelined.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use bytes::{BufMut, BytesMut};
use serde::de::DeserializeOwned;

use super::error::{Error, Report, Result, sqlstate};
use super::wire::{self, Arguments, Message, Oid, PORTAL, Put, STATEMENT, Tag, reply, request};
use crate::socket::Socket;

/// The most rows that are kept in memory for one statement, in bytes.
pub const BUFFER_LIMIT: usize = 64 << 20;
/// How many of its clients' statements a connection keeps prepared.
const PREPARED_LIMIT: usize = 500;
/// The name of the router's own statement and portal.
const OWN: &str = "shardwright";

/// The settings that a session has changed.
pub type Settings = Arc<BTreeMap<String, String>>;

/// What identifies a server's process, to cancel its statement or to find it in `pg_locks`.
pub struct Backend {
    pub shard: String,
    pub address: SocketAddr,
    pub pid: u32,
    pub secret: u32,
    /// A cancel request may arrive late, so the connection must not pass to another client.
    pub is_cancelled: AtomicBool,
}

/// The OIDs of users' types that differ between a shard and the first one, whose OIDs clients see.
#[derive(Default)]
pub struct Types {
    pub to_client: HashMap<Oid, Oid>,
    pub to_server: HashMap<Oid, Oid>,
}

/// A client's prepared statement.
pub struct Statement {
    /// Later statements have higher ones.
    pub id: u64,
    pub name: Box<[u8]>,
    pub sql: Box<[u8]>,
    pub types: Vec<Oid>,
    /// Clients share a server's statement if theirs have the same hash.
    pub hash: u64,
    /// Those of its result when the client prepared it, if it has a name.
    pub columns: OnceLock<Columns>,
}

/// Names and types. Users' types count as one, since their OIDs differ between shards.
pub type Columns = Vec<(Box<[u8]>, Oid)>;

pub fn columns(description: &Message) -> Result<Columns> {
    Ok(wire::fields(description)?.iter().map(|it| (it.name.into(), it.type_oid.min(wire::FIRST_USER_OID))).collect())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Audience {
    Client,
    Router,
    /// Only an error matters.
    Nobody,
}

struct Expected {
    request: u8,
    audience: Audience,
    prepares: Option<Arc<Statement>>,
}

/// The replies to a statement of the router's.
#[derive(Default)]
pub struct Outcome {
    pub parameters: Vec<Oid>,
    pub description: Option<Message>,
    pub rows: Vec<Message>,
    pub notices: Vec<Message>,
    /// What a `COPY TO` sends, without its end.
    pub copied: Vec<Message>,
    pub tag: Tag,
}

pub struct Server {
    pub socket: Socket,
    pub backend: Arc<Backend>,
    /// The server's last `PARAMETER_STATUS` for each setting.
    pub parameters: Vec<Message>,
    pub settings: Settings,
    pub types: Option<Arc<Types>>,
    /// Notifications and changed parameters, which answer no request.
    pub asides: Vec<Message>,
    /// Clients' statements that turned out not to be made.
    pub unprepared: Vec<Arc<Statement>>,
    /// `I`, `T` or `E`, as of the last `READY`.
    pub status: u8,
    /// Whether it was sent requests since the last `SYNC`, which form a transaction.
    pub is_unsynced: bool,
    /// Whether those requests did more than parse and describe.
    pub has_run: bool,
    /// Whether it ignores requests until the next `SYNC`, after an error.
    pub is_skipping: bool,
    pub is_copying: bool,
    /// Whether it may remember values of sequences.
    pub has_drawn: bool,
    expected: VecDeque<Expected>,
    /// By hash, the id that the newest of all statements had when each was prepared here.
    prepared: HashMap<u64, u64>,
    unnamed: Option<u64>,
    has_unnamed_portal: bool,
}

/// A statement's name on the server.
fn put_name(output: &mut BytesMut, hash: Option<u64>) {
    let mut name = [0; 16];
    let is_named = hash.is_some_and(|hash| hex::encode_to_slice(hash.to_be_bytes(), &mut name).is_ok());
    output.put_string(if is_named { &name[..] } else { &[] });
}

pub fn lost(shard: &str) -> Error {
    Report::new(sqlstate::CONNECTION_FAILURE, format!("the router has lost this session's connection to shard {shard}"))
        .with_hint("Connect again. An open transaction is rolled back, unless it was committing.")
        .fatal()
}

impl Statement {
    fn shared_name(&self) -> Option<u64> {
        (!self.name.is_empty()).then_some(self.hash)
    }
}

impl Server {
    pub fn new(socket: Socket, backend: Backend, parameters: Vec<Message>) -> Self {
        Self {
            socket,
            backend: backend.into(),
            parameters,
            settings: Settings::default(),
            types: None,
            asides: Vec::new(),
            unprepared: Vec::new(),
            status: b'I',
            is_unsynced: false,
            has_run: false,
            is_skipping: false,
            is_copying: false,
            has_drawn: false,
            expected: VecDeque::new(),
            prepared: HashMap::new(),
            unnamed: None,
            has_unnamed_portal: false,
        }
    }

    /// Who the next reply is for, if any is due.
    pub fn audience(&self) -> Option<Audience> {
        self.expected.front().map(|expected| expected.audience)
    }

    pub fn owes_replies(&self) -> bool {
        self.expected.iter().any(|expected| expected.audience != Audience::Nobody)
    }

    pub fn backlog(&self) -> usize {
        self.expected.len()
    }

    pub fn is_idle(&self) -> bool {
        self.expected.is_empty() && !self.is_unsynced && self.status == b'I'
    }

    /// An idle connection that has something to read has been closed.
    pub fn is_closed(&mut self) -> bool {
        self.socket.poll_fill(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    pub fn send(&mut self, request: u8, audience: Audience, body: impl FnOnce(&mut BytesMut)) {
        if self.is_skipping && request != request::SYNC {
            return;
        }
        wire::put(&mut self.socket.output, request, body);
        self.expected.push_back(Expected { request, audience, prepares: None });
        self.is_skipping = false;
        self.is_unsynced = ![request::SYNC, request::QUERY, request::FUNCTION_CALL].contains(&request);
        self.has_run = self.is_unsynced && (self.has_run || [request::BIND, request::EXECUTE].contains(&request));
        self.unnamed.take_if(|_| request == request::QUERY);
    }

    pub fn forward(&mut self, message: &Message) {
        self.send(message.tag(), Audience::Client, |body| body.put_slice(message.body()));
    }

    pub fn sync(&mut self) {
        self.send(request::SYNC, Audience::Router, |_| {});
    }

    /// Asks for the replies so far, without ending the transaction.
    pub fn flush(&mut self) {
        wire::put(&mut self.socket.output, request::FLUSH, |_| {});
    }

    pub fn send_query(&mut self, sql: impl AsRef<[u8]>, audience: Audience) {
        self.send(request::QUERY, audience, |body| body.put_string(sql));
    }

    fn send_parse(&mut self, name: impl FnOnce(&mut BytesMut), sql: &[u8], types: &[Oid], audience: Audience) {
        let map = self.types.clone();
        self.send(request::PARSE, audience, |body| {
            name(body);
            body.put_string(sql);
            body.put_list(types, |body, oid| {
                body.put_u32(*map.as_ref().and_then(|it| it.to_server.get(oid)).unwrap_or(oid))
            });
        });
    }

    fn send_about(&mut self, request: u8, kind: u8, name: impl FnOnce(&mut BytesMut), audience: Audience) {
        self.send(request, audience, |body| {
            body.put_u8(kind);
            name(body);
        });
    }

    /// With [`Audience::Client`] the statement is new, and is parsed even if another client's is there.
    pub fn prepare(&mut self, statement: &Arc<Statement>, audience: Audience) {
        let name = statement.shared_name();
        // One that was prepared before the client's may be of an earlier schema.
        let is_there = match name {
            Some(hash) => self.prepared.get(&hash).is_some_and(|at| *at >= statement.id),
            None => self.unnamed == Some(statement.id),
        };
        if self.is_skipping || (is_there && audience != Audience::Client) {
            return;
        }
        let is_full = self.prepared.len() >= PREPARED_LIMIT;
        let oldest = is_full.then(|| self.prepared.iter().min_by_key(|(_, at)| **at).map(|(hash, _)| *hash)).flatten();
        for hash in name.into_iter().chain(oldest) {
            self.prepared.remove(&hash);
            self.send_about(request::CLOSE, STATEMENT, |body| put_name(body, Some(hash)), Audience::Nobody);
        }
        self.send_parse(|body| put_name(body, name), &statement.sql, &statement.types, audience);
        self.expected.iter_mut().next_back().into_iter().for_each(|it| it.prepares = Some(statement.clone()));
        if name.is_some() && audience == Audience::Client {
            self.send_about(request::DESCRIBE, STATEMENT, |body| put_name(body, name), Audience::Nobody);
            self.expected.iter_mut().next_back().into_iter().for_each(|it| it.prepares = Some(statement.clone()));
        }
        match name {
            Some(hash) => _ = self.prepared.insert(hash, crate::next_id()),
            None => self.unnamed = Some(statement.id),
        }
    }

    pub fn forget_prepared(&mut self) {
        self.prepared.clear();
    }

    pub fn describe(&mut self, statement: &Arc<Statement>) {
        self.prepare(statement, Audience::Nobody);
        self.send_about(request::DESCRIBE, STATEMENT, |body| put_name(body, statement.shared_name()), Audience::Client);
    }

    /// `arguments` is the rest of the client's `BIND`.
    pub fn bind(&mut self, portal: &[u8], statement: &Arc<Statement>, arguments: &[u8]) {
        self.prepare(statement, Audience::Nobody);
        self.has_unnamed_portal |= portal.is_empty();
        self.send(request::BIND, Audience::Client, |body| {
            body.put_string(portal);
            put_name(body, statement.shared_name());
            body.put_slice(arguments);
        });
    }

    /// The client's next statement would have closed it, and it keeps its tables from being altered.
    pub fn close_unnamed_portal(&mut self) {
        if std::mem::take(&mut self.has_unnamed_portal) && (self.is_unsynced || self.status == b'T') {
            self.send_about(request::CLOSE, PORTAL, |body| body.put_string(""), Audience::Nobody);
        }
    }

    fn close_own(&mut self) {
        for kind in [PORTAL, STATEMENT] {
            self.send_about(request::CLOSE, kind, |body| body.put_string(OWN), Audience::Nobody);
        }
    }

    /// Parses a statement under the router's own name, which leaves the client's unnamed one alone.
    fn parse_own(&mut self, sql: &[u8], types: &[Oid]) {
        // An earlier one is left if it failed.
        self.close_own();
        self.send_parse(|body| body.put_string(OWN), sql, types, Audience::Nobody);
    }

    pub fn describe_own(&mut self, sql: &[u8], types: &[Oid]) {
        self.parse_own(sql, types);
        self.send_about(request::DESCRIBE, STATEMENT, |body| body.put_string(OWN), Audience::Router);
        self.close_own();
    }

    /// Binds a statement of the router's. A query takes its snapshot here.
    pub fn open(&mut self, sql: &[u8], types: &[Oid], arguments: &Arguments) {
        self.parse_own(sql, types);
        self.send(request::BIND, Audience::Nobody, |body| {
            body.put_string(OWN);
            body.put_string(OWN);
            arguments.write(body);
        });
    }

    /// Starts what was opened. A `COPY` takes no other request until its end.
    pub fn start(&mut self, audience: Audience) {
        if audience != Audience::Nobody {
            self.send_about(request::DESCRIBE, PORTAL, |body| body.put_string(OWN), audience);
        }
        self.execute_portal(OWN, audience);
    }

    fn execute_portal(&mut self, name: &str, audience: Audience) {
        self.send(request::EXECUTE, audience, |body| {
            body.put_string(name);
            body.put_u32(0);
        });
    }

    /// An open portal would keep its session from altering the tables that it reads.
    pub fn end(&mut self) {
        self.close_own();
        self.sync();
    }

    pub fn run(&mut self, sql: &[u8], types: &[Oid], arguments: &Arguments) {
        self.open(sql, types, arguments);
        self.start(Audience::Router);
        self.end();
    }

    /// Runs a statement ahead of those that are sent next. If it fails, they are skipped.
    pub fn run_ahead(&mut self, sql: &[u8], types: &[Oid], arguments: &Arguments) {
        self.open(sql, types, arguments);
        self.start(Audience::Nobody);
        self.close_own();
    }

    /// Fails the open transaction, for an error that the router has found.
    pub fn abort(&mut self) {
        self.execute_portal("shardwright: the router has refused a request", Audience::Nobody);
        self.flush();
    }

    pub fn end_copy(&mut self, last: &Message) {
        if std::mem::take(&mut self.is_copying) {
            self.socket.output.put_slice(last.bytes());
            self.flush();
        }
    }

    /// Writes the requests, and waits for more replies.
    pub async fn exchange(&mut self) -> Result {
        self.socket.exchange().await.map_err(|_| lost(&self.backend.shard))
    }

    /// Writes the requests. The server may have to get replies off its hands before it reads on.
    pub async fn push(&mut self) -> Result {
        let socket = &mut self.socket;
        let pushed = poll_fn(|context| {
            while socket.input.len() < BUFFER_LIMIT && socket.poll_fill(context)?.is_ready() {}
            socket.poll_flush(context)
        });
        pushed.await.map_err(|_| lost(&self.backend.shard))
    }

    /// Waits for the server to speak by itself.
    pub fn poll_aside(&mut self, context: &mut Context) -> Poll<Result> {
        self.socket.poll_fill(context).map_err(|_| lost(&self.backend.shard))
    }

    /// Sets aside what the server has said by itself. Returns whether there is anything to pass on.
    pub fn take_asides(&mut self) -> Result<bool> {
        while let Some((notice, _)) = self.try_next()? {
            self.asides.push(notice);
        }
        Ok(!self.asides.is_empty())
    }

    /// The next reply that has been read.
    pub fn try_next(&mut self) -> Result<Option<(Message, Audience)>> {
        while let Some(message) = Message::take(&mut self.socket.input, wire::SERVER_LIMIT)? {
            let (audience, request) =
                self.expected.front().map_or((Audience::Client, 0), |it| (it.audience, it.request));
            let is_last = match message.tag() {
                reply::PARAMETER_STATUS | reply::NOTIFICATION => {
                    self.set_aside(message.detached());
                    continue;
                }
                reply::ERROR if matches!(message.field(b'V'), Some("FATAL" | "PANIC")) => {
                    return Err(Error::Fatal(message));
                }
                reply::ERROR => {
                    self.on_error(request);
                    false
                }
                reply::READY => {
                    self.status = message.reader().u8()?;
                    true
                }
                reply::COPY_IN => {
                    self.is_copying = true;
                    false
                }
                reply::PARSE_COMPLETE | reply::BIND_COMPLETE | reply::CLOSE_COMPLETE => true,
                reply::ROW_DESCRIPTION | reply::NO_DATA => request == request::DESCRIBE,
                reply::COMMAND_COMPLETE | reply::EMPTY_QUERY | reply::PORTAL_SUSPENDED => request == request::EXECUTE,
                _ => false,
            };
            let answered = self.expected.pop_front_if(|_| is_last).and_then(|it| it.prepares);
            if let Some(statement) = answered.filter(|_| message.tag() == reply::ROW_DESCRIPTION) {
                drop(statement.columns.set(columns(&message)?));
            }
            return Ok(Some((self.with_clients_types(message)?, audience)));
        }
        Ok(None)
    }

    fn set_aside(&mut self, message: Message) {
        if message.tag() == reply::PARAMETER_STATUS {
            self.parameters.retain(|it| it.reader().string() != message.reader().string());
            self.parameters.push(message.clone());
        }
        self.asides.push(message);
    }

    /// After an error in the extended protocol, the server skips to the next `SYNC`.
    fn on_error(&mut self, request: u8) {
        self.is_copying = false;
        if [request::QUERY, request::FUNCTION_CALL, request::SYNC].contains(&request) {
            return;
        }
        while let Some(skipped) = self.expected.pop_front_if(|it| it.request != request::SYNC) {
            if let Some(statement) = skipped.prepares {
                self.prepared.remove(&statement.hash);
                self.unnamed = None;
                self.unprepared.extend((skipped.audience == Audience::Client).then_some(statement));
            }
        }
        self.is_skipping = self.expected.is_empty();
        self.is_unsynced |= self.is_skipping;
    }

    fn with_clients_types(&self, message: Message) -> Result<Message> {
        let Some(types) = &self.types else { return Ok(message) };
        let for_client = |oid: Oid| types.to_client.get(&oid).copied().unwrap_or(oid);
        Ok(match message.tag() {
            reply::ROW_DESCRIPTION => {
                let mut fields = wire::fields(&message)?;
                fields.iter_mut().for_each(|field| field.type_oid = for_client(field.type_oid));
                wire::row_description(&fields)
            }
            reply::PARAMETER_DESCRIPTION => {
                let oids = message.reader().list(wire::Reader::u32)?;
                Message::new(message.tag(), |body| body.put_list(&oids, |body, oid| body.put_u32(for_client(*oid))))
            }
            _ => message,
        })
    }

    /// Reads every reply that is due.
    pub async fn outcome(&mut self) -> Result<Outcome> {
        self.outcome_leaving(0).await
    }

    /// The same, but for the replies to this many of the last requests.
    pub async fn outcome_leaving(&mut self, requests: usize) -> Result<Outcome> {
        let (mut outcome, mut error, mut size) = (Outcome::default(), None, 0);
        while self.backlog() > requests {
            let Some((message, audience)) = self.try_next()? else {
                self.exchange().await?;
                continue;
            };
            size += message.bytes().len();
            match message.tag() {
                reply::ERROR => _ = error.get_or_insert(message),
                _ if audience == Audience::Nobody => {}
                _ if size > BUFFER_LIMIT => _ = error.get_or_insert_with(|| too_many_rows().error()),
                reply::ROW => outcome.rows.push(message),
                reply::COPY_OUT | reply::COPY_DATA => outcome.copied.push(message),
                reply::NOTICE => outcome.notices.push(message),
                reply::ROW_DESCRIPTION => outcome.description = Some(message),
                reply::PARAMETER_DESCRIPTION => outcome.parameters = message.reader().list(wire::Reader::u32)?,
                reply::COMMAND_COMPLETE => outcome.tag = Tag::read(&message),
                _ => {}
            }
        }
        error.map_or(Ok(outcome), |error| Err(Error::Statement(error)))
    }

    /// Runs any number of statements.
    pub async fn script(&mut self, sql: &str) -> Result<Outcome> {
        self.send_query(sql, Audience::Router);
        self.outcome().await
    }

    pub async fn query(&mut self, sql: &str, values: &[&str]) -> Result<Outcome> {
        self.run(sql.as_bytes(), &[], &Arguments::text(values));
        self.outcome().await
    }
}

pub fn too_many_rows() -> Report {
    let message = format!("the router would have to hold over {} MiB of this statement's rows", BUFFER_LIMIT >> 20);
    Report::new(sqlstate::LIMIT_EXCEEDED, message).with_hint("Work in smaller batches.")
}

impl Outcome {
    /// The first value of each row.
    pub fn column(&self) -> Result<Vec<Option<&[u8]>>> {
        self.rows.iter().map(|row| Ok(row.values()?.first().copied().flatten())).collect()
    }

    /// The first value of the first row.
    pub fn text(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(self.column()?.first().copied().flatten().unwrap_or_default()).into())
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        let damaged =
            |error| Report::new(sqlstate::DATA_CORRUPTED, format!("the router cannot read a shard's answer: {error}"));
        Ok(serde_json::from_str(&self.text()?).map_err(damaged)?)
    }
}
