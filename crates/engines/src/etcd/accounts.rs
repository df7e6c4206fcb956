//! etcd's users and roles. Any write to them logs clients out, so each step looks before it changes anything.

use agent::Result;
use agent::driver::Context;
use agent::inputs::Account;
use api::{items, text};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

use super::Etcd;
use super::gateway::{self, LOCAL, Refusal};

/// Changing root's password takes the old one, so the last that worked is kept beside the data that it guards.
pub const LAST_PASSWORD: &str = "root-password";
/// A second superuser, with which the agent puts root's password back when somebody has changed it.
pub const AGENT: &str = "shardwright-agent";
const APP_ROLE: &str = "shardwright-app";
/// Starts the name of an empty role that says what the application's user is called, for when that changes.
const USERNAME_MARK: &str = "shardwright-username:";

/// The accounts that the agent tries, in order.
pub fn superusers(context: &Context) -> Result<Vec<Account>> {
    let accounts = &context.inputs.accounts;
    let last = context.volume.read(LAST_PASSWORD)?.filter(|last| *last != accounts.admin.password);
    let last = last.map(|password| Account { password, ..accounts.admin.clone() });
    Ok([accounts.admin.clone()].into_iter().chain(last).chain([accounts.derived(AGENT)]).collect())
}

impl Etcd {
    pub(super) fn superusers(&self) -> Result<Vec<Account>> {
        superusers(&self.context)
    }

    async fn names(&mut self, path: &str, field: &str, body: serde_json::Value) -> Result<Vec<String>> {
        Ok(items(&self.call(path, body).await?[field]).iter().map(|name| text(name).into()).collect())
    }

    pub(super) async fn set_accounts(&mut self) -> Result {
        let accounts = self.context.inputs.accounts.clone();
        let (mark, roles) = (
            format!("{USERNAME_MARK}{}", accounts.app.username),
            self.names("auth/role/list", "roles", json!({})).await?,
        );
        for role in [APP_ROLE, "root", &mark].into_iter().filter(|role| !roles.iter().any(|other| other == role)) {
            self.call("auth/role/add", json!({"name": role})).await?;
        }
        if items(&self.call("auth/role/get", json!({"role": APP_ROLE})).await?["perm"]).is_empty() {
            let everything =
                json!({"permType": "READWRITE", "key": STANDARD.encode([0]), "range_end": STANDARD.encode([0])});
            self.call("auth/role/grant", json!({"name": APP_ROLE, "perm": everything})).await?;
        }

        let users = self.names("auth/user/list", "users", json!({})).await?;
        for role in roles.iter().filter(|role| **role != mark) {
            let Some(former) = role.strip_prefix(USERNAME_MARK) else { continue };
            if users.iter().any(|user| user == former) {
                self.call("auth/user/delete", json!({"name": former})).await?;
            }
            self.call("auth/role/delete", json!({"role": role})).await?;
        }
        // Root's comes last: changing its password ends the agent's own session.
        for (account, role) in
            [(&accounts.app, APP_ROLE), (&accounts.derived(AGENT), "root"), (&accounts.admin, "root")]
        {
            self.set_user(account, role, users.contains(&account.username)).await?;
        }
        // Authentication is off in a new cluster, and may be off in adopted data.
        if gateway::post(&LOCAL, "auth/role/list", &json!({}), None).await.is_ok() {
            self.call("auth/enable", json!({})).await?;
        }
        (self.session.fell_back, self.application) = (false, None);
        Ok(())
    }

    async fn set_user(&mut self, account: &Account, role: &str, exists: bool) -> Result {
        let (name, login) = (&account.username, json!({"name": account.username, "password": account.password}));
        if !exists {
            self.call("auth/user/add", login.clone()).await?;
        }
        if !self.names("auth/user/get", "roles", json!({"name": name})).await?.iter().any(|held| held == role) {
            self.call("auth/user/grant", json!({"user": name, "role": role})).await?;
        }
        match if exists { gateway::log_in(&LOCAL, account).await.map(drop) } else { Ok(()) } {
            Err(error) if matches!(Refusal::of(&error), Some(Refusal::WrongPassword | Refusal::AuthenticationOff)) => {
                self.call("auth/user/changepw", login).await.map(drop)
            }
            result => result,
        }
    }

    /// Whether the application can still read. A new password ends its sessions, so one is kept open to notice.
    pub(super) async fn accounts_drifted(&mut self) -> Result<bool> {
        let token = match self.application.take() {
            Some(token) => Ok(token),
            None => gateway::log_in(&LOCAL, &self.context.inputs.accounts.app).await,
        };
        let read = json!({"key": STANDARD.encode([0]), "count_only": true, "serializable": true});
        let answer = match token {
            Ok(token) => gateway::post(&LOCAL, "kv/range", &read, Some(self.application.insert(token))).await,
            Err(error) => Err(error),
        };
        // This has the agent log in again if root's password was changed.
        self.call("auth/role/list", json!({})).await?;
        let refused = answer
            .is_err_and(|error| matches!(Refusal::of(&error), Some(Refusal::LoginNeeded | Refusal::WrongPassword)));
        Ok(refused || self.session.fell_back)
    }
}
