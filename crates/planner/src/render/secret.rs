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
/// A proxy's host, its URI, and the URI that verifies it.
const POOLER_KEYS: [&str; 3] = ["pooler-host", "pooler-uri", "pooler-tls-uri"];
const ROUTER_KEYS: [&str; 3] = ["router-host", "router-uri", "router-tls-uri"];
/// Keys that are made from the others. They count toward no revision, so adding one restarts nothing.
pub const DERIVED_KEYS: [&str; 12] = [
    "replicas-uri",
    "libpq-uri",
    "jdbc-uri",
    CA_KEY,
    TLS_URI_KEY,
    TLS_PORT_KEY,
    POOLER_KEYS[0],
    POOLER_KEYS[1],
    POOLER_KEYS[2],
    ROUTER_KEYS[0],
    ROUTER_KEYS[1],
    ROUTER_KEYS[2],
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
    /// The Service of the group's router, if the Secret is about the whole group.
    pub router: Option<String>,
    /// If the router stands in for the shard, since the group has several: the Service that leads to its followers.
    pub routed_replicas: Option<String>,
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
        let own = [names::leader_service(self.shard), names::replicas_service(self.shard)];
        let services = self.router.clone().zip(self.routed_replicas.clone()).map_or(own, Into::into);
        let [leader, replicas] = services.map(|service| names::host(&service, self.namespace));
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
        let proxies =
            [(self.has_pooler.then(|| names::pooler(self.shard)), POOLER_KEYS), (self.router.clone(), ROUTER_KEYS)];
        for (service, [host_key, uri_key, tls_uri_key]) in
            proxies.into_iter().filter_map(|(it, keys)| Some((it?, keys)))
        {
            let host = names::host(&service, self.namespace);
            let account = Account { host: &host, ..account };
            let with_tls = Account { port: tls_port, ..account };
            values.push((uri_key, uri(account, plain)));
            values.extend((self.tls != TlsMode::Off).then(|| (tls_uri_key, with_tls.uri(&verifying(plain)))));
            values.push((host_key, host));
        }
        values.into_iter().map(|(key, value)| (key.into(), ByteString(value.into_bytes()))).collect()
    }
}

/// Makes a patch from `desired` remove the keys of TLS, the pooler and the router that `desired` lacks.
pub fn clear_optional_keys(desired: &mut Object, stored: &Object) {
    let of_proxies = POOLER_KEYS.into_iter().chain(ROUTER_KEYS).filter(|key| stored.secret(key).is_some());
    if let Some(data) = desired.body["data"].as_object_mut() {
        for key in [CA_KEY, TLS_URI_KEY, TLS_PORT_KEY].into_iter().chain(of_proxies) {
            data.entry(key).or_insert(Value::Null);
        }
    }
}
