//! A shard's two accounts: the superuser's and the application's.

use api::access::APPLICATION_USER;
use api::cluster::Encoding;
use api::{Component, Reason, names};
use k8s_openapi::ByteString;
use protocol::access::TlsMode;

use super::ShardState;
use crate::observe::Secret;
use crate::plan::Pass;
use crate::plan::access::users::{PASSWORD, PASSWORD_BYTES, why_unusable};
use crate::plan::secrets::{self, SecretSource, Unavailable, WantedKey};
use crate::plan::shard::{access, transfer};
use crate::render::secret::Account;
use crate::render::{self, patch};

pub const NAME: &str = "credentials";
const USERS_FIELD: &str = "spec.credentials.secretName";

pub struct Credentials {
    pub component: Component,
    /// The name of our Secret with the connection details, if `<shard>-credentials` is a user's own.
    pub connection_secret: Option<String>,
}

/// How the application's account is kept.
#[derive(Default)]
struct Application {
    is_stored: bool,
    connection_secret: Option<String>,
}

impl ShardState<'_, '_> {
    fn account<'s>(&'s self, host: &'s str, username: &'s str, password: &'s str) -> Account<'s> {
        Account { host, port: self.engine.port, database: &self.spec.tablets.database, username, password }
    }
}

pub fn ensure_credentials(shard: &mut ShardState, pass: &mut Pass) -> Credentials {
    access::ensure_access(shard, pass);
    let (admin, application) = (ensure_admin(shard, pass), ensure_application(shard, pass));
    let connection_secret = application.as_ref().ok().and_then(|application| application.connection_secret.clone());
    let stored = admin.and_then(|admin_is_stored| {
        let is_stored = application?.is_stored && admin_is_stored && shard.access.stored_revision().is_some();
        shard.missing_certificates().map_or(Ok(()), |why| Err(Unavailable::Blocked(why)))?;
        transfer::upstream(shard, pass).map_err(Unavailable::Blocked)?;
        check_init_script(shard, pass).map(|()| is_stored)
    });
    let shard_name = shard.owner.name();
    let application = connection_secret.clone().unwrap_or_else(|| names::credentials(shard_name));
    let location = format!("kept in Secrets {application} and {}", names::admin(shard_name));
    Credentials { component: secrets::component(NAME, stored, location), connection_secret }
}

fn ensure_admin(shard: &ShardState, pass: &mut Pass) -> Result<bool, Unavailable> {
    let name = names::admin(shard.owner.name());
    let password = password(shard, pass, &names::admin(&password_owner(shard)))?;
    Ok(store(shard, pass, &name, &shard.engine.admin_user, &password))
}

fn ensure_application(shard: &mut ShardState, pass: &mut Pass) -> Result<Application, Unavailable> {
    if shard.has_given_up_its_names() {
        return Ok(Application { is_stored: true, ..Application::default() });
    }
    let name = names::credentials(shard.owner.name());
    let existing = pass.get::<Secret>(&name);
    let named = shard.spec.tablets.credentials.as_ref().map(|users| users.secret_name.clone());
    let is_foreign = existing.is_some_and(|secret| secret.owner().as_ref() != Some(&shard.owner.key));
    shard.stored.users_credentials = is_foreign && (shard.stored.users_credentials || named.as_ref() == Some(&name));

    let Some(source) = named.or_else(|| shard.stored.users_credentials.then(|| name.clone())) else {
        let kept = names::credentials(&password_owner(shard));
        let password = password(shard, pass, &kept)?;
        let username = pass.get::<Secret>(&kept).and_then(|secret| secret.value("username"));
        let username = username.unwrap_or_else(|| APPLICATION_USER.into());
        return Ok(Application {
            is_stored: store(shard, pass, &name, &username, &password),
            ..Application::default()
        });
    };
    let secret =
        secrets::user_secret(pass, USERS_FIELD, &source, ["username", PASSWORD]).map_err(Unavailable::Blocked)?;
    let (username, password) = users_login(shard, &secret)?;
    if !shard.stored.users_credentials {
        return Ok(Application {
            is_stored: store(shard, pass, &name, &username, &password),
            ..Application::default()
        });
    }
    if source != name {
        let message =
            format!("{USERS_FIELD}: the tablets read Secret {name}, which is yours; delete it, or name it here");
        return Err(Unavailable::Failed(Reason::SecretUnusable.because(message)));
    }
    if has_our_uri(shard, &secret) && shard.spec.tablets.stated_tls() == TlsMode::Off {
        // An earlier operator wrote `uri` into the user's Secret, and running pods read it.
        let uri = shard.account(&shard.connection().leader_host(), &username, &password).uri(&shard.engine.uri);
        pass.patch(&secret, patch::data("uri", ByteString(uri.into_bytes())));
        return Ok(Application { is_stored: true, ..Application::default() });
    }
    let connection = names::connection(shard.owner.name());
    Ok(Application {
        is_stored: store(shard, pass, &connection, &username, &password),
        connection_secret: Some(connection),
    })
}

fn users_login(shard: &ShardState, secret: &Secret) -> Result<(String, String), Unavailable> {
    let unusable = |fix: &str| {
        let message = format!("{USERS_FIELD}: in Secret {}, {fix}", secret.name());
        Unavailable::Failed(Reason::SecretUnusable.because(message))
    };
    let line = |key| secret.value(key).filter(|value| !value.contains(char::is_control));
    let Some((username, password)) = line("username").zip(line(PASSWORD)) else {
        return Err(unusable("a value is not plain text on one line; remove any trailing newline"));
    };
    why_unusable(&password, &shard.spec.tablets).map_or(Ok(()), |fix| Err(unusable(fix)))?;
    let admin = &shard.engine.admin_user;
    if username == *admin || username.len() > 63 || username.contains([' ', ':']) {
        return Err(unusable(&format!(
            "choose a username of up to 63 bytes, without spaces or colons, other than {admin}"
        )));
    }
    Ok((username, password))
}

/// The accounts come with the data, so until the cut-over a child's passwords are its parent's.
fn password_owner(shard: &ShardState) -> String {
    shard.record.parent.as_ref().map_or(shard.owner.name(), |parent| &parent.shard).into()
}

/// The password in one of our Secrets. One is generated only while the shard has no data.
fn password(shard: &ShardState, pass: &mut Pass, secret: &str) -> Result<String, Unavailable> {
    let stored = pass.get::<Secret>(secret).and_then(|secret| secret.value(PASSWORD));
    let stored = stored.map(|password| (PASSWORD.into(), ByteString(password.into_bytes())));
    let lost = || {
        Reason::CredentialsLost.because(format!(
            "the password in Secret {secret} is gone and the data exists; restore the Secret, or create it with the \
             key password to set a new one"
        ))
    };
    let if_lost = (!shard.record.is_bootstrapping() || shard.record.parent.is_some()).then(lost);
    let key = WantedKey { name: PASSWORD, bytes: PASSWORD_BYTES, encoding: Encoding::Base64Url, if_lost };
    let mut data = secrets::values(pass, SecretSource::Generated(stored.into_iter().collect()), &[key])?;
    Ok(String::from_utf8_lossy(&data.remove(PASSWORD).unwrap_or_default().0).into())
}

/// Whether a Secret has this shard's connection details, whatever the login.
fn has_our_uri(shard: &ShardState, secret: &Secret) -> bool {
    let host = shard.connection().leader_host();
    let ours = shard.account(&host, "", "");
    let has = |(key, value): &(&str, String)| value.is_empty() || secret.value(key).as_ref() == Some(value);
    let place = |uri: &str| uri.rsplit('@').next().map(String::from);
    ours.fields().iter().all(has)
        && secret.value("uri").is_some_and(|uri| place(&uri) == place(&ours.uri(&shard.engine.uri)))
}

/// Returns whether the Secret exists already.
fn store(shard: &ShardState, pass: &mut Pass, name: &str, username: &str, password: &str) -> bool {
    let stored = pass.get::<Secret>(name);
    let uri = stored.and_then(|secret| secret.value("uri"));
    let has_timeouts = uri.is_some_and(|uri| uri.contains("connect_timeout="));
    let data = shard.connection().data(&shard.spec.tablets.database, username, password, has_timeouts);
    let desired = render::secret::secret(&shard.owner, name, shard.retention(), data);
    // A Secret that was restored by hand has no owner. Before there is data, an ownerless Secret is somebody else's.
    let may_be_restored = !shard.record.is_bootstrapping() && name != names::connection(shard.owner.name());
    match stored {
        Some(restored) if may_be_restored && restored.owner().is_none() => {
            pass.patch(&restored, patch::adoption_with_data(&shard.owner, &desired));
            true
        }
        _ => secrets::store_connection(pass, desired),
    }
}

fn check_init_script(shard: &ShardState, pass: &mut Pass) -> Result<(), Unavailable> {
    if shard.record.is_bootstrapping()
        && shard.record.parent.is_none()
        && !shard.origin().is_some_and(|origin| origin.must_have_data())
        && let Some(name) = &shard.spec.tablets.init_script_secret
    {
        secrets::user_secret(pass, "spec.initScriptSecret", name, []).map_err(Unavailable::Blocked)?;
    }
    Ok(())
}
