//! What a statement may do besides returning rows, above all to its session.

use super::catalog::Function;

/// Each flag errs towards true.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Effects {
    /// It writes the rows that its command tag counts.
    pub writes_rows: bool,
    /// It may write whatever its tag says.
    pub writes: bool,
    /// It runs users' code that may write a whole table.
    pub may_write_whole: bool,
    /// It outdates the routers' catalogs.
    pub changes_schema: bool,
    /// It may add a table or a constraint that a split would not have allowed.
    pub changes_tables: bool,
    /// It needs a database without sessions, or changes what new sessions start with.
    pub changes_sessions: bool,
    /// The settings that it may change for the rest of the session.
    pub settings: Vec<String>,
    /// It may take or give up something that ties the session to its connection, such as an advisory lock.
    pub may_pin: bool,
    /// It changes the session in a way that cannot be read back.
    pub pins: bool,
    /// It may draw from a sequence.
    pub draws: bool,
    pub calls_nextval: bool,
    pub reads_last_value: bool,
    /// The settings that a query changes on the shard that runs it, which the transaction's other shards need too.
    pub copied_settings: Vec<String>,
    /// It runs users' code on every shard, which may leave them different.
    pub needs_review: bool,
    /// The words in that code that may name tables whose rows it reads.
    pub reads: Vec<String>,
    /// PostgreSQL will not prepare its transaction, as after a `NOTIFY`.
    pub cannot_prepare: bool,
    pub forgets_statements: bool,
    pub sets_password: bool,
    pub copies_in: bool,
    pub declares_cursor: Option<String>,
    /// It takes no snapshot, so it may precede `SET TRANSACTION` or the snapshot of `REPEATABLE READ`.
    pub takes_no_snapshot: bool,
    /// Its plan does not hold for other statements of its shape.
    pub depends_on_literals: bool,
}

/// What the text of a function or a `DO` block shows that it may do.
#[derive(Default)]
pub struct Source {
    pub writes_rows: bool,
    /// It runs SQL that it has put together.
    pub is_dynamic: bool,
    /// It runs DDL.
    pub defines: bool,
    /// The settings that it changes, if only for the transaction.
    pub settings: Vec<String>,
    pub changes_other_settings: bool,
}

impl Effects {
    pub fn add_setting(&mut self, name: &str) {
        match name.to_lowercase() {
            name if name == "seed" => self.pins = true,
            name if name.starts_with("transaction_") && name != "transaction_timeout" => {}
            name if !self.settings.contains(&name) => self.settings.push(name),
            _ => {}
        }
    }

    pub fn add_code(&mut self, code: &Function) -> Source {
        let mut source = self.add_source(&code.source);
        // A function that no other session sees may have been made in this transaction.
        source.is_dynamic |= !code.exists;
        self.writes |= source.writes_rows || source.is_dynamic || source.defines;
        self.may_write_whole |= (source.writes_rows && code.names_whole_table) || source.is_dynamic || source.defines;
        self.draws |= source.writes_rows || source.is_dynamic;
        source
    }

    /// Procedural languages have no common parser, so this goes by their words.
    pub fn add_source(&mut self, source: &str) -> Source {
        let source =
            without_comments(source).to_lowercase().replace(';', " ; ").replace('\'', " ' ").replace('|', " | ");
        let is_in_word = |it: char| it.is_alphanumeric() || "_.;'|".contains(it);
        let words = source.split(|it| !is_in_word(it)).filter(|word| !word.is_empty());
        let words: Vec<&str> =
            [";"].into_iter().chain(words.map(|word| word.trim_start_matches("pg_catalog."))).chain([""; 5]).collect();
        let (mut found, uses_temporary) =
            (Source::default(), words.iter().any(|it| ["temp", "temporary"].contains(it)));
        for window in words.windows(6) {
            let begins = [";", "begin", "then", "else", "loop", "'", "execute"].contains(&window[0]);
            match window[1..] {
                ["set", "local", name, ..] if begins => found.settings.push(name.into()),
                ["set", "constraints" | "transaction", ..] if begins => {}
                ["set_config", "'", name, "'", next] if next != "|" => self.change_setting(name, &mut found),
                ["set", "session", name, ..] | ["set" | "reset", name, ..] if begins => {
                    self.change_setting(name, &mut found)
                }
                ["set_config", ..] => self.change_setting("all", &mut found),
                ["temp" | "temporary" | "listen" | "unlisten", ..] => {
                    (self.may_pin, self.cannot_prepare) = (true, true)
                }
                ["notify" | "pg_notify", ..] => self.cannot_prepare = true,
                ["nextval", ..] => self.draws = true,
                [word, ..] if word.contains("advisory_") => self.may_pin = true,
                ["create" | "drop" | "alter", ..] if uses_temporary => {}
                ["create" | "alter" | "drop" | "grant" | "revoke" | "refresh", ..] | ["comment", "on", ..]
                    if begins =>
                {
                    found.defines = true;
                }
                ["insert" | "merge", "into", ..] | ["delete", "from", ..] | ["truncate", ..] => {
                    found.writes_rows = true
                }
                ["update", ..] if !["for", "key", "on", "or", "before", "after", "grant"].contains(&window[0]) => {
                    found.writes_rows = true;
                }
                ["execute", next, ..] if !["function", "procedure", "on"].contains(&next) => found.is_dynamic = true,
                _ => {}
            }
        }
        if found.defines {
            self.reads.extend(words_of_queries(&words).map(Into::into));
        }
        found
    }

    fn change_setting(&mut self, name: &str, found: &mut Source) {
        if ["all", "authorization", "characteristics", "time", "schema", "names", "'"].contains(&name) {
            (self.pins, found.changes_other_settings) = (true, true);
        } else {
            self.add_setting(name);
            found.settings.push(name.into());
        }
    }
}

/// The names that follow a query's `FROM`, outside of DDL and of literals, without their schemas.
fn words_of_queries<'a>(words: &[&'a str]) -> impl Iterator<Item = &'a str> {
    let statements = words.split(|word| [";", "begin", "then", "else", "loop"].contains(word));
    let is_ddl = |statement: &&[&str]| {
        let first = statement.iter().find(|word| !["execute", "format", "'"].contains(word));
        first.is_some_and(|word| ["create", "alter", "drop", "grant", "revoke", "comment"].contains(word))
    };
    statements.filter(move |it| !is_ddl(it)).flat_map(|statement| {
        let reads = |pair: &[&str]| (pair[1] == "from" && pair[0] != "delete") || pair[1] == "using";
        let rest = &statement[statement.windows(2).position(reads).unwrap_or(statement.len())..];
        let names = rest.windows(2).skip(1).filter(|pair| pair[0] != "'");
        names.filter_map(|pair| pair[1].rsplit('.').next())
    })
}

/// Quotes count only up to the end of their line, since strings hold code too.
fn without_comments(source: &str) -> String {
    let (mut kept, mut rest, mut is_quoted) = (String::new(), source, false);
    while let Some(first) = rest.chars().next() {
        let comment = [("--", "\n"), ("/*", "*/")].into_iter().find(|(start, _)| !is_quoted && rest.starts_with(start));
        is_quoted = first != '\n' && is_quoted != (first == '\'');
        kept.push(first);
        rest = match comment {
            Some((_, end)) => rest[1..].find(end).map_or("", |at| &rest[1 + at..]),
            None => &rest[first.len_utf8()..],
        };
    }
    kept
}
