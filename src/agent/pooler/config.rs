//! PgBouncer's files.

use std::fmt::Write;

use crate::{
    agent::tls::Files,
    api::{
        pod_layout::RUN_DIRECTORY,
        pooler::{
            PoolMode,
            orders::{Orders, PORT},
            rules::quote,
        },
    },
};

pub const USERS_FILE: &str = "users.txt";
pub const RULES_FILE: &str = "hba.conf";
/// From here on PgBouncer can follow prepared statements from one server connection to the next.
const PREPARES_SINCE: [u32; 2] = [1, 21];

pub fn users(orders: &Orders) -> String {
    orders.passwords.iter().map(|(user, password)| format!("{} {}\n", quote(user), quote(password))).collect()
}

pub fn rules(orders: &Orders) -> String {
    orders.rules.iter().map(|line| format!("{line}\n")).collect()
}

/// With `leader` unset, databases lead nowhere, and clients wait rather than hear that there are none.
pub fn serving(orders: &Orders, version: [u32; 2], leader: Option<&str>) -> String {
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
    ours.extend(tls(orders));
    let nowhere = format!("{RUN_DIRECTORY}/no-leader");
    format!("[databases]\n* = host={} port={PORT}\n{}", leader.unwrap_or(&nowhere), settings(orders, version, ours))
}

/// For a second PgBouncer, which only shows whether it takes the settings.
pub fn trial(orders: &Orders, version: [u32; 2], port: u16) -> String {
    let ours = vec![
        ("listen_port", port.to_string()),
        ("unix_socket_dir", RUN_DIRECTORY.into()),
        ("auth_type", "scram-sha-256".into()),
    ];
    settings(orders, version, ours.into_iter().chain(tls(orders)).collect())
}

fn tls(orders: &Orders) -> Vec<(&'static str, String)> {
    let stage = orders.stage;
    let clients = if !stage.accepts_tls() {
        "disable"
    } else if stage.accepts_plain_clients() {
        "allow"
    } else {
        "require"
    };
    // It dials an address, so it cannot check the name. The agent has checked whose address that is.
    let servers = if stage.dials_tls() { "verify-ca" } else { "prefer" };
    let mut settings = vec![("client_tls_sslmode", clients.into()), ("server_tls_sslmode", servers.into())];
    if orders.certificates.is_some() {
        let Files { certificate, key, authorities } = Files::paths();
        settings.extend([
            ("client_tls_cert_file", certificate),
            ("client_tls_key_file", key),
            // Without one, PgBouncer does not start in an image that lacks the system's.
            ("client_tls_ca_file", authorities.clone()),
            ("server_tls_ca_file", authorities),
        ]);
    }
    settings
}

fn settings(orders: &Orders, version: [u32; 2], ours: Vec<(&str, String)>) -> String {
    let mode = match orders.mode {
        PoolMode::Transaction => "transaction",
        PoolMode::Session => "session",
    };
    let mut defaults = vec![
        ("pool_mode", mode),
        ("max_client_conn", "1000"),
        // Java's driver sends it.
        ("ignore_startup_parameters", "extra_float_digits"),
        ("log_connections", "0"),
        ("log_disconnections", "0"),
        // Ends what is left of the connections to a lost node, in milliseconds.
        ("tcp_user_timeout", "30000"),
    ];
    if version >= PREPARES_SINCE {
        defaults.push(("max_prepared_statements", "200"));
    }
    defaults.retain(|(name, _)| !orders.config.contains_key(*name));
    let users = orders.config.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let mut file = "[pgbouncer]\n".to_owned();
    for (name, value) in defaults.into_iter().chain(users).chain(ours.iter().map(|(name, it)| (*name, it.as_str()))) {
        let _ = writeln!(file, "{name} = {value}");
    }
    file
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_cannot_add_a_user() {
        let orders = Orders { passwords: [("web".into(), r#"a" "b"#.into())].into(), ..Orders::default() };
        assert_eq!(users(&orders), "\"web\" \"a\"\" \"\"b\"\n");
    }

    #[test]
    fn prepared_statements_are_on_where_pgbouncer_has_them() {
        let has_them = |version| serving(&Orders::default(), version, None).contains("max_prepared_statements");
        assert_eq!([[1, 18], [1, 21], [2, 0]].map(has_them), [false, true, true]);
    }
}
