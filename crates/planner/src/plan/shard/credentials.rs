//! A shard's two accounts: the superuser's and the application's.

use api::{access::APPLICATION_USER, cluster::Encoding, names, reason::Reason, status::Component};
use k8s_openapi::ByteString;
use protocol::access::TlsMode;

use super::Planner;
use crate::{
    observe::Secret,
    plan::{
        access::users::{PASSWORD, PASSWORD_BYTES, why_unusable},
        secrets::{self, Source, Unavailable, WantedKey},
    },
    render::{self, patch, secret::Account},
};

pub const NAME: &str = "credentials";
const USERS_FIELD: &str = "spec.credentials.secretName";

pub struct Credentials {
    pub component: Component,
    /// Our Secret with the connection details, where `<shard>-credentials` is a user's own.
    pub connection_secret: Option<String>,
}

/// How the application's account is kept.
#[derive(Default)]
struct Application {
    is_stored: bool,
    connection_secret: Option<String>,
}

impl Planner<'_, '_> {
    pub fn ensure_credentials(&mut self) -> Credentials {
        self.ensure_access();
        let (admin, application) = (self.ensure_admin(), self.ensure_application());
        let connection_secret = application.as_ref().ok().and_then(|application| application.connection_secret.clone());
        let stored = admin.and_then(|admin_is_stored| {
            let is_stored = application?.is_stored && admin_is_stored && self.access.stored_revision().is_some();
            self.missing_certificates().map_or(Ok(()), |why| Err(Unavailable::Blocked(why)))?;
            self.upstream().map_err(Unavailable::Blocked)?;
            self.check_init_script().map(|()| is_stored)
        });
        let shard = self.owner.name();
        let application = connection_secret.clone().unwrap_or_else(|| names::credentials(shard));
        let location = format!("kept in Secrets {application} and {}", names::admin(shard));
        Credentials { component: secrets::component(NAME, stored, location), connection_secret }
    }

    fn ensure_admin(&mut self) -> Result<bool, Unavailable> {
        let name = names::admin(self.owner.name());
        let password = self.password(&names::admin(&self.keeper_of_passwords()))?;
        Ok(self.store(&name, &self.engine.admin_user, &password))
    }

    fn ensure_application(&mut self) -> Result<Application, Unavailable> {
        let name = names::credentials(self.owner.name());
        let existing = self.pass.get::<Secret>(&name);
        let named = self.spec.tablets.credentials.as_ref().map(|users| users.secret_name.clone());
        let is_foreign = existing.is_some_and(|secret| secret.owner().as_ref() != Some(&self.owner.key));
        self.stored.users_credentials = is_foreign && (self.stored.users_credentials || named.as_ref() == Some(&name));

        let Some(source) = named.or_else(|| self.stored.users_credentials.then(|| name.clone())) else {
            let kept = names::credentials(&self.keeper_of_passwords());
            let password = self.password(&kept)?;
            let username = self.pass.get::<Secret>(&kept).and_then(|secret| secret.value("username"));
            let username = username.unwrap_or_else(|| APPLICATION_USER.into());
            return Ok(Application { is_stored: self.store(&name, &username, &password), ..Application::default() });
        };
        let secret = secrets::user_secret(self.pass, USERS_FIELD, &source, ["username", PASSWORD])
            .map_err(Unavailable::Blocked)?;
        let (username, password) = self.users_login(&secret)?;
        if !self.stored.users_credentials {
            return Ok(Application { is_stored: self.store(&name, &username, &password), ..Application::default() });
        }
        if source != name {
            let message =
                format!("{USERS_FIELD}: the tablets read Secret {name}, which is yours; delete it, or name it here");
            return Err(Unavailable::Failed(Reason::SecretUnusable.because(message)));
        }
        if self.has_our_uri(&secret) && self.spec.tablets.stated_tls() == TlsMode::Off {
            // An earlier version put it there, and running pods read it.
            let uri = self.account(&self.connection().leader_host(), &username, &password).uri(&self.engine.uri);
            self.pass.patch(&secret, patch::data("uri", ByteString(uri.into_bytes())));
            return Ok(Application { is_stored: true, ..Application::default() });
        }
        let connection = names::connection(self.owner.name());
        Ok(Application {
            is_stored: self.store(&connection, &username, &password),
            connection_secret: Some(connection),
        })
    }

    fn users_login(&self, secret: &Secret) -> Result<(String, String), Unavailable> {
        let unusable = |fix: &str| {
            let message = format!("{USERS_FIELD}: in Secret {}, {fix}", secret.name());
            Unavailable::Failed(Reason::SecretUnusable.because(message))
        };
        let line = |key| secret.value(key).filter(|value| !value.contains(char::is_control));
        let Some((username, password)) = line("username").zip(line(PASSWORD)) else {
            return Err(unusable("a value is not plain text on one line; remove any trailing newline"));
        };
        why_unusable(&password, &self.spec.tablets).map_or(Ok(()), |fix| Err(unusable(fix)))?;
        let admin = &self.engine.admin_user;
        if username == *admin || username.len() > 63 || username.contains([' ', ':']) {
            return Err(unusable(&format!(
                "choose a username of up to 63 bytes, without spaces or colons, other than {admin}"
            )));
        }
        Ok((username, password))
    }

    /// The accounts come with the data, so until the cut-over a child's passwords are its parent's.
    fn keeper_of_passwords(&self) -> String {
        self.record.parent.as_ref().map_or(self.owner.name(), |parent| &parent.shard).into()
    }

    /// The password in one of our Secrets. One is generated only while the shard has no data.
    fn password(&mut self, secret: &str) -> Result<String, Unavailable> {
        let stored = self.pass.get::<Secret>(secret).and_then(|secret| secret.value(PASSWORD));
        let stored = stored.map(|password| (PASSWORD.into(), ByteString(password.into_bytes())));
        let lost = || {
            Reason::CredentialsLost.because(format!(
                "the password in Secret {secret} is gone and the data exists; restore the Secret, or create it with the \
                 key password to set a new one"
            ))
        };
        let if_lost = (!self.record.is_bootstrapping() || self.record.parent.is_some()).then(lost);
        let key = WantedKey { name: PASSWORD, bytes: PASSWORD_BYTES, encoding: Encoding::Base64Url, if_lost };
        let mut data = secrets::values(self.pass, Source::Generated(stored.into_iter().collect()), &[key])?;
        Ok(String::from_utf8_lossy(&data.remove(PASSWORD).unwrap_or_default().0).into())
    }

    fn account<'s>(&'s self, host: &'s str, username: &'s str, password: &'s str) -> Account<'s> {
        Account { host, port: self.engine.port, database: &self.spec.tablets.database, username, password }
    }

    /// Whether a Secret has this shard's connection details, whatever the login.
    fn has_our_uri(&self, secret: &Secret) -> bool {
        let host = self.connection().leader_host();
        let ours = self.account(&host, "", "");
        let has = |(key, value): &(&str, String)| value.is_empty() || secret.value(key).as_ref() == Some(value);
        let place = |uri: &str| uri.rsplit('@').next().map(String::from);
        ours.fields().iter().all(has)
            && secret.value("uri").is_some_and(|uri| place(&uri) == place(&ours.uri(&self.engine.uri)))
    }

    /// Returns whether the Secret exists already.
    fn store(&mut self, name: &str, username: &str, password: &str) -> bool {
        let stored = self.pass.get::<Secret>(name);
        let uri = stored.and_then(|secret| secret.value("uri"));
        let has_timeouts = uri.is_some_and(|uri| uri.contains("connect_timeout="));
        let data = self.connection().data(&self.spec.tablets.database, username, password, has_timeouts);
        let desired = render::secret::secret(&self.owner, name, self.retention(), data);
        // A Secret that was restored by hand names no owner. Before there is data, such a one is somebody else's.
        let may_be_restored = !self.record.is_bootstrapping() && name != names::connection(self.owner.name());
        match stored {
            Some(restored) if may_be_restored && restored.owner().is_none() => {
                self.pass.patch(&restored, patch::adoption_with_data(&self.owner, &desired));
                true
            }
            _ => secrets::store_connection(self.pass, desired),
        }
    }

    fn check_init_script(&mut self) -> Result<(), Unavailable> {
        if self.record.is_bootstrapping()
            && self.record.parent.is_none()
            && !self.origin().is_some_and(|origin| origin.must_have_data())
            && let Some(name) = &self.spec.tablets.init_script_secret
        {
            secrets::user_secret(self.pass, "spec.initScriptSecret", name, []).map_err(Unavailable::Blocked)?;
        }
        Ok(())
    }
}
