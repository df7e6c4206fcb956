//! A statement's shape: its text without its literals and comments. Statements of one shape share a plan, so most are
//! never parsed.

use std::borrow::Cow;
use std::ops::Range;

/// What stands for a literal in a shape. SQL has these bytes only within quotes.
const INTEGER: u8 = 1;
const DECIMAL: u8 = 2;
const STRING: u8 = 3;

#[derive(Clone, Default)]
pub struct Shape {
    pub text: Vec<u8>,
    /// Where the literals are in the statement, with their quotes.
    pub literals: Vec<Range<usize>>,
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

impl Shape {
    /// `None` if the statement has one of the rarer kinds of literal, which only the parser reads.
    pub fn of(sql: &[u8]) -> Option<Self> {
        let mut shape = Self { text: Vec::with_capacity(sql.len().min(4096)), literals: Vec::new() };
        let end_of =
            |from: usize, goes_on: fn(u8) -> bool| from + sql[from..].iter().take_while(|it| goes_on(**it)).count();
        // All before `copied` is in the shape already.
        let (mut at, mut copied) = (0, 0);
        while let Some(&byte) = sql.get(at) {
            let next = sql.get(at + 1).copied().unwrap_or_default();
            let (end, stand_in) = match byte {
                b'"' => (at + 2 + sql[at + 1..].iter().position(|it| *it == b'"')?, None),
                b'\'' => (end_of_string(sql, at, false)?, Some(STRING)),
                b'E' | b'e' if next == b'\'' => (end_of_string(sql, at + 1, true)?, Some(STRING)),
                b'0'..=b'9' => {
                    let end = end_of(at, |it| is_in_word(it) || it == b'.');
                    let is_integer = sql[at..end].iter().all(u8::is_ascii_digit);
                    (end, Some(if is_integer { INTEGER } else { DECIMAL }))
                }
                b'$' if next.is_ascii_digit() => (end_of(at + 1, |it| it.is_ascii_digit()), None),
                b'-' if next == b'-' => (end_of(at, |it| !matches!(it, b'\n' | b'\r')), Some(b' ')),
                b'/' if next == b'*' => (end_of_comment(sql, at)?, Some(b' ')),
                b'$' | INTEGER | DECIMAL | STRING => return None,
                b'&' if next == b'\'' => return None,
                _ if is_in_word(byte) => {
                    (Some(end_of(at, is_in_word)).filter(|it| sql.get(*it) != Some(&b'\''))?, None)
                }
                _ => (at + 1, None),
            };
            if let Some(stand_in) = stand_in {
                shape.text.extend_from_slice(&sql[copied..at]);
                // Two strings with only space between them may be one.
                if stand_in == STRING && shape.text.trim_ascii_end().ends_with(&[STRING]) {
                    return None;
                }
                shape.text.push(stand_in);
                shape.literals.extend((stand_in != b' ').then_some(at..end));
                copied = end;
            }
            at = end;
        }
        shape.text.extend_from_slice(&sql[copied..]);
        Some(shape)
    }
}

fn end_of_string(sql: &[u8], quote: usize, has_escapes: bool) -> Option<usize> {
    let mut at = quote + 1;
    loop {
        at += sql.get(at..)?.iter().position(|byte| *byte == b'\'' || (has_escapes && *byte == b'\\'))?;
        if sql[at] == b'\'' && sql.get(at + 1) != Some(&b'\'') {
            return Some(at + 1);
        }
        at += 2;
    }
}

/// Comments nest.
fn end_of_comment(sql: &[u8], start: usize) -> Option<usize> {
    let (mut at, mut depth) = (start + 2, 1);
    while depth > 0 {
        (at, depth) = match sql.get(at..at + 2)? {
            b"/*" => (at + 2, depth + 1),
            b"*/" => (at + 2, depth - 1),
            _ => (at + 1, depth),
        };
    }
    Some(at)
}

/// The value of a string literal, unless it has a backslash escape.
pub fn string_value(literal: &str) -> Option<Cow<'_, str>> {
    let plain = literal.strip_prefix(['E', 'e']).filter(|rest| !rest.contains('\\')).unwrap_or(literal);
    let inside = plain.strip_prefix('\'')?.strip_suffix('\'')?;
    Some(if inside.contains('\'') { inside.replace("''", "'").into() } else { inside.into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn literals(sql: &str) -> Option<Vec<&str>> {
        Some(Shape::of(sql.as_bytes())?.literals.into_iter().map(|range| &sql[range]).collect())
    }

    #[test]
    fn only_literals_and_comments_are_left_out() {
        let sql = r#"SELECT t1."a'2", $1, 'it''s', E'\'', 1.5 /* '/* 3 */ */ FROM t1 WHERE k=-42 -- 7'"#;
        assert_eq!(literals(sql).unwrap(), ["'it''s'", r"E'\''", "1.5", "42"]);
        let shape = |sql: &str| Shape::of(sql.as_bytes()).unwrap().text;
        assert_eq!(shape("SELECT 1, 'a' /* x */"), shape("SELECT 234, 'b''c' /* y */"));
        assert_ne!(shape("SELECT 1"), shape("SELECT '1'"));
    }

    #[test]
    fn what_only_the_parser_can_read_has_no_shape() {
        for sql in ["SELECT $$'$$", "SELECT U&'a'", "SELECT x'1f'", "SELECT 'a'\n'b'", "SELECT 'a", "SELECT /* /* */"] {
            assert_eq!(literals(sql), None, "{sql}");
        }
    }
}
