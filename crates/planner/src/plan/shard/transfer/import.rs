//! Whether a shard imports its first data from an external server, and what its agents are told of that server.

use api::import::{Method, URI_KEY};
use api::{Explanation, Reason};
use protocol::{Leadership, Standby, Upstream};

use crate::plan::shard::ShardState;
use crate::plan::{Pass, secrets};
use crate::render::secret::CA_KEY;

const FIELD: &str = "spec.importFrom";

impl ShardState<'_, '_> {
    /// Whether the bootstrap member imports, unless it finds the shard's own backups.
    pub fn is_importing(&self) -> bool {
        let restores = self.origin().is_some_and(|origin| origin.must_have_data());
        self.record.imports && self.record.is_bootstrapping() && !restores
    }

    pub fn idle_import(&self) -> Option<Explanation> {
        if has_imported(self) && self.access.next().is_some_and(|access| access.import_from.is_none()) {
            let why = "cannot tell whether the old server takes writes, for want of a usable Secret; once it is retired, \
                       remove importFrom";
            return Some(Reason::ImportUnchecked.because(why));
        }
        let why = "importFrom does nothing, since the shard has earlier data, from its volumes or from a backup; remove the \
                   field, or import into a group of another name";
        (self.spec.tablets.import_from.is_some() && !self.record.imports).then(|| Reason::ImportIgnored.because(why))
    }
}

/// An import can be called off at any time, but not ordered once a tablet may be creating empty data.
pub fn order_import(shard: &mut ShardState) {
    let is_new = shard.record.leadership == Leadership::Bootstrapping { bootstrap_member: None };
    let is_wanted = shard.spec.tablets.import_from.is_some() && shard.record.adopted().is_none();
    *shard.record.edit().imports = is_wanted && (shard.record.imports || is_new || shard.record.follows_server());
    *shard.record.edit().locale = shard.spec.tablets.locale.clone().filter(|_| shard.record.is_bootstrapping());
    if !shard.record.follows_server() {
        let streams = shard.spec.tablets.import_from.as_ref().is_some_and(|from| from.method == Method::Stream);
        *shard.record.edit().standby = (streams && shard.is_importing()).then_some(Standby::Copying);
    }
}

/// Tablets hold the other server's password until `importFrom` is removed, since the leader watches it for writes.
/// Only the import itself waits for a usable Secret.
pub fn upstream(shard: &ShardState, pass: &mut Pass) -> Result<Option<Upstream>, Explanation> {
    match &shard.spec.tablets.import_from {
        Some(from) if shard.is_importing() => read_upstream(pass, &from.secret_name).map(Some),
        Some(from) if has_imported(shard) => Ok(read_upstream(pass, &from.secret_name).ok()),
        _ => Ok(None),
    }
}

fn has_imported(shard: &ShardState) -> bool {
    shard.record.imports && !shard.record.is_bootstrapping()
}

fn read_upstream(pass: &mut Pass, name: &str) -> Result<Upstream, Explanation> {
    let secret = secrets::user_secret(pass, &format!("{FIELD}.secretName"), name, [URI_KEY])?;
    match Upstream::parse(&secret.value(URI_KEY).unwrap_or_default(), secret.value(CA_KEY)) {
        Ok(upstream) => Ok(upstream),
        Err(fix) => Err(Reason::SecretUnusable.because(format!("{FIELD}: {URI_KEY} in Secret {name}: {fix}"))),
    }
}
