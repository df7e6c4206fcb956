//! Where a store is, and the Secrets that open it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::is_default;
use crate::values::OBJECT_NAME;

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Location {
    /// `s3://BUCKET/PATH`, `gs://BUCKET/PATH` or `az://CONTAINER/PATH`.
    #[schemars(length(max = 512))]
    pub url: String,
    /// The server, such as `https://s3.example.com`; the cloud's own if unset.
    #[schemars(length(max = 512))]
    pub endpoint: Option<String>,
    /// S3's region; `us-east-1` if unset.
    #[schemars(length(max = 63))]
    pub region: Option<String>,
    /// A Secret whose key `ca.crt` holds the server's authority, in place of the public ones.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub ca_secret: Option<String>,
    /// A Secret whose keys are the SDK's variables, such as `AWS_ACCESS_KEY_ID`; workload identity if unset.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub credentials_secret: Option<String>,
    /// A Secret whose key `key` holds age identities, one to a line. The first encrypts, and any decrypts.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub encryption_secret: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Provider {
    S3,
    Google,
    Azure,
}

impl Location {
    /// The provider, the bucket and the path below it.
    pub fn address(&self) -> Result<(Provider, &str, &str), &'static str> {
        let usage =
            "write it like s3://BUCKET/PATH, gs://BUCKET/PATH or az://CONTAINER/PATH, with any server in endpoint";
        let (scheme, rest) = self.url.trim().split_once("://").ok_or(usage)?;
        let provider = match scheme.to_lowercase().as_str() {
            "s3" => Provider::S3,
            "gs" | "gcs" => Provider::Google,
            "az" | "azure" => Provider::Azure,
            _ => return Err(usage),
        };
        let (bucket, path) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain = |word: &str| word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.=".contains(c));
        if bucket.is_empty() || !is_plain(bucket) {
            return Err(usage);
        }
        if !path.split('/').all(|step| is_plain(step) && ![".", ".."].contains(&step)) {
            return Err("use only letters, digits, '-', '_', '.' and '=' in the path");
        }
        Ok((provider, bucket, path))
    }

    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        [&self.credentials_secret, &self.encryption_secret, &self.ca_secret].into_iter().flatten()
    }

    pub fn is_encrypted(&self) -> bool {
        self.encryption_secret.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_a_bucket_and_cannot_leave_its_path() {
        let location = |url: &str| Location { url: url.into(), ..Location::default() };
        assert_eq!(location("s3://backups/prod/").address(), Ok((Provider::S3, "backups", "prod/")));
        assert_eq!(location("gs://backups").address(), Ok((Provider::Google, "backups", "")));
        for url in ["", "backups/prod", "https://minio/backups", "s3://", "s3://key:secret@backups", "az://a/../b"] {
            assert!(location(url).address().is_err(), "{url}");
        }
    }
}
