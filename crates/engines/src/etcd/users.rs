//! Named users, which the leader makes. Any write to accounts logs clients out, so each step looks first.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use agent::driver::access::{Converge, Failures, note};
use agent::inputs::Account;
use agent::{During, Result};
use api::{items, text};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use protocol::access::{Access, Login, Rights};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::gateway::{self, LOCAL, Refusal, Session};

/// Starts the name of each user's own role, which also marks the user as ours.
const ROLE: &str = "shardwright-user:";
/// Trying a password takes etcd a tenth of a second.
const PASSWORD_INTERVAL: Duration = Duration::from_secs(30);

pub struct Users {
    superusers: Vec<Account>,
    session: Session,
    /// Each user's password, and when it was last seen to work.
    tried: BTreeMap<String, (String, Instant)>,
}

/// A range of keys as the gateway writes it, and what may be done there.
type Permission = (String, String, &'static str);

/// A user's databases are prefixes of keys, with or without a slash in front.
fn permissions(user: &Login) -> BTreeSet<Permission> {
    let kind = if user.rights == Rights::ReadOnly { "READ" } else { "READWRITE" };
    let prefixes = user.databases.iter().flat_map(|name| [name.clone(), format!("/{name}")]);
    // `0` is the character after the slash.
    let ranges = prefixes.map(|prefix| (format!("{prefix}/"), format!("{prefix}0")));
    let everything = user.databases.is_empty().then(|| ("\0".into(), "\0".into()));
    ranges.chain(everything).map(|(key, end)| (STANDARD.encode(key), STANDARD.encode(end), kind)).collect()
}

fn permission(held: &Value) -> Permission {
    // The gateway omits `READ`, which is the default.
    let kind = ["WRITE", "READWRITE"].into_iter().find(|kind| held["permType"] == *kind).unwrap_or("READ");
    (text(&held["key"]).into(), text(&held["range_end"]).into(), kind)
}

impl Converge for Users {
    async fn converge(&mut self, access: &Access) -> Result<Failures> {
        let roles = self.names("auth/role/list", "roles", json!({})).await?;
        let users = self.names("auth/user/list", "users", json!({})).await?;
        for (role, name) in roles.iter().filter_map(|role| Some((role, role.strip_prefix(ROLE)?))) {
            if access.all_users().all(|user| user.name != name) {
                if users.contains(name) {
                    self.call("auth/user/delete", json!({"name": name})).await?;
                }
                self.call("auth/role/delete", json!({"role": role})).await?;
            }
        }
        let mut failures = Failures::new();
        for user in access.all_users() {
            // A user without databases has only what `inRoles` gives it.
            let wanted = if access.users.contains(user) { permissions(user) } else { BTreeSet::new() };
            note(&mut failures, "user", &user.name, self.make(user, wanted, &roles, users.contains(&user.name)).await);
        }
        // If etcd has lost its quorum meanwhile, report that instead of the failures that it caused.
        self.call("auth/role/list", json!({})).await.map(|_| failures)
    }
}

impl Users {
    pub fn new(superusers: Vec<Account>) -> Self {
        Self { superusers, session: Session::default(), tried: BTreeMap::new() }
    }

    async fn call(&mut self, path: &str, body: Value) -> Result<Value> {
        self.session.call(path, &body, || Ok(self.superusers.clone())).await
    }

    async fn names(&mut self, path: &str, field: &str, body: Value) -> Result<BTreeSet<String>> {
        Ok(items(&self.call(path, body).await?[field]).iter().map(|name| text(name).into()).collect())
    }

    async fn make(
        &mut self,
        user: &Login,
        wanted: BTreeSet<Permission>,
        roles: &BTreeSet<String>,
        exists: bool,
    ) -> Result {
        let (name, role) = (&user.name, format!("{ROLE}{}", user.name));
        if !roles.contains(&role) {
            self.call("auth/role/add", json!({"name": role})).await?;
        }
        self.set_permissions(&role, wanted).await?;
        self.set_password(user, exists).await?;
        let held = self.names("auth/user/get", "roles", json!({"name": name})).await?;
        let wanted: BTreeSet<String> = user.roles.iter().cloned().chain([role]).collect();
        for role in held.difference(&wanted) {
            self.call("auth/user/revoke", json!({"name": name, "role": role})).await?;
        }
        let mut result = Ok(());
        for role in wanted.difference(&held) {
            let granted = self.call("auth/user/grant", json!({"user": name, "role": role})).await;
            result = result.and(granted.map(drop).during(&format!("role {role}")));
        }
        result
    }

    async fn set_permissions(&mut self, role: &str, wanted: BTreeSet<Permission>) -> Result {
        let held: BTreeSet<Permission> =
            items(&self.call("auth/role/get", json!({"role": role})).await?["perm"]).iter().map(permission).collect();
        for (key, end, _) in held.difference(&wanted) {
            self.call("auth/role/revoke", json!({"role": role, "key": key, "range_end": end})).await?;
        }
        for (key, end, kind) in wanted.difference(&held) {
            let permission = json!({"permType": kind, "key": key, "range_end": end});
            self.call("auth/role/grant", json!({"name": role, "perm": permission})).await?;
        }
        Ok(())
    }

    async fn set_password(&mut self, user: &Login, exists: bool) -> Result {
        let is_fresh =
            |(password, at): &(String, Instant)| *password == user.password && at.elapsed() < PASSWORD_INTERVAL;
        if exists && self.tried.get(&user.name).is_some_and(is_fresh) {
            return Ok(());
        }
        let login = json!({"name": user.name, "password": user.password});
        let account = Account { username: user.name.clone(), password: user.password.clone() };
        if !exists {
            self.call("auth/user/add", login).await?;
        } else if let Err(error) = gateway::log_in(&LOCAL, &account).await {
            if Refusal::of(&error) != Some(Refusal::WrongPassword) {
                return Err(error);
            }
            self.call("auth/user/changepw", login).await?;
        }
        self.tried.insert(account.username, (account.password, Instant::now()));
        Ok(())
    }
}
