//! `pg_hba.conf`. The first line that matches decides, so ours come before the user's.

use std::collections::BTreeSet;

use protocol::access::{Access, Login};

use super::config::{AGENT, REPLICATOR};

/// Only the pod itself can reach the socket.
pub const LOCAL: &str = "local all all trust\n";
const EVERYBODY: &str = "host all all all scram-sha-256\nhost replication all all scram-sha-256\n";

pub struct Hba<'a> {
    pub access: &'a Access,
    /// The user's rules as the server last accepted them. While this is `None`, only the lines of `head` apply.
    pub rules: Option<&'a [String]>,
    /// The application's database, and all databases that exist.
    pub database: &'a str,
    pub databases: &'a BTreeSet<String>,
}

/// The databases that a user reaches.
pub fn databases_of<'a>(user: &'a Login, application: &'a str) -> Vec<&'a str> {
    if user.databases.is_empty() { vec![application] } else { user.databases.iter().map(String::as_str).collect() }
}

/// Quoted, a name is never a keyword or a file.
fn list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().map(|name| format!("\"{}\"", name.replace('"', "\"\""))).collect::<Vec<_>>().join(",")
}

impl Hba<'_> {
    /// Everything above the user's rules.
    pub fn head(&self) -> String {
        let mut lines = vec![LOCAL.trim_end().to_owned(), "local replication all trust".into()];
        if !self.access.stage.accepts_plain_clients() {
            lines.push("hostnossl all,replication all all reject".into());
        } else if !self.access.stage.accepts_plain_peers() {
            lines.push(format!("hostnossl all,replication {REPLICATOR},{AGENT} all reject"));
        }
        lines.push(format!("host postgres,replication {REPLICATOR},{AGENT} all scram-sha-256"));
        lines.push(format!("host all {AGENT} all scram-sha-256"));
        for user in &self.access.users {
            let (name, own) = (list([user.name.as_str()]), databases_of(user, self.database));
            if self.rules.is_some_and(<[String]>::is_empty) {
                lines.push(format!("host {} {name} all scram-sha-256", list(own)));
                lines.push(format!("host all,replication {name} all reject"));
                continue;
            }
            // The user's rules decide on its own databases, and no rule can say "all but these".
            let declared = self.access.databases.iter().map(|database| database.name.as_str());
            let all = self.databases.iter().map(String::as_str).chain(declared).chain([
                self.database,
                "postgres",
                "template1",
            ]);
            let is_plain = |name: &str| !name.starts_with('/') && !name.contains(char::is_control);
            let others: BTreeSet<&str> = all.filter(|name| is_plain(name) && !own.contains(name)).collect();
            lines.extend(others.into_iter().map(|database| format!("host {} {name} all reject", list([database]))));
        }
        lines.join("\n") + "\n"
    }

    pub fn render(&self) -> String {
        match self.rules {
            Some([]) => self.head() + EVERYBODY,
            Some(rules) => self.head() + &rules.join("\n") + "\n",
            None => self.head(),
        }
    }
}
