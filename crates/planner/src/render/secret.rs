//! Secrets.

use std::collections::BTreeMap;

use api::cluster::Encoding;
use api::engine::Description;
use api::parts::Retention;
use api::{Kind, Object, names};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE, URL_SAFE_NO_PAD};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use protocol::access::TlsMode;
use serde_json::{Value, json};

use super::Owner;

const RESERVED_IN_URI: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub fn encode(bytes: &[u8], encoding: Encoding) -> String {
    match encoding {
        Encoding::Base64Url => URL_SAFE_NO_PAD.encode(bytes),
        Encoding::Base64UrlPadded => URL_SAFE.encode(bytes),
        Encoding::Hex => hex::encode(bytes),
    }
}

/// A value as a Secret's `data` holds it.
pub fn data(value: &str) -> Value {
    STANDARD.encode(value).into()
}

pub fn secret(owner: &Owner, name: &str, retention: Retention, data: BTreeMap<String, ByteString>) -> Object {
    let secret = Secret { data: Some(data), ..Secret::default() };
    owner.object_with_retention(Kind::Secret, name, retention, protocol::json(&secret))
}

/// A login, and where to use it.
#[derive(Clone, Copy)]
pub struct Account<'a> {
    pub host: &'a str,
    pub port: u16,
    pub database: &'a str,
    pub username: &'a str,
    pub password: &'a str,
}

impl Account<'_> {
    pub fn fields(&self) -> [(&'static str, String); 5] {
        [
            ("username", self.username.into()),
            ("password", self.password.into()),
            ("host", self.host.into()),
            ("port", self.port.to_string()),
            ("database", self.database.into()),
        ]
    }

    /// Braces in values are escaped too, so none can bring in another's placeholder.
    pub fn uri(&self, template: &str) -> String {
        self.fields().iter().fold(template.into(), |uri, (name, value)| {
            uri.replace(&format!("{{{name}}}"), &utf8_percent_encode(value, RESERVED_IN_URI).to_string())
        })
    }
}

/// The keys that every `<shard>-credentials` and `<shard>-admin` has.
pub fn account(engine: &Description, host: &str, database: &str, username: &str, password: &str) -> Value {
    let account = Account { host, port: engine.port, database, username, password };
    let fields = account.fields().into_iter().chain([("uri", account.uri(&engine.uri))]);
    json!({"data": fields.map(|(key, value)| (key, data(&value))).collect::<Value>()})
}

pub const CA_KEY: &str = "ca.crt";
pub const TLS_URI_KEY: &str = "tls-uri";
pub const TLS_PORT_KEY: &str = "tls-port";
const POOLER_HOST_KEY: &str = "pooler-host";
const POOLER_URI_KEY: &str = "pooler-uri";
const POOLER_TLS_URI_KEY: &str = "pooler-tls-uri";
/// Keys that are made from the others. They count toward no revision, so adding one restarts nothing.
pub const DERIVED_KEYS: [&str; 9] = [
    "replicas-uri",
    "libpq-uri",
    "jdbc-uri",
    CA_KEY,
    TLS_URI_KEY,
    TLS_PORT_KEY,
    POOLER_HOST_KEY,
    POOLER_URI_KEY,
    POOLER_TLS_URI_KEY,
];

/// How to reach one shard, as its connection Secrets say it.
#[derive(Clone)]
pub struct Connection<'a> {
    pub engine: &'a Description,
    pub shard: &'a str,
    pub namespace: &'a str,
    pub tls: TlsMode,
    /// The content of `ca.crt`, and where pods have it.
    pub authorities: Option<String>,
    pub ca_file: String,
    pub has_pooler: bool,
}

impl Connection<'_> {
    pub fn leader_host(&self) -> String {
        names::host(&names::leader_service(self.shard), self.namespace)
    }

    /// `has_timeouts` keeps the timeout parameters in a `uri` that already has them, since clients may rely on them.
    pub fn data(
        &self,
        database: &str,
        username: &str,
        password: &str,
        has_timeouts: bool,
    ) -> BTreeMap<String, ByteString> {
        let (leader, replicas) =
            (self.leader_host(), names::host(&names::replicas_service(self.shard), self.namespace));
        let tls_port = self.engine.tls_port();
        let is_required = self.tls == TlsMode::Required;
        let port = if is_required { tls_port } else { self.engine.port };
        let account = Account { host: &leader, port, database, username, password };
        let verifying = |template: &str| self.engine.verifying(template).replace("{caFile}", &self.ca_file);
        let uri = |account: Account, template: &str| {
            account.uri(&if is_required { verifying(template) } else { template.into() })
        };

        let (own, others) = (self.engine.uri.as_str(), self.engine.further_uris);
        let plain = own.split_once('?').filter(|_| !others.is_empty()).map_or(own, |(plain, _)| plain);
        let mut values = account.fields().to_vec();
        values.push(("uri", uri(account, if has_timeouts { &self.engine.uri } else { plain })));
        values.push(("replicas-uri", uri(Account { host: &replicas, ..account }, plain)));
        values.extend(others.iter().map(|(key, template)| (*key, uri(account, template))));
        values.extend(self.authorities.clone().map(|bundle| (CA_KEY, bundle)));
        if self.tls != TlsMode::Off {
            values.push((TLS_URI_KEY, Account { port: tls_port, ..account }.uri(&verifying(plain))));
            values.push((TLS_PORT_KEY, tls_port.to_string()));
        }
        if self.has_pooler {
            let host = names::host(&names::pooler(self.shard), self.namespace);
            let account = Account { host: &host, ..account };
            values.push((POOLER_URI_KEY, uri(account, plain)));
            values.extend((self.tls != TlsMode::Off).then(|| (POOLER_TLS_URI_KEY, account.uri(&verifying(plain)))));
            values.push((POOLER_HOST_KEY, host));
        }
        values.into_iter().map(|(key, value)| (key.into(), ByteString(value.into_bytes()))).collect()
    }
}

/// Makes a patch from `desired` remove the TLS and pooler keys that `desired` lacks.
pub fn clear_optional_keys(desired: &mut Object, stored: &Object) {
    let of_pooler =
        [POOLER_HOST_KEY, POOLER_URI_KEY, POOLER_TLS_URI_KEY].into_iter().filter(|key| stored.secret(key).is_some());
    if let Some(data) = desired.body["data"].as_object_mut() {
        for key in [CA_KEY, TLS_URI_KEY, TLS_PORT_KEY].into_iter().chain(of_pooler) {
            data.entry(key).or_insert(Value::Null);
        }
    }
}
