//! A shard's two accounts.

use super::Planner;
use crate::{
    api::{
        cluster::Encoding,
        names,
        object::{Kind, Object},
        status::{Component, State},
    },
    plan::secrets::{self, Unavailable},
    render,
};

pub const NAME: &str = "credentials";
const APPLICATION_USER: &str = "app";
const PASSWORD_BYTES: usize = 24;

impl Planner<'_, '_> {
    pub(super) fn ensure_credentials(&mut self) -> Component {
        let (admin, application) = (self.ensure_admin(), self.ensure_application());
        let secrets = format!(
            "kept in Secrets {} and {}",
            names::credentials(self.owner.name()),
            names::admin(self.owner.name())
        );
        match admin
            .and_then(|admin| Ok(application? && admin))
            .and_then(|stored| self.check_init_script().map(|()| stored))
        {
            Ok(stored) => Component::new(NAME, if stored { State::Ready } else { State::Pending }, "Stored", secrets),
            Err(unavailable) => unavailable.component(NAME),
        }
    }

    fn ensure_admin(&mut self) -> Result<bool, Unavailable> {
        let name = names::admin(self.owner.name());
        let password = self.stored_password(&name)?;
        Ok(self.store(&name, &self.engine.admin_user, &password))
    }

    fn ensure_application(&mut self) -> Result<bool, Unavailable> {
        let name = names::credentials(self.owner.name());
        let Some(own) = &self.spec.tablets.credentials else {
            let password = self.stored_password(&name)?;
            let username = self.pass.get(Kind::Secret, &name).and_then(|secret| secret.secret("username"));
            return Ok(self.store(&name, username.as_deref().unwrap_or(APPLICATION_USER), &password));
        };
        let field = "spec.credentials.secretName";
        let secret = secrets::named(self.pass, field, &own.secret_name, &["username", "password"])?;
        let unfit =
            |fix: &str| Unavailable::failed("SecretUnusable", format!("{field}: in Secret {}, {fix}", own.secret_name));
        let [username, password] =
            ["username", "password"].map(|key| secret.secret(key).filter(|value| !value.contains(char::is_control)));
        let (username, password) = username
            .zip(password)
            .ok_or_else(|| unfit("a value is not plain text on one line; remove any trailing newline"))?;
        if username == self.engine.admin_user || username.len() > 63 || username.contains([' ', ':']) {
            return Err(unfit(&format!(
                "choose a username of up to 63 bytes, without spaces or colons, other than {}",
                self.engine.admin_user
            )));
        }
        if own.secret_name == name {
            // It stays the user's, and gains the keys that dependents read.
            self.pass.patch(secret, self.account(&username, &password));
            return Ok(true);
        }
        Ok(self.store(&name, &username, &password))
    }

    /// The password in one of our Secrets. One is generated only while there is no data that another could guard.
    fn stored_password(&mut self, name: &str) -> Result<String, Unavailable> {
        match self.pass.get(Kind::Secret, name).and_then(|secret| secret.secret("password")) {
            Some(password) => Ok(password),
            None if self.record.is_founding() => secrets::generate(self.pass, PASSWORD_BYTES, Encoding::Base64Url),
            None => Err(Unavailable::failed(
                "CredentialsLost",
                format!(
                    "the password in Secret {name} is gone and the data exists; restore the Secret, or create it with the key password to set a new one"
                ),
            )),
        }
    }

    fn account(&self, username: &str, password: &str) -> serde_json::Value {
        let host = names::host(&names::leader_service(self.owner.name()), &self.owner.namespace);
        render::secret::account(self.engine, &host, &self.spec.tablets.database, username, password)
    }

    /// Whether the Secret already exists.
    fn store(&mut self, name: &str, username: &str, password: &str) -> bool {
        let secret = self.owner.kept(Kind::Secret, name, self.retention(), self.account(username, password));
        // A Secret restored by hand carries no marks. Before there is data, an unmarked one is a stranger's.
        match self
            .pass
            .get(Kind::Secret, name)
            .filter(|restored| restored.owner().is_none() && !self.record.is_founding())
        {
            Some(restored) => self.adopt(restored, &secret),
            None => self.pass.keep(secret, &["data"]).is_some(),
        }
    }

    fn adopt(&mut self, restored: &Object, secret: &Object) -> bool {
        self.pass.patch(restored, serde_json::json!({"metadata": self.owner.marks(), "data": secret.at("/data")}));
        true
    }

    fn check_init_script(&mut self) -> Result<(), Unavailable> {
        let script = self.spec.tablets.init_script_secret.as_ref().filter(|_| self.record.is_founding());
        script.map_or(Ok(()), |name| secrets::named(self.pass, "spec.initScriptSecret", name, &[]).map(drop))
    }
}
