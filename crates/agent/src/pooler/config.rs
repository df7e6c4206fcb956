//! PgBouncer's files.

use std::collections::BTreeMap;
use std::fmt::Write;

use api::access::is_password_hash;
use api::pooler::USUAL_POOL_SIZE;
use api::pooler::rules::{lines_for_verifier, quote};
use protocol::pod_layout::RUN_DIRECTORY;
use protocol::pooler::{PORT, PoolMode, PoolerConfig, Verifiers};

use crate::tls::Files;

pub const USERS_FILE: &str = "users.txt";
pub const RULES_FILE: &str = "hba.conf";
/// From this version, PgBouncer can forward a cancel request to the pooler that has the query.
pub const FORWARDS_CANCELS_SINCE: [u32; 2] = [1, 19];
/// From this version, PgBouncer tracks prepared statements across server connections.
const PREPARES_SINCE: [u32; 2] = [1, 21];

/// The logins that only the server knows. A name that could end a line is left out, and so is the console's user.
fn undeclared<'a>(
    pooler_config: &PoolerConfig,
    verifiers: &'a Verifiers,
) -> impl Iterator<Item = (&'a String, &'a String)> {
    verifiers.iter().filter(|(user, verifier)| {
        let is_plain = !user.contains(char::is_control) && !verifier.contains(char::is_control);
        is_plain && is_password_hash(verifier) && *user != "pgbouncer" && !pooler_config.passwords.contains_key(*user)
    })
}

pub fn users(pooler_config: &PoolerConfig, verifiers: &Verifiers) -> String {
    let all = pooler_config.passwords.iter().chain(undeclared(pooler_config, verifiers));
    all.map(|(user, password)| format!("{} {}\n", quote(user), quote(password))).collect()
}

pub fn rules(pooler_config: &PoolerConfig, verifiers: &Verifiers) -> String {
    let further =
        undeclared(pooler_config, verifiers).flat_map(|(user, _)| lines_for_verifier(&pooler_config.hba, user));
    pooler_config.rules.iter().cloned().chain(further).map(|line| line + "\n").collect()
}

/// PgBouncer counts its peers from 1.
fn peer_id(pod: &str) -> Option<u16> {
    pod.rsplit('-').next()?.parse::<u16>().ok()?.checked_add(1)
}

/// Without a `leader`, databases point at a missing socket, so clients wait instead of getting "no such database".
pub fn serving(pooler_config: &PoolerConfig, version: [u32; 2], pod: &str, leader: Option<&str>) -> String {
    let mut ours = vec![
        ("listen_addr", "*".into()),
        ("listen_port", PORT.to_string()),
        ("unix_socket_dir", RUN_DIRECTORY.into()),
        ("auth_type", "hba".into()),
        ("auth_file", format!("{RUN_DIRECTORY}/{USERS_FILE}")),
        ("auth_hba_file", format!("{RUN_DIRECTORY}/{RULES_FILE}")),
        // After a failed login PgBouncer refuses new queries until one succeeds, so it has to try again soon.
        ("server_login_retry", "0.05".into()),
    ];
    ours.extend(tls(pooler_config));
    let nowhere = format!("{RUN_DIRECTORY}/no-leader");
    let mut file = format!("[databases]\n* = host={} port={PORT}\n", leader.unwrap_or(&nowhere));
    if let Some(own_id) = peer_id(pod).filter(|_| version >= FORWARDS_CANCELS_SINCE) {
        ours.push(("peer_id", own_id.to_string()));
        file += "[peers]\n";
        for (id, address) in pooler_config.peers.iter().filter_map(|(pod, address)| Some((peer_id(pod)?, address))) {
            let _ = writeln!(file, "{id} = host={address} port={PORT} pool_size={USUAL_POOL_SIZE}");
        }
    }
    file + &section(pooler_config, version, ours)
}

/// For a second PgBouncer, which only shows whether it takes the settings.
pub fn config_check(pooler_config: &PoolerConfig, version: [u32; 2], port: u16) -> String {
    let ours = vec![
        ("listen_port", port.to_string()),
        ("unix_socket_dir", RUN_DIRECTORY.into()),
        ("auth_type", "scram-sha-256".into()),
    ];
    section(pooler_config, version, ours.into_iter().chain(tls(pooler_config)).collect())
}

fn tls(pooler_config: &PoolerConfig) -> Vec<(&'static str, String)> {
    let stage = pooler_config.stage;
    let clients = if !stage.accepts_tls() {
        "disable"
    } else if stage.accepts_plain_clients() {
        "allow"
    } else {
        "require"
    };
    // PgBouncer dials an IP address, so it cannot verify the name. The agent does that, and pauses it on a mismatch.
    let servers = if stage.dials_tls() { "verify-ca" } else { "prefer" };
    let mut settings = vec![("client_tls_sslmode", clients.into()), ("server_tls_sslmode", servers.into())];
    if pooler_config.certificates.is_some() {
        let Files { certificate, key, authorities } = Files::paths();
        settings.extend([
            ("client_tls_cert_file", certificate),
            ("client_tls_key_file", key),
            // Without a CA file, PgBouncer does not start in an image that has no system certificates.
            ("client_tls_ca_file", authorities.clone()),
            ("server_tls_ca_file", authorities),
        ]);
    }
    settings
}

/// The user's settings over our defaults.
pub fn settings(pooler_config: &PoolerConfig, version: [u32; 2]) -> BTreeMap<&str, &str> {
    let mode = match pooler_config.mode {
        PoolMode::Transaction => "transaction",
        PoolMode::Session => "session",
    };
    let mut settings = BTreeMap::from([
        ("pool_mode", mode),
        ("max_client_conn", "1000"),
        // The JDBC driver sends this parameter.
        ("ignore_startup_parameters", "extra_float_digits"),
        ("log_connections", "0"),
        ("log_disconnections", "0"),
        // Ends what is left of the connections to a lost node, in milliseconds.
        ("tcp_user_timeout", "30000"),
        // Otherwise a client would inherit the last one's settings, temporary tables, locks and prepared statements.
        ("server_reset_query_always", "1"),
        // PgBouncer's own defaults, to go back to after connections were reclaimed.
        ("server_lifetime", "3600"),
        ("server_idle_timeout", "600"),
    ]);
    if version >= PREPARES_SINCE {
        settings.insert("max_prepared_statements", "200");
    }
    settings.extend(pooler_config.config.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    // This version does not notice that a reset drops its prepared statements, so it must not reuse connections.
    if version == PREPARES_SINCE && settings.get("server_reset_query_always") != Some(&"0") {
        settings.insert("server_lifetime", "0");
    }
    settings
}

fn section(pooler_config: &PoolerConfig, version: [u32; 2], ours: Vec<(&str, String)>) -> String {
    let mut file = "[pgbouncer]\n".to_owned();
    for (name, value) in
        settings(pooler_config, version).into_iter().chain(ours.iter().map(|(name, it)| (*name, it.as_str())))
    {
        let _ = writeln!(file, "{name} = {value}");
    }
    file
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_password_nor_a_roles_name_can_add_a_user() {
        let pooler_config =
            PoolerConfig { passwords: [("web".into(), r#"a" "b"#.into())].into(), ..PoolerConfig::default() };
        let hash = format!("md5{:032}", 0);
        let verifiers = [("x\"\n\"postgres".into(), hash.clone()), ("web".into(), hash), ("y".into(), "plain".into())];
        assert_eq!(users(&pooler_config, &verifiers.into()), "\"web\" \"a\"\" \"\"b\"\n");
    }

    #[test]
    fn prepared_statements_are_on_where_pgbouncer_has_them() {
        let has_them = |version| {
            serving(&PoolerConfig::default(), version, "db-pooler-0", None).contains("max_prepared_statements")
        };
        assert_eq!([[1, 18], [1, 21], [2, 0]].map(has_them), [false, true, true]);
    }
}
