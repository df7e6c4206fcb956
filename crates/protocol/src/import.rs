//! Importing a shard's first data from an external server.

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::is_default;

/// The stage of a shard that is, or is becoming, a standby of the external server.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Standby {
    /// The bootstrap member copies the server, unless it finds the shard's own backups.
    Copying,
    /// Every tablet follows the server.
    Following,
    /// Tablets keep following, and each reports when the server has stopped writing.
    CuttingOver,
}

/// How far a tablet has caught up with the external server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ReplicationStatus {
    Detached,
    Behind,
    CaughtUp,
    /// Since the cut-over was asked for, the server has shown that it has nothing more to send.
    Complete,
}

/// The server to import from, as agents are told of it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Upstream {
    /// Without the password, since it goes on command lines.
    pub uri: String,
    #[serde(skip_serializing_if = "is_default")]
    pub password: String,
    /// In PEM.
    #[serde(skip_serializing_if = "is_default")]
    pub authority: Option<String>,
}

impl Upstream {
    /// Reads a URI as libpq does. It may list several hosts, which no URL parser allows.
    pub fn parse(uri: &str, authority: Option<String>) -> Result<Self, &'static str> {
        let rest = ["postgresql://", "postgres://"].iter().find_map(|scheme| uri.trim().strip_prefix(scheme));
        let rest = rest.ok_or("write it as postgresql://user:password@host:5432/database")?;
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (server, database) = address.split_once('/').unwrap_or((address, ""));
        let (login, hosts) = server.rsplit_once('@').unwrap_or(("", server));
        // An unescaped / or ? in the password leaves an @ in these parts, and libpq's error would quote the password.
        let has_stray_at = |parameter: &str| parameter.split('=').next().is_some_and(|name| name.contains('@'));
        if database.contains('@') || query.split('&').any(has_stray_at) {
            return Err("percent-encode the password: / as %2F, and ? as %3F");
        }
        if hosts.is_empty() || database.is_empty() {
            return Err("name the host and the database, as in postgresql://user:password@host:5432/database");
        }

        let (user, mut password) = login.split_once(':').unwrap_or((login, ""));
        // Without these, a server that vanishes holds the import up for hours. Later parameters win.
        let mut parameters = vec!["connect_timeout=10", "keepalives_idle=30", "keepalives_interval=10"];
        for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
            match parameter.strip_prefix("password=") {
                Some(value) => password = value,
                None => parameters.push(parameter),
            }
        }
        Ok(Self {
            uri: format!("postgresql://{}@{hosts}/{database}?{}", user.replace('@', "%40"), parameters.join("&")),
            password: percent_decode_str(password).decode_utf8_lossy().into_owned(),
            authority,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUTS: &str = "connect_timeout=10&keepalives_idle=30&keepalives_interval=10";

    fn parse(uri: &str) -> Result<(String, String), &'static str> {
        Upstream::parse(uri, None).map(|upstream| (upstream.uri.replace(TIMEOUTS, "…"), upstream.password))
    }

    #[test]
    fn the_password_leaves_the_uri_wherever_it_stood() {
        for (given, uri, password) in [
            ("postgres://me:a%2Fb@old/shop\n", "postgresql://me@old/shop?…", "a/b"),
            ("postgresql://me@azure:p@ss:1@old:6432/shop", "postgresql://me%40azure@old:6432/shop?…", "p@ss:1"),
            (
                "postgresql://a:1,[::1]:2/shop?user=me@azure&password=x%26y&sslmode=require",
                "postgresql://@a:1,[::1]:2/shop?…&user=me@azure&sslmode=require",
                "x&y",
            ),
        ] {
            assert_eq!(parse(given), Ok((uri.into(), password.into())));
        }
    }

    #[test]
    fn a_uri_that_would_be_misread_is_refused_with_the_fix() {
        for (given, fix) in [
            ("host=old dbname=shop", "write it as"),
            ("postgres://me:a/b@old/shop", "percent-encode"),
            ("postgres://me:a?b@old/shop", "percent-encode"),
            ("postgres://me:secret@old", "name the host and the database"),
            ("postgres:///shop", "name the host and the database"),
        ] {
            assert!(parse(given).is_err_and(|error| error.contains(fix)), "{given}");
        }
    }
}
