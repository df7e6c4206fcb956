//! Finds the rows in the data of a `COPY`, and the key in each.
//!
//! A row whose key cannot be read goes to the first shard. That shard refuses it, unless it belongs there.

use std::borrow::Cow;

use pg_query::{Node, NodeEnum};

use super::catalog::Table;
use super::key::{KeyType, NULL_KEY};
use super::syntax::{self, option, words};
use crate::postgres::error::{Report, sqlstate};
use crate::postgres::wire::{CLIENT_LIMIT, Reader};
use crate::topology::KeyId;

/// The length of the signature and the flags with which binary data begins.
const BINARY_HEADER: usize = 15;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Destination {
    Key(KeyId),
    /// A header or an end marker.
    All,
}

pub enum Format {
    Text { delimiter: u8, null: String },
    Csv { delimiter: u8, null: String, quote: u8, escape: u8 },
    Binary,
}

impl Format {
    pub fn of(options: &[Node]) -> Self {
        let text = |name: &str, usual: &str| option(options, name).unwrap_or_else(|| usual.into());
        let byte = |name: &str, usual: u8| text(name, "").bytes().next().unwrap_or(usual);
        match text("format", "text").to_lowercase().as_str() {
            "csv" => {
                let quote = byte("quote", b'"');
                Self::Csv {
                    delimiter: byte("delimiter", b','),
                    null: text("null", ""),
                    quote,
                    escape: byte("escape", quote),
                }
            }
            "binary" => Self::Binary,
            _ => Self::Text { delimiter: byte("delimiter", b'\t'), null: text("null", "\\N") },
        }
    }
}

pub struct Rows {
    format: Format,
    /// Which field is the key.
    place: usize,
    key_type: KeyType,
    expects_header: bool,
    /// The start of a row whose end has yet to come.
    rest: Vec<u8>,
    /// How long `rest` has to be before it is worth reading again.
    retry_at: usize,
}

impl Rows {
    pub fn new(sql: &str, table: &Table) -> Result<Self, Report> {
        let unreadable =
            || Report::refusal(format!("the router cannot read the keys of {}", table.name), "Use INSERT.");
        let NodeEnum::CopyStmt(copy) = syntax::statement(sql)? else { return Err(unreadable()) };
        let format = Format::of(&copy.options);
        let key = table.key_column().ok_or_else(unreadable)?;
        Ok(Self {
            place: table
                .filled(words(&copy.attlist))
                .iter()
                .position(|name| *name == key.name)
                .ok_or_else(unreadable)?,
            key_type: key.key_type.ok_or_else(unreadable)?,
            expects_header: matches!(format, Format::Binary) || syntax::is_on(&copy.options, "header"),
            format,
            rest: Vec::new(),
            retry_at: 0,
        })
    }

    /// Calls `add` with each row that is complete with this data.
    pub fn divide(&mut self, data: &[u8], mut add: impl FnMut(Destination, &[u8])) -> Result<(), Report> {
        let mut buffer = std::mem::take(&mut self.rest);
        buffer.extend_from_slice(data);
        if buffer.len() >= self.retry_at {
            let taken = self.take_rows(&buffer, &mut add);
            buffer.drain(..taken);
            // A long row that comes in small parts must not be read from its start for each.
            self.retry_at = if buffer.len() > 1 << 16 { 2 * buffer.len() } else { 0 };
        }
        self.rest = buffer;
        let too_long = || {
            Report::new(sqlstate::LIMIT_EXCEEDED, format!("a row is over the router's limit of {CLIENT_LIMIT} bytes"))
        };
        if self.rest.len() > CLIENT_LIMIT { Err(too_long()) } else { Ok(()) }
    }

    /// The last row may lack its end of line.
    pub fn finish(&mut self, mut add: impl FnMut(Destination, &[u8])) {
        let buffer = std::mem::take(&mut self.rest);
        let last = &buffer[self.take_rows(&buffer, &mut add)..];
        if !last.is_empty() {
            let ended = self.next_row(&[last, b"\n"].concat()).filter(|_| !matches!(self.format, Format::Binary));
            add(ended.map_or(Destination::Key(NULL_KEY), |(destination, _)| destination), last);
        }
    }

    fn take_rows(&mut self, buffer: &[u8], add: &mut impl FnMut(Destination, &[u8])) -> usize {
        let mut taken = 0;
        while let Some((destination, length)) = self.next_row(&buffer[taken..]) {
            add(destination, &buffer[taken..taken + length]);
            (taken, self.expects_header) = (taken + length, false);
        }
        taken
    }

    /// The first row's destination and length, if all of it is there.
    fn next_row(&self, data: &[u8]) -> Option<(Destination, usize)> {
        let (key, length) = match self.format {
            Format::Binary => return self.binary_row(data),
            Format::Text { delimiter, ref null } => text_row(data, self.place, delimiter, null)?,
            Format::Csv { delimiter, ref null, quote, escape } => {
                csv_row(data, self.place, delimiter, null, [quote, escape])?
            }
        };
        if self.expects_header || data[..length].trim_ascii_end() == b"\\." {
            return Some((Destination::All, length));
        }
        let id = key.and_then(|key| self.key_type.id_of_text(str::from_utf8(&key).ok()?));
        Some((Destination::Key(id.unwrap_or(NULL_KEY)), length))
    }

    fn binary_row(&self, data: &[u8]) -> Option<(Destination, usize)> {
        let (mut reader, mut destination) = (Reader(data), Destination::All);
        if self.expects_header {
            reader.take(BINARY_HEADER).and_then(|_| reader.value()).ok()?;
        } else {
            // The end marker has -1 fields.
            for place in 0..usize::try_from(reader.i16().ok()?).unwrap_or(0) {
                let value = reader.value().ok()?;
                if place == self.place || place == 0 {
                    let key = value.filter(|_| place == self.place);
                    destination =
                        Destination::Key(key.and_then(|key| self.key_type.id_of_binary(key)).unwrap_or(NULL_KEY));
                }
            }
        }
        Some((destination, data.len() - reader.0.len()))
    }
}

/// A row's key, unless that is null or missing, and the row's length.
type Found<'a> = (Option<Cow<'a, [u8]>>, usize);

fn text_row<'a>(data: &'a [u8], place: usize, delimiter: u8, null: &str) -> Option<Found<'a>> {
    let (mut at, mut field, mut start, mut key) = (0, 0, 0, None);
    loop {
        at += data
            .get(at..)?
            .iter()
            .position(|byte| [b'\n', b'\\'].contains(byte) || (*byte == delimiter && field <= place))?;
        if data[at] == b'\\' {
            at += 2;
            continue;
        }
        if field == place {
            key = Some(&data[start..at])
                .map(|raw| raw.strip_suffix(b"\r").unwrap_or(raw))
                .filter(|raw| *raw != null.as_bytes());
        }
        if data[at] == b'\n' {
            return Some((key.map(unescape), at + 1));
        }
        (at, field, start) = (at + 1, field + 1, at + 1);
    }
}

fn unescape(raw: &[u8]) -> Cow<'_, [u8]> {
    if !raw.contains(&b'\\') {
        return raw.into();
    }
    let (mut bytes, mut value) = (raw.iter().copied().peekable(), Vec::new());
    while let Some(byte) = bytes.next() {
        let Some(escaped) = bytes.next_if(|_| byte == b'\\') else {
            value.push(byte);
            continue;
        };
        let mut number = |first: Option<u32>, radix: u32| {
            let digits =
                std::iter::from_fn(|| char::from(bytes.next_if(|it| char::from(*it).is_digit(radix))?).to_digit(radix));
            first
                .into_iter()
                .chain(digits.take(2))
                .reduce(|number, digit| number * radix + digit)
                .map(|number| number as u8)
        };
        value.push(match escaped {
            b'0'..=b'7' => number(Some((escaped - b'0').into()), 8).unwrap_or_default(),
            b'x' => number(None, 16).unwrap_or(b'x'),
            _ => b"bfnrtv".iter().position(|it| *it == escaped).map_or(escaped, |place| b"\x08\x0c\n\r\t\x0b"[place]),
        });
    }
    value.into()
}

fn csv_row<'a>(data: &'a [u8], place: usize, delimiter: u8, null: &str, [quote, escape]: [u8; 2]) -> Option<Found<'a>> {
    let (mut at, mut field, mut is_quoted, mut had_quotes, mut key) = (0, 0, false, false, Vec::new());
    loop {
        let byte = *data.get(at)?;
        at += 1;
        match byte {
            _ if is_quoted && byte == escape && [quote, escape].contains(data.get(at)?) => {
                key.extend((field == place).then_some(data[at]));
                at += 1;
            }
            _ if byte == quote => (is_quoted, had_quotes) = (!is_quoted, had_quotes || field == place),
            b'\n' if !is_quoted => return Some(((had_quotes || key != null.as_bytes()).then(|| key.into()), at)),
            b'\r' if !is_quoted => {}
            _ if byte == delimiter && !is_quoted => field += 1,
            _ => key.extend((field == place).then_some(byte)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::postgres::plan::catalog::Column;
    use crate::topology::key_id;

    /// Each row's destination. It must not depend on where the data is cut.
    fn destinations(options: &str, data: &[u8]) -> Vec<Destination> {
        let columns = ["a", "k", "b"].map(|name| Column {
            name: name.into(),
            key_type: Some(KeyType::Text),
            ..Column::default()
        });
        let table = Table { columns: columns.into(), key: Some("k".into()), ..Table::default() };
        let runs = [1, 3, data.len()].map(|size| {
            let (mut rows, mut found, mut passed) =
                (Rows::new(&format!("COPY t FROM STDIN {options}"), &table).unwrap(), Vec::new(), Vec::new());
            let mut add = |destination, row: &[u8]| {
                found.push(destination);
                passed.extend_from_slice(row);
            };
            data.chunks(size).for_each(|part| rows.divide(part, &mut add).unwrap());
            rows.finish(add);
            assert_eq!(passed, data);
            found
        });
        assert!(runs.iter().all(|run| *run == runs[0]), "{runs:?}");
        runs[0].clone()
    }

    #[test]
    fn keys_are_found_in_every_format_whatever_the_other_fields_hold() {
        let (key, null, all) =
            (|text: &str| Destination::Key(key_id(text.as_bytes())), Destination::Key(NULL_KEY), Destination::All);
        let text = b"a\\\tb\tone\tx\\\ny\n\t\\N\t\n\t\\x41\\101\\t\tz\n\\.\n";
        assert_eq!(destinations("", text), [key("one"), null, key("AA\t"), all]);
        let csv = b"a,k,b\r\n\"x,\n\"\"\",\"o\"\"ne\",\r\n,,\r\n,\"\",\r\n,last,";
        assert_eq!(destinations("(FORMAT csv, HEADER)", csv), [all, key("o\"ne"), null, key(""), key("last")]);
        let binary = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0\0\x03\xff\xff\xff\xff\0\0\0\x01k\0\0\0\0\xff\xff";
        assert_eq!(destinations("BINARY", binary), [all, key("k"), all]);
    }
}
