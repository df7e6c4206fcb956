//! From a spec's fields and its Secrets to a client.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use api::{Kind, Object, entries};
use object_store::aws::{AmazonS3Builder, Checksum};
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::{BackoffConfig, Certificate, ClientOptions, ObjectStore, RetryConfig};
use protocol::{Cause, Location, Problem, Provider};
use runtime::client::Client;

use super::transport::Connector;
use super::{Codec, Result, Store};
use crate::format::VERSION;

/// The content of the Secrets that a [`Location`] names.
#[derive(Clone, Default, PartialEq)]
pub struct Access {
    /// If `None`, the SDK reads its variables from the environment, which is how workload identity works.
    pub credentials: Option<BTreeMap<String, String>>,
    pub authority: Option<String>,
    pub identities: Option<String>,
}

fn unusable(field: &str, why: impl std::fmt::Display) -> Problem {
    Cause::SecretUnusable.because(format!("{field}: {why}"))
}

impl Access {
    /// The outer error is the API server's.
    pub async fn read(client: &Client, namespace: &str, location: &Location) -> runtime::client::Result<Result<Self>> {
        let mut secrets = BTreeMap::new();
        for name in location.secrets() {
            secrets.insert(name, client.get(namespace, &Kind::Secret.key(name)).await?);
        }
        Ok(Self::from_secrets(location, &secrets))
    }

    fn from_secrets(location: &Location, secrets: &BTreeMap<&String, Option<Object>>) -> Result<Self> {
        let secret = |field: &str, name: &String| {
            let missing = || unusable(field, format!("Secret {name} does not exist; create it"));
            secrets.get(name).and_then(Option::as_ref).ok_or_else(missing)
        };
        let value = |field: &str, name: &Option<String>, key: &str| {
            let Some(name) = name else { return Ok(None) };
            let missing = || unusable(field, format!("Secret {name} has no value for {key}; add one"));
            secret(field, name)?.secret(key).map(Some).ok_or_else(missing)
        };
        let variables = |name| -> Result<BTreeMap<String, String>> {
            let secret = secret("credentialsSecret", name)?;
            let keys = entries(secret.at("/data")).map(|(key, _)| key);
            Ok(keys.filter_map(|key| Some((key.to_lowercase(), secret.secret(key)?.trim().to_owned()))).collect())
        };
        Ok(Self {
            credentials: location.credentials_secret.as_ref().map(variables).transpose()?,
            authority: value("caSecret", &location.ca_secret, "ca.crt")?,
            identities: value("encryptionSecret", &location.encryption_secret, "key")?,
        })
    }

    /// The Secret's variables that begin with `prefix`. One of `needed` has to be among them.
    fn variables<K: std::str::FromStr>(&self, prefix: &str, needed: &[&str]) -> Result<Vec<(K, &String)>> {
        let Some(credentials) = &self.credentials else { return Ok(Vec::new()) };
        if !needed.iter().any(|name| credentials.contains_key(&name.to_lowercase())) {
            return Err(unusable(
                "credentialsSecret",
                format!("the Secret has no key {}; add one", needed.join(" or ")),
            ));
        }
        let own = credentials.iter().filter(|(name, _)| name.starts_with(prefix));
        Ok(own.filter_map(|(name, value)| Some((name.parse().ok()?, value))).collect())
    }

    /// The public authorities are built in, since images such as PostgreSQL's have none.
    fn client_options(&self, location: &Location) -> Result<ClientOptions> {
        let authorities = match &self.authority {
            Some(pem) => Certificate::from_pem_bundle(pem.as_bytes()),
            None => webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().map(|der| Certificate::from_der(der)).collect(),
        };
        let authorities = authorities.ok().filter(|authorities| !authorities.is_empty());
        let authorities =
            authorities.ok_or_else(|| unusable("caSecret", "ca.crt holds no certificate in PEM; put one there"))?;
        let options = ClientOptions::new()
            .with_no_system_certificates(true)
            .with_allow_http(location.endpoint.as_ref().is_some_and(|endpoint| endpoint.starts_with("http:")))
            .with_timeout(Duration::from_secs(120))
            .with_read_timeout(Duration::from_secs(30));
        Ok(authorities.into_iter().fold(options, ClientOptions::with_root_certificate))
    }
}

/// Retries through a brief outage. A longer one is left to the caller, who reports it.
fn retries() -> RetryConfig {
    let backoff =
        BackoffConfig { init_backoff: Duration::from_millis(200), max_backoff: Duration::from_secs(3), base: 3.0 };
    RetryConfig { backoff, max_retries: 6, retry_timeout: Duration::from_secs(20) }
}

fn s3(bucket: &str, location: &Location, access: &Access) -> Result<object_store::Result<Arc<dyn ObjectStore>>> {
    let mut builder = if access.credentials.is_some() { AmazonS3Builder::new() } else { AmazonS3Builder::from_env() };
    builder = builder
        .with_client_options(access.client_options(location)?)
        .with_retry(retries())
        .with_http_connector(Connector);
    // Object Lock requires a checksum on writes. Deletions go one by one, so that each gets its own HTTP status.
    builder = builder.with_checksum_algorithm(Checksum::SHA256).with_disable_bulk_delete(true);
    for (key, value) in access.variables("aws_", &["AWS_ACCESS_KEY_ID"])? {
        builder = builder.with_config(key, value);
    }
    if let Some(endpoint) = &location.endpoint {
        builder = builder.with_endpoint(endpoint);
    }
    if let Some(region) = &location.region {
        builder = builder.with_region(region);
    }
    Ok(builder.with_bucket_name(bucket).build().map(|store| Arc::new(store) as _))
}

fn google(bucket: &str, location: &Location, access: &Access) -> Result<object_store::Result<Arc<dyn ObjectStore>>> {
    let has_secret = access.credentials.is_some();
    let mut builder = if has_secret { GoogleCloudStorageBuilder::new() } else { GoogleCloudStorageBuilder::from_env() };
    builder = builder
        .with_client_options(access.client_options(location)?)
        .with_retry(retries())
        .with_http_connector(Connector);
    for (key, value) in access.variables("google_", &["GOOGLE_SERVICE_ACCOUNT_KEY"])? {
        builder = builder.with_config(key, value);
    }
    if let Some(endpoint) = &location.endpoint {
        builder = builder.with_base_url(endpoint.trim_end_matches('/'));
    }
    Ok(builder.with_bucket_name(bucket).build().map(|store| Arc::new(store) as _))
}

fn azure(container: &str, location: &Location, access: &Access) -> Result<object_store::Result<Arc<dyn ObjectStore>>> {
    // Under workload identity the Secret gives only the account's name, and the environment the rest.
    let mut builder = MicrosoftAzureBuilder::from_env();
    builder = builder
        .with_client_options(access.client_options(location)?)
        .with_retry(retries())
        .with_http_connector(Connector);
    for (key, value) in access.variables("azure_", &["AZURE_STORAGE_ACCOUNT_NAME"])? {
        builder = builder.with_config(key, value);
    }
    if let Some(endpoint) = &location.endpoint {
        builder = builder.with_endpoint(endpoint.clone());
    }
    Ok(builder.with_container_name(container).build().map(|store| Arc::new(store) as _))
}

impl Store {
    /// Opens the store's root, which has a directory for each namespace.
    pub fn open(location: &Location, access: &Access) -> Result<Self> {
        // An error means that it is installed already.
        drop(api::access::certificate::provider().install_default());
        let refused =
            |why: &dyn std::fmt::Display| Cause::StoreRefused.because(format!("cannot use {}: {why}", location.url));
        let (provider, bucket, path) = location.address().map_err(|fix| refused(&fix))?;
        // The SDK would put these into a header unchecked.
        let is_text = |(name, value): (&String, &String)| {
            name.starts_with("google_") || value.bytes().all(|byte| byte.is_ascii_graphic())
        };
        if !access.credentials.iter().flatten().all(is_text) {
            return Err(unusable(
                "credentialsSecret",
                "a value has a space, a line break or the like in it; remove that",
            ));
        }
        let (scheme, objects) = match provider {
            Provider::S3 => ("s3", s3(bucket, location, access)?),
            Provider::Google => ("gs", google(bucket, location, access)?),
            Provider::Azure => ("az", azure(bucket, location, access)?),
        };
        let (objects, codec) = (objects.map_err(|error| refused(&error))?, Codec::new(access.identities.as_deref())?);
        Ok(Self::new(objects, format!("{scheme}://{bucket}"), path.into(), codec).below(VERSION))
    }
}
