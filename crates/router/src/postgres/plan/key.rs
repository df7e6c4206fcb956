//! From a literal or a parameter to the id of a key. A key is hashed as the text that PostgreSQL would cast it to.

use std::borrow::Cow;
use std::ops::Range;

use serde::Deserialize;

use super::shape::string_value;
use crate::postgres::wire::{Arguments, BINARY, FIRST_USER_OID, Oid, Reader, format_at};
use crate::topology::{KeyId, key_id};

/// A null key belongs to the first range.
pub const NULL_KEY: KeyId = 0;

/// The types within one of these spell equal values alike.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum KeyType {
    Integer,
    Numeric,
    Text,
    /// `char(n)`, whose padding does not count.
    Padded,
    Uuid,
    Boolean,
    Enum,
}

/// Where a statement has a value.
#[derive(Clone, Debug, PartialEq)]
pub enum Term {
    Null,
    /// Counted from 0, in the statement's shape.
    Literal {
        index: usize,
        is_negated: bool,
    },
    String(String),
    Number(String),
    /// Counted from 0.
    Parameter(usize),
}

/// A value that a statement gives for a table's key, or an array of them.
#[derive(Clone, Debug, PartialEq)]
pub struct Key {
    pub term: Term,
    pub key_type: KeyType,
    pub is_array: bool,
}

/// The values of one run of a statement.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    pub sql: &'a [u8],
    pub literals: &'a [Range<usize>],
    /// The parameters' types, as far as the client has stated them.
    pub types: &'a [Oid],
    pub arguments: &'a Arguments<'a>,
}

enum Value<'a> {
    Null,
    Text(Cow<'a, str>),
    Number(Cow<'a, str>),
    Binary(&'a [u8]),
}

impl KeyType {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "int2" | "int4" | "int8" => Self::Integer,
            "numeric" => Self::Numeric,
            "text" | "varchar" => Self::Text,
            "uuid" => Self::Uuid,
            "bool" => Self::Boolean,
            _ => return None,
        })
    }

    /// For a built-in type, or its array.
    fn of(oid: Oid) -> Option<Self> {
        Some(match oid {
            20 | 21 | 23 | 1005 | 1007 | 1016 => Self::Integer,
            1700 | 1231 => Self::Numeric,
            25 | 1043 | 1009 | 1015 => Self::Text,
            1042 | 1014 => Self::Padded,
            2950 | 2951 => Self::Uuid,
            16 | 1000 => Self::Boolean,
            _ => return None,
        })
    }

    pub fn spells_like(self, other: Self) -> bool {
        let is_number = |it| matches!(it, Self::Integer | Self::Numeric);
        self == other || (is_number(self) && is_number(other))
    }

    /// `None` for a spelling that only the server can judge.
    pub fn id_of_text(self, text: &str) -> Option<KeyId> {
        let spelt: Cow<str> = match self {
            Self::Integer | Self::Numeric => text.trim_ascii().parse::<i128>().ok()?.to_string().into(),
            Self::Text | Self::Enum => text.into(),
            Self::Padded => text.trim_end_matches(' ').into(),
            Self::Uuid => return self.id_of_binary(&hex::decode(text.replace(['-', '{', '}'], "")).ok()?),
            Self::Boolean => match text.trim_ascii().to_ascii_lowercase().as_str() {
                "t" | "true" | "y" | "yes" | "on" | "1" => "true".into(),
                "f" | "false" | "n" | "no" | "off" | "0" => "false".into(),
                _ => return None,
            },
        };
        Some(key_id(spelt.as_bytes()))
    }

    pub fn id_of_binary(self, bytes: &[u8]) -> Option<KeyId> {
        let spelt = match (self, bytes.len()) {
            (Self::Integer, 2) => i16::from_be_bytes(bytes.try_into().ok()?).to_string(),
            (Self::Integer, 4) => i32::from_be_bytes(bytes.try_into().ok()?).to_string(),
            (Self::Integer, 8) => i64::from_be_bytes(bytes.try_into().ok()?).to_string(),
            (Self::Numeric, _) => whole_numeric(bytes)?.to_string(),
            (Self::Text | Self::Enum | Self::Padded, _) => return self.id_of_text(str::from_utf8(bytes).ok()?),
            (Self::Uuid, 16) => [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-"),
            (Self::Boolean, 1) => (bytes != [0]).to_string(),
            _ => return None,
        };
        Some(key_id(spelt.as_bytes()))
    }
}

/// A binary `numeric` is its count of digits, the first one's weight, a sign, a scale, and digits to the base 10,000.
fn whole_numeric(bytes: &[u8]) -> Option<i128> {
    let mut reader = Reader(bytes);
    let mut next = || reader.i16().ok();
    let (count, weight, sign, _scale) = (next()?, next()?, next()?, next()?);
    let mut value = 0i128;
    for place in 0..=weight {
        value = value.checked_mul(10_000)?.checked_add(if place < count { next()?.into() } else { 0 })?;
    }
    let is_whole = i32::from(count) <= i32::from(weight) + 1;
    [(0, value), (0x4000, -value)].into_iter().find(|(it, _)| is_whole && *it == sign).map(|(_, value)| value)
}

impl Values<'_> {
    fn get<'a>(&'a self, term: &'a Term) -> Option<Value<'a>> {
        Some(match term {
            Term::Null => Value::Null,
            Term::String(text) => Value::Text(text.into()),
            Term::Number(text) => Value::Number(text.into()),
            Term::Literal { index, is_negated } => {
                let literal = str::from_utf8(self.sql.get(self.literals.get(*index)?.clone())?).ok()?;
                match literal.ends_with('\'') {
                    true => Value::Text(string_value(literal)?),
                    false => Value::Number(if *is_negated { format!("-{literal}").into() } else { literal.into() }),
                }
            }
            Term::Parameter(index) => match *self.arguments.values.get(*index)? {
                None => Value::Null,
                Some(bytes) if format_at(&self.arguments.formats, *index) == BINARY => Value::Binary(bytes),
                Some(bytes) => Value::Text(str::from_utf8(bytes).ok()?.into()),
            },
        })
    }

    /// The type in which a key's value is given. `None` if converting it to the key's type might change its spelling.
    fn type_of(&self, key: &Key) -> Option<KeyType> {
        let stated = if let Term::Parameter(index) = key.term { self.types.get(index).copied() } else { None };
        match stated {
            // 705 is `unknown`. A user's type that fits is the key's own enum or domain.
            None | Some(0 | 705 | FIRST_USER_OID..) => Some(key.key_type),
            Some(oid) => match (KeyType::of(oid)?, key.key_type) {
                (KeyType::Text, KeyType::Padded) => Some(KeyType::Padded),
                (given, wanted) => given.spells_like(wanted).then_some(given),
            },
        }
    }

    /// Calls `found` with the id of each key. `None` if the router cannot spell one of them.
    pub fn ids(&self, key: &Key, mut found: impl FnMut(KeyId)) -> Option<()> {
        let given = self.type_of(key)?;
        match (self.get(&key.term)?, key.is_array) {
            (Value::Null, _) => found(NULL_KEY),
            (Value::Text(text), false) => found(given.id_of_text(&text)?),
            (Value::Number(text), false) if given.spells_like(KeyType::Integer) => found(given.id_of_text(&text)?),
            (Value::Binary(bytes), false) => found(given.id_of_binary(bytes)?),
            (Value::Text(text), true) => {
                let elements = text.strip_prefix('{')?.strip_suffix('}').filter(|it| !it.contains(['\\', '{']))?;
                for element in elements.split(',').map(str::trim_ascii).filter(|it| !it.eq_ignore_ascii_case("null")) {
                    let bare = element.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(element);
                    if !element.is_empty() {
                        found(given.id_of_text(Some(bare).filter(|it| !it.contains('"'))?)?);
                    }
                }
            }
            (Value::Binary(bytes), true) => {
                let mut reader = Reader(bytes);
                let dimensions = reader.u32().ok()? as usize;
                // A flag and the elements' type, then each dimension's length and lower bound.
                reader.take(8 + 8 * dimensions).ok()?;
                while !reader.0.is_empty() {
                    found(reader.value().ok()?.map_or(Some(NULL_KEY), |element| given.id_of_binary(element))?);
                }
            }
            (Value::Number(_), _) => return None,
        }
        Some(())
    }

    /// The value of a `LIMIT`.
    pub fn count(&self, term: &Term) -> Option<u64> {
        match self.get(term)? {
            Value::Null => Some(u64::MAX),
            Value::Text(text) | Value::Number(text) => text.parse().ok(),
            Value::Binary(bytes) => {
                let key = Key { term: term.clone(), key_type: KeyType::Integer, is_array: false };
                let is_integer = self.type_of(&key)? == KeyType::Integer && bytes.len() <= 8;
                is_integer.then(|| bytes.iter().fold(0, |value, byte| value << 8 | u64::from(*byte)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_key_has_the_id_of_its_text() {
        let uuid = "123e4567-e89b-12d3-a456-426614174000";
        let spellings = [
            (KeyType::Integer, " +042 ", "42"),
            (KeyType::Integer, "-0", "0"),
            (KeyType::Padded, "ab  ", "ab"),
            (KeyType::Text, "ab  ", "ab  "),
            (KeyType::Uuid, "{123E4567E89B12D3A456426614174000}", uuid),
            (KeyType::Boolean, "YES", "true"),
        ];
        for (key_type, spelling, text) in spellings {
            assert_eq!(key_type.id_of_text(spelling), Some(key_id(text.as_bytes())), "{spelling}");
        }
        assert_eq!(key_id(b"42"), 0x7347_5cb4_0a56_8e8d);
        assert_eq!(KeyType::Integer.id_of_binary(&(-1i16).to_be_bytes()), Some(key_id(b"-1")));
        assert_eq!(KeyType::Numeric.id_of_binary(&[0, 1, 0, 1, 0x40, 0, 0, 0, 0, 7]), Some(key_id(b"-70000")));
        assert_eq!([KeyType::Integer.id_of_text("0x10"), KeyType::Numeric.id_of_text("1.5")], [None, None]);
    }
}
