//! The keys of encrypted backups. They decrypt every shard's stored passwords, so tablets may not read their Secret.

use std::collections::BTreeMap;

use api::backup::key;
use protocol::Capability;
use protocol::backup::Origin;

use crate::plan::shard::ShardState;
use crate::plan::{Pass, secrets};

const FIELD: &str = "encryptionSecret";
const KEY: &str = "key";

impl ShardState<'_, '_> {
    /// Whether the keys travel in the access Secret. An older agent reads the user's Secret itself.
    pub fn hands_over_backup_keys(&self) -> bool {
        self.tablets.iter().all(|tablet| tablet.report.is_none() || tablet.can(Capability::BackupKeys))
    }
}

pub fn backup_keys(shard: &ShardState, pass: &mut Pass) -> BTreeMap<String, Result<String, String>> {
    if !shard.hands_over_backup_keys() {
        return BTreeMap::new();
    }
    let (origin, check) = (shard.origin(), shard.record.backups.check.clone());
    let sources = origin.iter().flat_map(Origin::sources).chain(check.iter().map(|check| &check.source));
    let read: Vec<&String> = sources.filter_map(|source| source.location.encryption_secret.as_ref()).collect();
    let written = shard.spec.backup.as_ref().and_then(|policy| policy.location.encryption_secret.as_ref());
    let names = read.iter().copied().chain(written);
    names.map(|name| (name.clone(), keys_in(pass, name, read.contains(&name)))).collect()
}

fn keys_in(pass: &mut Pass, name: &str, is_restoring: bool) -> Result<String, String> {
    let secret = secrets::user_secret(pass, FIELD, name, [KEY]).map_err(|why| why.message)?;
    let file = secret.value(KEY).unwrap_or_default();
    let public = key::public_halves(&file).ok_or_else(|| format!("{FIELD}: {}", key::UNUSABLE))?;
    Ok(if is_restoring { file } else { public })
}
