//! What can be seen to be wrong with a group's access without asking its engine.

use protocol::access::{Database, Rights, TlsMode};
use rustls::pki_types::ServerName;

use super::Tablets;
use crate::access::{Tls, User};
use crate::engine::{Description, Feature, built_in};
use crate::names;
use crate::validate::{Invalid, Path};

impl Tablets {
    pub fn validate_access(&self, path: &Path, engine: &Description) -> Result<(), Invalid> {
        let name = &self.engine;
        for (field, is_set) in [("users", !self.users.is_empty()), ("databases", !self.databases.is_empty())] {
            let fix = "only the built-in engines manage these; remove this field, and make them in a job";
            path.field(field).require(!is_set || engine.has(Feature::Users), fix)?;
        }
        path.field("hba").require(
            self.hba.is_empty() || engine.has(Feature::HostRules),
            format!("{name} does not support host rules; remove this field"),
        )?;
        self.tls.iter().try_for_each(|tls| self.validate_tls(tls, &path.field("tls"), engine))?;
        self.service.validate(&path.field("service"))?;

        let secrets: Vec<String> = self.users.iter().map(|user| names::user("", &user.name)).collect();
        for (index, user) in self.users.iter().enumerate() {
            let path = path.field("users").index(index);
            let fix = "another user has this name, or one that differs only in case or punctuation; choose another";
            path.field("name").require(!secrets[..index].contains(&secrets[index]), fix)?;
            self.validate_user(user, &path, engine)?;
        }
        path.field("databases").require_unique(self.databases.iter().map(|database| database.name.as_str()))?;
        for (index, database) in self.databases.iter().enumerate() {
            self.validate_database(database, &path.field("databases").index(index))?;
        }
        self.validate_host_rules(&path.field("hba"))
    }

    /// A setting with which the user has set up TLS by hand.
    pub(super) fn own_tls_setting(&self) -> Option<&String> {
        let pools = self.pools.iter().flat_map(|pool| pool.config.keys());
        let ours = built_in(&self.engine).tls.settings;
        self.config.keys().chain(pools).find(|setting| ours.iter().any(|name| name.eq_ignore_ascii_case(setting)))
    }

    fn validate_tls(&self, tls: &Tls, path: &Path, engine: &Description) -> Result<(), Invalid> {
        if tls.mode != TlsMode::Off
            && let Some(setting) = self.own_tls_setting()
        {
            return Err(path.invalid(format!("config sets up TLS too, with {setting}; remove one of the two")));
        }
        let can_require = engine.tls.verification.is_some();
        let fix = "the Engine has no tlsUri, which says that it uses the certificates; add that, or use Optional";
        path.field("mode").require(tls.mode != TlsMode::Required || can_require, fix)?;
        tls.dns_names.iter().enumerate().try_for_each(|(index, name)| {
            let is_name = ServerName::try_from(name.strip_prefix("*.").unwrap_or(name)).is_ok();
            path.field("dnsNames").index(index).require(is_name, "give a host name or an address, without a port")
        })
    }

    fn validate_user(&self, user: &User, path: &Path, engine: &Description) -> Result<(), Invalid> {
        let name = user.name.as_str();
        let is_reserved = name == engine.admin_user
            || ["public", "none"].contains(&name)
            || ["pg_", "shardwright"].iter().any(|prefix| name.starts_with(prefix));
        path.field("name").require(!is_reserved, format!("{name} is reserved; choose another name"))?;
        path.field("name").require(name.contains(|c: char| c.is_ascii_alphanumeric()), "use a letter or a digit")?;
        for (index, database) in user.databases.iter().flatten().enumerate() {
            let is_known = *database == self.database || self.databases.iter().any(|listed| listed.name == *database);
            let fix = format!("{database} is not in the group's databases; correct the name, or add it there");
            path.field("databases").index(index).require(is_known, fix)?;
        }
        path.field("inRoles").require(
            user.in_roles.is_empty() || engine.has(Feature::Roles),
            format!("{} has no roles; remove this field", self.engine),
        )
    }

    fn validate_database(&self, database: &Database, path: &Path) -> Result<(), Invalid> {
        let fix = format!("{} does not support extensions; remove this field", self.engine);
        path.field("extensions")
            .require(database.extensions.is_empty() || self.engine_has(Feature::Extensions), fix)?;
        let Some(owner) = &database.owner else { return Ok(()) };
        let path = path.field("owner");
        path.require(database.name != self.database, "this is the application's database; remove this field")?;
        match self.users.iter().find(|user| user.name == *owner) {
            Some(user) => {
                path.require(user.access == Rights::ReadWrite, format!("{owner} is ReadOnly; choose another"))
            }
            None => Err(path.invalid(format!("{owner} is not in users; add it there"))),
        }
    }
}

impl Tablets {
    /// The mode that the spec states. Only that changes the pods which depend on the group.
    pub fn stated_tls(&self) -> TlsMode {
        self.tls.as_ref().map_or(TlsMode::Off, |tls| tls.mode)
    }

    /// The mode of a shard that was made with TLS as its default.
    pub fn tls_when_new(&self, engine: &Description) -> TlsMode {
        // An Engine without `reload` would restart for each renewed certificate.
        let has_tls = engine.tls.verification.is_some() && engine.has(Feature::LiveSettings);
        match &self.tls {
            Some(tls) => tls.mode,
            None if has_tls && self.own_tls_setting().is_none() => TlsMode::Optional,
            None => TlsMode::Off,
        }
    }

    /// Whether the spec has anything for the agents' `access.json`.
    pub fn states_access(&self) -> bool {
        self.stated_tls() != TlsMode::Off
            || !(self.users.is_empty() && self.databases.is_empty() && self.hba.is_empty())
    }

    /// The databases that are named for a user, those that it owns first.
    pub fn databases_of(&self, user: &User) -> Vec<String> {
        let owned = self.databases.iter().filter(|database| database.owner.as_ref() == Some(&user.name));
        let mut names: Vec<String> = owned.map(|database| database.name.clone()).collect();
        let listed: Vec<String> =
            user.databases.iter().flatten().filter(|name| !names.contains(name)).cloned().collect();
        names.extend(listed);
        names
    }
}
