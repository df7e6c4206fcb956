//! The messages of PostgreSQL's protocol. Most are passed on undecoded.

use bytes::{BufMut, Bytes, BytesMut};

/// The longest message that a client may send.
pub const CLIENT_LIMIT: usize = 256 << 20;
/// The longest that a server sends.
pub const SERVER_LIMIT: usize = (1 << 30) + 4;
/// A tag and a length.
const HEADER: usize = 5;

/// The tags of the clients' messages.
pub mod request {
    pub const BIND: u8 = b'B';
    pub const CLOSE: u8 = b'C';
    pub const COPY_DATA: u8 = b'd';
    pub const COPY_DONE: u8 = b'c';
    pub const COPY_FAIL: u8 = b'f';
    pub const DESCRIBE: u8 = b'D';
    pub const EXECUTE: u8 = b'E';
    pub const FLUSH: u8 = b'H';
    pub const FUNCTION_CALL: u8 = b'F';
    pub const PARSE: u8 = b'P';
    pub const PASSWORD: u8 = b'p';
    pub const QUERY: u8 = b'Q';
    pub const SYNC: u8 = b'S';
    pub const TERMINATE: u8 = b'X';
}

/// The tags of the servers' messages.
pub mod reply {
    pub const AUTHENTICATION: u8 = b'R';
    pub const BACKEND_KEY: u8 = b'K';
    pub const BIND_COMPLETE: u8 = b'2';
    pub const CLOSE_COMPLETE: u8 = b'3';
    pub const COMMAND_COMPLETE: u8 = b'C';
    pub const COPY_DATA: u8 = b'd';
    pub const COPY_DONE: u8 = b'c';
    pub const COPY_IN: u8 = b'G';
    pub const COPY_OUT: u8 = b'H';
    pub const EMPTY_QUERY: u8 = b'I';
    pub const ERROR: u8 = b'E';
    pub const NEGOTIATE_VERSION: u8 = b'v';
    pub const NOTICE: u8 = b'N';
    pub const NOTIFICATION: u8 = b'A';
    pub const NO_DATA: u8 = b'n';
    pub const PARAMETER_DESCRIPTION: u8 = b't';
    pub const PARAMETER_STATUS: u8 = b'S';
    pub const PARSE_COMPLETE: u8 = b'1';
    pub const PORTAL_SUSPENDED: u8 = b's';
    pub const READY: u8 = b'Z';
    pub const ROW: u8 = b'D';
    pub const ROW_DESCRIPTION: u8 = b'T';
}

/// What `DESCRIBE` and `CLOSE` are about.
pub const STATEMENT: u8 = b'S';
pub const PORTAL: u8 = b'P';

/// The codes with which a connection's first message begins.
pub mod opening {
    pub const VERSION_3: u32 = 3 << 16;
    pub const CANCEL: u32 = 80_877_102;
    pub const TLS: u32 = 80_877_103;
    pub const GSS: u32 = 80_877_104;
    /// Ours, for another router of the group.
    pub const PEER: u32 = 0x5357_0001;
}

pub type Oid = u32;

/// Those of built-in types.
pub mod oid {
    use super::Oid;

    pub const BPCHAR: Oid = 1042;
    pub const FLOAT4: Oid = 700;
    pub const FLOAT8: Oid = 701;
    pub const INT4: Oid = 23;
    pub const INT8: Oid = 20;
    pub const INTERVAL: Oid = 1186;
    pub const MONEY: Oid = 790;
    pub const NUMERIC: Oid = 1700;
    pub const RECORD: Oid = 2249;
    pub const RECORD_ARRAY: Oid = 2287;
    pub const TEXT: Oid = 25;
    pub const VARCHAR: Oid = 1043;
}

/// Lower OIDs are built in, and equal on all servers.
pub const FIRST_USER_OID: Oid = 16384;
pub const BINARY: i16 = 1;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Malformed {
    #[error("invalid message format")]
    Format,
    #[error("a message of {0} bytes is over the limit of {1}")]
    TooLong(usize, usize),
}

/// A whole message, with its tag and length.
#[derive(Clone, Debug)]
pub struct Message(Bytes);

impl Message {
    pub fn new(tag: u8, body: impl FnOnce(&mut BytesMut)) -> Self {
        let mut bytes = BytesMut::new();
        put(&mut bytes, tag, body);
        Self(bytes.freeze())
    }

    /// Takes the first message off `input`, once all of it is there.
    pub fn take(input: &mut BytesMut, limit: usize) -> Result<Option<Self>, Malformed> {
        let Some(length) = length_of_first(input) else { return Ok(None) };
        match length {
            ..HEADER => Err(Malformed::Format),
            _ if length > limit => Err(Malformed::TooLong(length, limit)),
            _ => Ok((length <= input.len()).then(|| Self(input.split_to(length).freeze()))),
        }
    }

    pub fn tag(&self) -> u8 {
        self.0[0]
    }

    pub fn body(&self) -> &[u8] {
        &self.0[HEADER..]
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader(self.body())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// A copy to keep, which does not hold on to the buffer that the message was read into.
    pub fn detached(&self) -> Self {
        Self(Bytes::copy_from_slice(&self.0))
    }

    /// A field of an error or a notice, such as `C` for its SQLSTATE.
    pub fn field(&self, code: u8) -> Option<&str> {
        let mut fields = self.body().split(|byte| *byte == 0);
        str::from_utf8(fields.find_map(|field| field.strip_prefix(&[code]))?).ok()
    }

    /// The values of a row.
    pub fn values(&self) -> Result<Vec<Option<&[u8]>>, Malformed> {
        self.reader().list(Reader::value)
    }
}

fn length_of_first(input: &[u8]) -> Option<usize> {
    Some(u32::from_be_bytes(*input.get(1..)?.first_chunk()?) as usize + 1)
}

/// How many bytes at the start of `input` are whole messages with this tag.
pub fn run_of(tag: u8, input: &[u8]) -> usize {
    let mut rest = input;
    while rest.first() == Some(&tag)
        && let Some(after) = length_of_first(rest).filter(|length| *length >= HEADER).and_then(|it| rest.get(it..))
    {
        rest = after;
    }
    input.len() - rest.len()
}

pub fn put(output: &mut BytesMut, tag: u8, body: impl FnOnce(&mut BytesMut)) {
    output.put_u8(tag);
    put_untagged(output, body);
}

/// A connection's first message has no tag.
pub fn put_untagged(output: &mut BytesMut, body: impl FnOnce(&mut BytesMut)) {
    let start = output.len();
    output.put_u32(0);
    body(output);
    let length = (output.len() - start) as u32;
    output[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

pub trait Put: BufMut {
    fn put_string(&mut self, text: impl AsRef<[u8]>) {
        self.put_slice(text.as_ref());
        self.put_u8(0);
    }

    fn put_value(&mut self, value: Option<&[u8]>) {
        self.put_i32(value.map_or(-1, |value| value.len() as i32));
        self.put_slice(value.unwrap_or_default());
    }

    fn put_list<T>(&mut self, items: &[T], mut put: impl FnMut(&mut Self, &T)) {
        self.put_u16(items.len() as u16);
        items.iter().for_each(|item| put(self, item));
    }
}

impl Put for BytesMut {}

#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..count).ok_or(Malformed::Format)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        self.take(N)?.try_into().map_err(|_| Malformed::Format)
    }

    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn i16(&mut self) -> Result<i16, Malformed> {
        self.array().map(i16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn string(&mut self) -> Result<&'a [u8], Malformed> {
        let text = std::ffi::CStr::from_bytes_until_nul(self.0).map_err(|_| Malformed::Format)?.to_bytes();
        self.take(text.len() + 1).map(|_| text)
    }

    pub fn value(&mut self) -> Result<Option<&'a [u8]>, Malformed> {
        match self.u32()? {
            u32::MAX => Ok(None),
            length => self.take(length as usize).map(Some),
        }
    }

    pub fn list<T>(&mut self, item: impl Fn(&mut Self) -> Result<T, Malformed>) -> Result<Vec<T>, Malformed> {
        (0..self.i16()? as u16).map(|_| item(self)).collect()
    }
}

/// The values for a statement's parameters, and the formats in which its results are wanted.
#[derive(Clone, Default)]
pub struct Arguments<'a> {
    pub formats: Vec<i16>,
    pub values: Vec<Option<&'a [u8]>>,
    pub result_formats: Vec<i16>,
}

impl<'a> Arguments<'a> {
    pub fn text(values: &[&'a str]) -> Self {
        Self { values: values.iter().map(|value| Some(value.as_bytes())).collect(), ..Self::default() }
    }

    /// Reads what follows the two names in a `BIND`.
    pub fn read(mut reader: Reader<'a>) -> Result<Self, Malformed> {
        let (formats, values) = (reader.list(Reader::i16)?, reader.list(Reader::value)?);
        Ok(Self { formats, values, result_formats: reader.list(Reader::i16)? })
    }

    pub fn write(&self, output: &mut BytesMut) {
        output.put_list(&self.formats, |output, format| output.put_i16(*format));
        output.put_list(&self.values, |output, value| output.put_value(*value));
        output.put_list(&self.result_formats, |output, format| output.put_i16(*format));
    }
}

/// A list of formats has one for each value, one for all, or none if all are text.
pub fn format_at(formats: &[i16], index: usize) -> i16 {
    match formats {
        [all] => *all,
        each => each.get(index).copied().unwrap_or_default(),
    }
}

/// One column of a `ROW_DESCRIPTION`.
pub struct Field<'a> {
    pub name: &'a [u8],
    /// The table's OID and the column's number.
    source: &'a [u8],
    pub type_oid: Oid,
    /// The type's size and modifier.
    size: &'a [u8],
    pub format: i16,
}

pub fn fields(description: &Message) -> Result<Vec<Field<'_>>, Malformed> {
    description.reader().list(|it| {
        Ok(Field { name: it.string()?, source: it.take(6)?, type_oid: it.u32()?, size: it.take(6)?, format: it.i16()? })
    })
}

pub fn row_description(fields: &[Field]) -> Message {
    Message::new(reply::ROW_DESCRIPTION, |body| {
        body.put_list(fields, |body, field| {
            body.put_string(field.name);
            body.put_slice(field.source);
            body.put_u32(field.type_oid);
            body.put_slice(field.size);
            body.put_i16(field.format);
        });
    })
}

pub fn row(values: &[Option<&[u8]>]) -> Message {
    Message::new(reply::ROW, |body| body.put_list(values, |body, value| body.put_value(*value)))
}

/// A command's tag, such as `INSERT 0 3`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tag {
    pub command: String,
    pub rows: Option<u64>,
}

impl Tag {
    pub fn of(command: &str) -> Self {
        Self { command: command.into(), rows: None }
    }

    pub fn read(message: &Message) -> Self {
        let text = String::from_utf8_lossy(message.reader().string().unwrap_or_default());
        match text.rsplit_once(' ').and_then(|(command, rows)| Some((command, rows.parse().ok()?))) {
            Some((command, rows)) => Self { command: command.into(), rows: Some(rows) },
            None => Self::of(&text),
        }
    }

    /// Adds the rows that the same command had on another shard.
    pub fn add(&mut self, other: &Self) {
        *self = Self { command: other.command.clone(), rows: other.rows.map(|rows| rows + self.rows.unwrap_or(0)) };
    }

    pub fn message(&self) -> Message {
        let text = self.rows.map_or_else(|| self.command.clone(), |rows| format!("{} {rows}", self.command));
        Message::new(reply::COMMAND_COMPLETE, |body| body.put_string(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_messages_are_refused_or_read_within_their_bounds() {
        let mut random = fastrand::Rng::with_seed(1);
        let arguments = Arguments { formats: vec![1], values: vec![Some(b"42"), None], result_formats: vec![0, 1] };
        let whole = Message::new(request::BIND, |body| arguments.write(body));
        assert_eq!(Arguments::read(whole.reader()).unwrap().values, arguments.values);
        for _ in 0..50_000 {
            let mut input = BytesMut::from(&whole.bytes().repeat(2)[..random.usize(..=2 * whole.bytes().len())]);
            for _ in 0..random.usize(..4).min(input.len()) {
                let place = random.usize(..input.len());
                input[place] = [0, 1, 255, random.u8(..)][random.usize(..4)];
            }
            let before = input.len();
            assert!(run_of(request::BIND, &input) <= before);
            if let Ok(Some(message)) = Message::take(&mut input, 100) {
                assert_eq!(message.bytes().len() + input.len(), before);
                drop((Arguments::read(message.reader()), message.values(), fields(&message), Tag::read(&message)));
            }
        }
    }
}
