//! The settings, passwords and certificates that the kubelet mounts, and keeps up to date.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use api::pod_settings::Settings;
use protocol::access::{ACCESS_KEY, Access};
use protocol::digest;
use protocol::pod_layout::{CREDENTIALS_DIRECTORY, SETTINGS_DIRECTORY};

use crate::{During, Error, Result};

#[derive(Clone, PartialEq)]
pub struct Account {
    pub username: String,
    pub password: String,
}

#[derive(Clone, PartialEq)]
pub struct Accounts {
    pub admin: Account,
    pub app: Account,
}

impl Accounts {
    /// An internal account. Every tablet derives the same password from the admin's, which it does not reveal.
    pub fn derived(&self, username: &str) -> Account {
        let password = protocol::router::derived_password(username, &self.admin.password);
        Account { username: username.into(), password }
    }

    /// Authorises copying another tablet's data. It derives from the superuser's password, which opens that anyway.
    pub fn peer_token(&self) -> String {
        format!("Bearer {}", self.derived("shardwright-copy").password)
    }
}

#[derive(Clone)]
pub struct Inputs {
    pub settings: Settings,
    /// Digest of the settings as the operator wrote them.
    pub digest: String,
    pub accounts: Accounts,
    pub access: Arc<Access>,
}

impl Inputs {
    pub fn read() -> Result<Self> {
        let read = |path: &Path| fs::read_to_string(path).during(&format!("reading {}", path.display()));
        // The kubelet swaps this link, so following it once gives files that belong together.
        let credentials =
            fs::canonicalize(Path::new(CREDENTIALS_DIRECTORY).join("..data")).during("finding the credentials")?;
        let account = |name: &str| -> Result<Account> {
            Ok(Account {
                username: read(&credentials.join(name).join("username"))?,
                password: read(&credentials.join(name).join("password"))?,
            })
        };
        let text = read(&Path::new(SETTINGS_DIRECTORY).join("settings.json"))?;
        Ok(Self {
            settings: serde_json::from_str(&text).during("reading the settings")?,
            // The error could quote a password.
            access: Arc::new(
                serde_json::from_str(&read(&credentials.join(ACCESS_KEY))?)
                    .map_err(|_| Error::Failed(format!("{ACCESS_KEY} is damaged")))?,
            ),
            digest: digest(&text),
            accounts: Accounts { admin: account("admin")?, app: account("app")? },
        })
    }

    /// Engines sometimes quote what they were given.
    pub fn redact(&self, message: &str) -> String {
        let passwords = [&self.accounts.admin.password, &self.accounts.app.password]
            .into_iter()
            .chain(self.access.all_users().map(|user| &user.password))
            .chain(self.access.import_from.iter().map(|upstream| &upstream.password))
            .filter(|password| !password.is_empty());
        passwords.fold(message.to_owned(), |message, password| message.replace(password, "[redacted]"))
    }
}
