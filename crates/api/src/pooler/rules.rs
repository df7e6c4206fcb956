//! A shard's host rules, for the pooler: the server sees only the pooler's address, and not the client's.
//!
//! PgBouncer reads less of the format than PostgreSQL does, and skips a line that it cannot read, even one that rejects.
//! So it gets only the plainest form: one user to a line, and names in quotes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::access::host_rule::HostRule;

const EVERYBODY: &str = "host all all all scram-sha-256";

#[derive(Debug)]
pub struct Rule {
    /// Unset for a rule that no client of PgBouncer's can match.
    kind: Option<&'static str>,
    databases: Vec<String>,
    users: Vec<String>,
    networks: Vec<String>,
    admits: bool,
    /// The method, if the pooler cannot do as the server would.
    foreign_method: Option<String>,
}

impl Rule {
    /// The error names what the pooler cannot enforce.
    pub fn parse(line: &str) -> Result<Self, String> {
        let rule = HostRule::parse(line).ok_or("a rule that is cut short")?;
        let checks_password = ["scram-sha-256", "md5", "password"].contains(&rule.method.as_str());
        let is_native = rule.rejects() || (checks_password && rule.options.is_empty());
        Ok(Self {
            kind: match rule.kind.as_str() {
                "host" | "hostnogssenc" => Some("host"),
                "hostssl" => Some("hostssl"),
                "hostnossl" => Some("hostnossl"),
                _ => None,
            },
            databases: names(&rule.databases)?,
            users: names(&rule.users)?,
            networks: networks(&rule.address).ok_or_else(|| format!("the address {}", rule.address))?,
            // The pooler can check only a password, and asks for one even where the server would not.
            admits: (checks_password || rule.method == "trust") && rule.options.is_empty(),
            foreign_method: (!is_native).then(|| [vec![rule.method], rule.options].concat().join(" ")),
        })
    }

    /// A rule's method may be one that only the server has, if the rule is for none of the pooler's own `users`.
    pub fn check(line: &str, users: &[&str]) -> Result<(), String> {
        let rule = Self::parse(line)?;
        let is_for_clients = rule.kind.is_some()
            && rule.databases.iter().any(|name| name != "replication")
            && rule.users.iter().any(|name| name == "all" || users.contains(&name.as_str()));
        // Options may hold a password.
        let method = rule.foreign_method.as_deref().filter(|_| is_for_clients).and_then(|it| it.split('=').next());
        method.map_or(Ok(()), |method| Err(format!("the method {method}")))
    }

    fn is_for(&self, address: &str) -> bool {
        self.networks.iter().any(|network| {
            let own = network.split_once('/').and_then(|(_, bits)| networks(&format!("{address}/{bits}")));
            own.is_some_and(|own| own.contains(network))
        })
    }

    /// Those of `own` that the rule is about, as PgBouncer wants them. `None` for `own` means every database.
    fn databases_of(&self, user: &str, own: Option<&[String]>) -> Option<String> {
        let is_for_all = self.databases.iter().any(|name| name == "all");
        let named = self.databases.iter().filter(|name| *name != "replication");
        let named = named.map(|name| if name == "sameuser" { user } else { name });
        let names: Vec<&str> = match own {
            None if is_for_all => return Some("all".into()),
            Some(own) if is_for_all => own.iter().map(String::as_str).collect(),
            _ => named.filter(|name| own.is_none_or(|own| own.iter().any(|other| other == name))).collect(),
        };
        (!names.is_empty()).then(|| names.into_iter().map(quote).collect::<Vec<_>>().join(","))
    }
}

/// One user's lines. Whoever matches none is refused. `hba` has passed validation.
pub fn lines(hba: &[String], user: &str, databases: Option<&[String]>) -> Vec<String> {
    lines_with("scram-sha-256", hba, user, databases)
}

/// The same for a user of whose password the pooler has only a hash. Given `md5`, PgBouncer goes by the kind of hash.
pub fn lines_for_verifier(hba: &[String], user: &str) -> Vec<String> {
    lines_with("md5", hba, user, None)
}

fn lines_with(method: &str, hba: &[String], user: &str, databases: Option<&[String]>) -> Vec<String> {
    let texts = hba.iter().map(String::as_str).chain(hba.is_empty().then_some(EVERYBODY));
    let mut lines = Vec::new();
    for rule in texts.map_while(|text| Rule::parse(text).ok()) {
        let is_for_user = rule.users.iter().any(|name| name == "all" || name == user);
        if is_for_user && let Some((kind, databases)) = rule.kind.zip(rule.databases_of(user, databases)) {
            let (user, method) = (quote(user), if rule.admits { method } else { "reject" });
            lines.extend(rule.networks.iter().map(|network| format!("{kind} {databases} {user} {network} {method}")));
        }
    }
    lines
}

/// The server applies the rules a second time, to the pooler's own address.
pub fn admit_anybody_from(hba: &[String], address: &str) -> bool {
    hba.is_empty()
        || hba.iter().filter_map(|line| Rule::parse(line).ok()).any(|rule| rule.admits && rule.is_for(address))
}

/// Whether a client may log in with a password. A rule that cannot be read rejects whoever gets as far.
pub fn admit(hba: &[String], user: &str, database: &str, address: IpAddr, has_tls: bool) -> bool {
    let applies = |rule: &Rule| {
        let is_named = |name: &String| {
            name == "all" || (name == "sameuser" && database == user) || (name == database && name != "replication")
        };
        [Some("host"), Some(if has_tls { "hostssl" } else { "hostnossl" })].contains(&rule.kind)
            && rule.users.iter().any(|name| name == "all" || name == user)
            && rule.databases.iter().any(is_named)
            && rule.is_for(&address.to_string())
    };
    hba.is_empty() || hba.iter().map_while(|line| Rule::parse(line).ok()).find(applies).is_some_and(|rule| rule.admits)
}

/// As PgBouncer's files have it.
pub fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\""))
}

fn names(list: &str) -> Result<Vec<String>, String> {
    let is_special = |name: &&str| {
        name.is_empty()
            || name.starts_with(['+', '@', '/'])
            || name.contains('"')
            || ["samerole", "samegroup"].contains(name)
    };
    match list.split(',').find(is_special) {
        Some(_) => Err(format!("the names {list}")),
        None => Ok(list.split(',').map(Into::into).collect()),
    }
}

/// PgBouncer never matches a network that has bits beyond its mask, so those are cleared.
fn networks(address: &str) -> Option<Vec<String>> {
    if address == "all" {
        return Some(vec!["0.0.0.0/0".into(), "::/0".into()]);
    }
    let (address, bits) = address.split_once('/')?;
    let bits: u32 = bits.parse().ok()?;
    let network: IpAddr = match address.parse().ok()? {
        IpAddr::V4(address) => {
            Ipv4Addr::from(address.to_bits() & u32::MAX.unbounded_shl(32u32.checked_sub(bits)?)).into()
        }
        IpAddr::V6(address) => {
            Ipv6Addr::from(address.to_bits() & u128::MAX.unbounded_shl(128u32.checked_sub(bits)?)).into()
        }
    };
    Some(vec![format!("{network}/{bits}")])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_gets_the_rules_that_name_it_and_only_for_its_own_databases() {
        let hba = [
            "host all web 10.1.2.3/16 reject",
            "hostssl shop,other all 10.0.0.0/8 md5",
            "host replication all all trust",
            "host all analyst ::1/0 ldap ldapserver=a",
        ];
        let (hba, own) = (hba.map(String::from), ["shop".to_owned()]);
        assert_eq!(
            lines(&hba, "web", Some(&own)),
            [r#"host "shop" "web" 10.1.0.0/16 reject"#, r#"hostssl "shop" "web" 10.0.0.0/8 scram-sha-256"#]
        );
        assert_eq!(
            lines(&hba, "analyst", None),
            [r#"hostssl "shop","other" "analyst" 10.0.0.0/8 scram-sha-256"#, r#"host all "analyst" ::/0 reject"#]
        );
    }

    #[test]
    fn a_pooler_outside_every_admitted_network_is_noticed() {
        let hba = ["host all all all reject", "host all all 10.1.0.0/16 md5"].map(String::from);
        assert_eq!(["10.1.2.3", "10.2.0.1", "::1"].map(|it| admit_anybody_from(&hba, it)), [true, false, false]);
    }

    #[test]
    fn a_rule_that_the_pooler_would_skip_is_refused() {
        for rule in ["all +staff all", "@file all all", "all all samenet", "all all db.example.com", "all all ::/129"] {
            assert!(Rule::parse(&format!("host {rule} reject")).is_err(), "{rule}");
        }
    }
}
