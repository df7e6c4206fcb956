//! Refuses the host rules that the server would load to no avail.

use protocol::access::TlsMode;

use super::Tablets;
use crate::access::host_rule::HostRule;
use crate::validate::{Invalid, Path};

impl Tablets {
    pub(super) fn validate_host_rules(&self, path: &Path) -> Result<(), Invalid> {
        let mut rules = Vec::new();
        for (index, line) in self.hba.iter().map(|line| line.trim()).enumerate() {
            let path = path.index(index);
            let is_one_line = !line.contains(|c: char| c.is_control() && c != '\t') && !line.ends_with('\\');
            path.require(is_one_line, "write each rule on one line")?;
            let usage = "write host, hostssl or hostnossl, and then database, user, address and method";
            let rule = HostRule::parse(line).ok_or_else(|| path.invalid(usage))?;
            self.why_futile(&rule).map_or(Ok(()), |why| Err(path.invalid(why)))?;
            rules.push(rule);
        }
        // CloudNativePG adds a last rule that admits everybody, so its users write only the exceptions.
        let is_for_everybody = |rule: &HostRule| rule.kind == "host" && rule.users == "all" && rule.address == "all";
        let is_meant = |rule: &HostRule| !rule.rejects() || is_for_everybody(rule);
        let fix = "these rules admit nobody, since they replace the one that admits everybody with a password; \
                   end them with \"host all all all scram-sha-256\"";
        path.require(rules.is_empty() || rules.iter().any(is_meant), fix)
    }

    /// Why a rule could not do here what its author means.
    fn why_futile(&self, rule: &HostRule) -> Option<String> {
        let lacks = |setting: &str| !self.config.keys().any(|name| name.eq_ignore_ascii_case(setting));
        let mode = self.tls.as_ref().map(|tls| tls.mode).filter(|_| self.own_tls_setting().is_none());
        let why = if rule.address.contains("${") {
            return Some(format!(
                "{} is not expanded; write a network, and select pods in a NetworkPolicy",
                rule.address
            ));
        } else if rule.rejects() {
            return None;
        } else if (rule.method == "cert" || rule.has_option("clientcert")) && lacks("ssl_ca_file") {
            "clients' certificates need their authority; mount it, and name it in config.ssl_ca_file"
        } else if rule.has_option("map") {
            "map needs pg_ident.conf, which cannot be set; remove this option, and name roles as their logins are named"
        } else if (rule.kind == "hostgssenc" || rule.method == "gss") && lacks("krb_server_keyfile") {
            "GSSAPI needs a keytab; mount it, and name it in config.krb_server_keyfile"
        } else if rule.kind == "hostnossl" && mode == Some(TlsMode::Required) {
            "tls.mode is Required, so hostnossl admits nobody; use host or hostssl"
        } else if rule.kind == "hostssl" && mode == Some(TlsMode::Off) {
            "tls.mode is Off, so hostssl admits nobody; use host"
        } else {
            return None;
        };
        Some(why.into())
    }
}
