//! A line of `pg_hba.conf`.

use std::net::IpAddr;

/// The others are `local`, which is the agent's, and directives that include files.
const KINDS: [&str; 5] = ["host", "hostssl", "hostnossl", "hostgssenc", "hostnogssenc"];

/// Lists and quotes are as they were written.
pub struct HostRule {
    pub kind: String,
    pub databases: String,
    pub users: String,
    /// With its mask, if that is a field of its own.
    pub address: String,
    pub method: String,
    pub options: Vec<String>,
}

impl HostRule {
    /// Nothing if the line is no whole rule for TCP.
    pub fn parse(line: &str) -> Option<Self> {
        let mut fields = fields(line).into_iter();
        let kind = fields.next().filter(|kind| KINDS.contains(&kind.as_str()))?;
        let (databases, users, mut address) = (fields.next()?, fields.next()?, fields.next()?);
        if address.parse::<IpAddr>().is_ok() {
            address = format!("{address} {}", fields.next()?);
        }
        Some(Self { kind, databases, users, address, method: fields.next()?, options: fields.collect() })
    }

    pub fn rejects(&self) -> bool {
        self.method == "reject"
    }

    pub fn has_option(&self, name: &str) -> bool {
        self.options.iter().any(|option| option.split('=').next() == Some(name))
    }
}

/// Splits a line at spaces, except within quotes and after a list's comma, and drops its comment.
fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut is_quoted) = (Vec::new(), String::new(), false);
    for character in line.chars() {
        is_quoted ^= character == '"';
        match character {
            '#' if !is_quoted => break,
            ' ' | '\t' if !is_quoted && field.ends_with(',') => {}
            ' ' | '\t' if !is_quoted => fields.push(std::mem::take(&mut field)),
            _ => field.push(character),
        }
    }
    fields.into_iter().chain([field]).filter(|field| !field.is_empty()).collect()
}
