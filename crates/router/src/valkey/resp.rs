//! The frames of RESP. The router finds their ends, and passes most on as they are.

use std::io::Write;
use std::ops::Range;

use bytes::{BufMut, Bytes, BytesMut};

use crate::socket::LARGE;

/// The most that a request may have: a server's longest string, and some words beside it.
pub const REQUEST_LIMIT: usize = (512 << 20) + INLINE_LIMIT;
const WORD_LIMIT: usize = 1 << 22;
/// For a request on one line, and for any from a client who has yet to log in.
pub const INLINE_LIMIT: usize = 64 << 10;
pub const OK: Bytes = Bytes::from_static(b"+OK\r\n");

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Malformed {
    #[error("Protocol error: expected an array of bulk strings")]
    Format,
    #[error("Protocol error: the request is too long")]
    TooLong,
    #[error("Protocol error: unbalanced quotes in request")]
    Quotes,
}

/// A command, as an array of bulk strings. It has at least one word.
#[derive(Clone)]
pub struct Request {
    pub bytes: Bytes,
    words: Vec<Range<usize>>,
}

/// Goes on from where it was, so that a long frame is read once.
#[derive(Default)]
pub struct Decoder {
    scanned: usize,
    /// How many values the frame still lacks.
    missing: usize,
    /// Where the last large string that has begun ends.
    large_end: usize,
    words: Vec<Range<usize>>,
}

/// As a server reads numbers, with no sign but `-` and no leading zero.
pub fn number(text: &[u8]) -> Option<i64> {
    let is_plain = !matches!(text, [b'+', ..] | [b'0', _, ..] | [b'-', b'0', ..]);
    str::from_utf8(text).ok().filter(|_| is_plain)?.parse().ok()
}

/// A value's first line without its end, and where the next begins.
fn line(input: &[u8]) -> Option<(&[u8], usize)> {
    let end = input.iter().position(|byte| *byte == b'\r')?;
    (input.len() > end + 1).then(|| (&input[..end], end + 2))
}

/// The length that a request gives after `mark`, and where what it counts begins.
fn length(input: &[u8], mark: u8) -> Result<Option<(usize, usize)>, Malformed> {
    const LONGEST: usize = 24;
    match line(&input[..input.len().min(LONGEST)]) {
        Some(([first, digits @ ..], next)) if *first == mark && input[next - 1] == b'\n' => {
            Ok(Some((number(digits).and_then(|it| it.try_into().ok()).ok_or(Malformed::Format)?, next)))
        }
        None if input.len() < LONGEST => Ok(None),
        _ => Err(Malformed::Format),
    }
}

/// The words of a request on one line, with the server's rules for quotes, which are not a shell's.
pub fn split_line(mut rest: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut words = Vec::new();
    while let trimmed @ [_, ..] = rest.trim_ascii_start() {
        let (word, mut quote): (&mut Vec<u8>, _) = (words.push_mut(Vec::new()), None);
        rest = trimmed;
        loop {
            let hex = rest.get(2..4).and_then(|digits| hex::decode(digits).ok()?.pop());
            let (byte, length) = match (quote, rest, hex) {
                (None, [] | [b' ' | b'\t' | b'\r' | b'\n', ..], _) => break,
                (Some(_), [], _) => return None,
                (Some(b'"'), [b'\\', b'x', ..], Some(byte)) => (Some(byte), 4),
                (Some(b'"'), [b'\\', escaped, ..], _) | (Some(_), [b'\\', escaped @ b'\'', ..], _) => {
                    let control = b"nrtba".iter().position(|it| it == escaped).map(|it| b"\n\r\t\x08\x07"[it]);
                    (control.or(Some(*escaped)), 2)
                }
                (_, [first @ (b'"' | b'\''), ..], _) if quote.is_none_or(|open| open == *first) => {
                    quote = quote.xor(Some(*first));
                    (None, 1)
                }
                (_, [first, ..], _) => (Some(*first), 1),
            };
            word.extend(byte);
            rest = &rest[length..];
        }
    }
    Some(words)
}

impl Decoder {
    /// It takes only what a server would, since a server closes the connection that other clients share.
    pub fn request(&mut self, input: &mut BytesMut, limit: usize) -> Result<Option<Request>, Malformed> {
        while self.scanned == 0 {
            if input.first().is_some_and(|first| *first != b'*') {
                let end = input.iter().take(INLINE_LIMIT).position(|byte| *byte == b'\n');
                let Some(end) = end else {
                    return if input.len() < INLINE_LIMIT { Ok(None) } else { Err(Malformed::TooLong) };
                };
                match split_line(&input.split_to(end + 1)).ok_or(Malformed::Quotes)? {
                    words if words.is_empty() => continue,
                    words => return Ok(Some(Request::of(&words))),
                }
            }
            match length(input, b'*')? {
                None => return Ok(None),
                Some((0, next)) => drop(input.split_to(next)),
                Some((count @ ..=WORD_LIMIT, next)) => (self.missing, self.scanned) = (count, next),
                Some(_) => return Err(Malformed::TooLong),
            }
        }
        while self.missing > 0 {
            let Some((length, next)) = length(&input[self.scanned..], b'$')? else { return Ok(None) };
            let start = self.scanned + next;
            let end = start.checked_add(length).filter(|end| *end <= limit).ok_or(Malformed::TooLong)?;
            match input.get(end..end + 2) {
                None => {
                    self.large_end = if length >= LARGE { end + 2 } else { 0 };
                    return Ok(None);
                }
                Some(b"\r\n") => self.words.push(start..end),
                Some(_) => return Err(Malformed::Format),
            }
            (self.scanned, self.missing) = (end + 2, self.missing - 1);
        }
        let Self { scanned, words, .. } = std::mem::take(self);
        Ok(Some(Request { bytes: input.split_to(scanned).freeze(), words }))
    }

    /// How much of a large string has yet to come.
    pub fn lacking(&self, input: &[u8]) -> usize {
        self.large_end.saturating_sub(input.len())
    }

    pub fn reply(&mut self, input: &mut BytesMut) -> Option<Bytes> {
        Some(input.split_to(self.end_of_reply(input)?).freeze())
    }

    fn end_of_reply(&mut self, input: &[u8]) -> Option<usize> {
        self.missing += usize::from(self.missing == 0);
        while self.missing > 0 {
            let (line, mut next) = line(&input[self.scanned..])?;
            let count =
                || line.get(1..).and_then(number).and_then(|count| u32::try_from(count).ok()).map(|it| it as usize);
            let mut within = 0;
            match line.first() {
                Some(b'$' | b'=' | b'!') => next += count().map_or(0, |length| length + 2),
                Some(b'*' | b'~' | b'>') => within = count().unwrap_or(0),
                Some(b'%') => within = 2 * count().unwrap_or(0),
                // Attributes come before the value that they describe.
                Some(b'|') => within = 2 * count().unwrap_or(0) + 1,
                _ => {}
            }
            if input.len() < self.scanned + next {
                self.large_end = if next >= LARGE { self.scanned + next } else { 0 };
                return None;
            }
            (self.scanned, self.missing) = (self.scanned + next, self.missing + within - 1);
        }
        Some(std::mem::take(self).scanned)
    }
}

impl Request {
    pub fn of(words: &[impl AsRef<[u8]>]) -> Self {
        let mut bytes = header('*', words.len());
        let place = |word: &[u8]| {
            bytes.extend(bulk(word));
            bytes.len() - word.len() - 2..bytes.len() - 2
        };
        Self { words: words.iter().map(AsRef::as_ref).map(place).collect(), bytes: bytes.into() }
    }

    pub fn len(&self) -> usize {
        self.words.len()
    }

    /// Empty past the last.
    pub fn word(&self, place: usize) -> &[u8] {
        self.words.get(place).map_or(&[], |word| &self.bytes[word.clone()])
    }

    pub fn words(&self) -> Vec<&[u8]> {
        (0..self.len()).map(|place| self.word(place)).collect()
    }

    pub fn is(&self, place: usize, name: &str) -> bool {
        self.word(place).eq_ignore_ascii_case(name.as_bytes())
    }
}

fn header(mark: char, count: impl std::fmt::Display) -> Vec<u8> {
    let mut header = Vec::new();
    drop(write!(header, "{mark}{count}\r\n"));
    header
}

pub fn bulk(text: impl AsRef<[u8]>) -> Bytes {
    [&header('$', text.as_ref().len())[..], text.as_ref(), b"\r\n"].concat().into()
}

pub fn integer(value: i64) -> Bytes {
    header(':', value).into()
}

/// `mark` is `*` for an array, or `%` for a map, whose keys and values take turns in `items`.
pub fn aggregate(mark: char, items: &[impl AsRef<[u8]>]) -> Bytes {
    let mut frame = header(mark, if mark == '%' { items.len() / 2 } else { items.len() });
    items.iter().for_each(|item| frame.put_slice(item.as_ref()));
    frame.into()
}

/// It begins with its code, such as `ERR`.
pub fn error(message: impl AsRef<str>) -> Bytes {
    header('-', message.as_ref().replace(['\r', '\n'], " ")).into()
}

pub fn is_error(frame: &[u8]) -> bool {
    matches!(frame.first(), Some(b'-' | b'!'))
}

pub fn is_null(frame: &[u8]) -> bool {
    matches!(frame, b"_\r\n" | b"$-1\r\n" | b"*-1\r\n")
}

/// What a string, an error or a number says.
pub fn text(frame: &[u8]) -> &[u8] {
    let start = match frame.first() {
        Some(b'$' | b'=' | b'!') => line(frame).map_or(0, |(_, next)| next),
        _ => 1,
    };
    frame.get(start..frame.len().saturating_sub(2)).unwrap_or_default()
}

/// The frames within an aggregate. Any other has none.
pub fn items(frame: &[u8]) -> Vec<&[u8]> {
    let start = line(frame).filter(|(line, _)| matches!(line.first(), Some(b'*' | b'~' | b'>' | b'%')));
    let mut rest = start.map_or(&[][..], |(_, next)| &frame[next..]);
    std::iter::from_fn(|| rest.split_off(..Decoder::default().end_of_reply(rest)?)).collect()
}

/// A value of a map, in either version of the protocol.
pub fn field<'a>(map: &'a [u8], name: &str) -> &'a [u8] {
    items(map).as_chunks().0.iter().find(|[key, _]| text(key) == name.as_bytes()).map_or(&[], |[_, value]| value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_request_is_refused_or_passed_on_in_the_one_form_that_a_server_takes() {
        let (mut random, mut taken) = (fastrand::Rng::with_seed(1), 0);
        let whole =
            [&Request::of(&["SET", "k\r\n", ""]).bytes[..], b"get 'a b'\r\n*0\r\n", &Request::of(&["PING"]).bytes]
                .concat();
        for _ in 0..50_000 {
            let mut stream = whole.clone();
            for _ in 0..random.usize(..3) {
                stream[random.usize(..whole.len())] = *random.choice(b"*$-+09\r\n'\xff").unwrap();
            }
            let (mut decoder, mut input) = (Decoder::default(), BytesMut::new());
            'stream: for piece in stream.chunks(random.usize(1..20)) {
                input.put_slice(piece);
                while let Some(request) = decoder.request(&mut input, 1000).transpose() {
                    let Ok(request) = request else { break 'stream };
                    assert_eq!(request.bytes, Request::of(&request.words()).bytes);
                    taken += 1;
                }
            }
            // Replies are read within their bounds too.
            items(&stream).into_iter().chain([&stream[..]]).for_each(|frame| _ = (text(frame), field(frame, "k")));
        }
        assert!(taken > 50_000, "{taken}");
    }

    #[test]
    fn a_reply_ends_where_its_last_value_does_however_it_arrives() {
        let reply = b"|1\r\n+ttl\r\n:3\r\n*4\r\n$-1\r\n%1\r\n$2\r\n\r\n\r\n~0\r\n=5\r\ntxt:a\r\n*-1\r\n";
        for size in 1..reply.len() {
            let (mut decoder, mut input, mut replies) = (Decoder::default(), BytesMut::new(), Vec::new());
            for piece in reply.repeat(2).chunks(size) {
                input.put_slice(piece);
                replies.extend(std::iter::from_fn(|| decoder.reply(&mut input)));
            }
            assert_eq!(replies, [&reply[..]; 2]);
        }
    }
}
