//! Whether a shard takes its first data from a server outside, and what its agents are told of that server.

use api::{
    import::{Method, URI_KEY},
    reason::{Explanation, Reason},
};
use protocol::{
    import::{Standby, Upstream},
    leadership::Leadership,
};

use crate::{
    plan::{secrets, shard::Planner},
    render::secret::CA_KEY,
};

const FIELD: &str = "spec.importFrom";

impl Planner<'_, '_> {
    /// An import can be called off at any time, but not ordered once a tablet may be creating empty data.
    pub fn order_import(&mut self) {
        let is_new = self.record.leadership == Leadership::Founding { founder: None };
        let is_wanted = self.spec.tablets.import_from.is_some() && self.record.adopted().is_none();
        *self.record.edit().imports = is_wanted && (self.record.imports || is_new || self.record.follows_server());
        *self.record.edit().locale = self.spec.tablets.locale.clone().filter(|_| self.record.is_bootstrapping());
        if !self.record.follows_server() {
            let streams = self.spec.tablets.import_from.as_ref().is_some_and(|from| from.method == Method::Stream);
            *self.record.edit().standby = (streams && self.is_importing()).then_some(Standby::Copying);
        }
    }

    /// Whether the bootstrap member imports, unless it finds the shard's own backups.
    pub fn is_importing(&self) -> bool {
        let restores = self.origin().is_some_and(|origin| origin.must_have_data());
        self.record.imports && self.record.is_bootstrapping() && !restores
    }

    /// Tablets hold the other server's password until `importFrom` is removed, since the leader watches it for writes.
    /// Only the import itself waits for a usable Secret.
    pub fn upstream(&mut self) -> Result<Option<Upstream>, Explanation> {
        match &self.spec.tablets.import_from {
            Some(from) if self.is_importing() => self.read_upstream(&from.secret_name).map(Some),
            Some(from) if self.has_imported() => Ok(self.read_upstream(&from.secret_name).ok()),
            _ => Ok(None),
        }
    }

    fn has_imported(&self) -> bool {
        self.record.imports && !self.record.is_bootstrapping()
    }

    fn read_upstream(&mut self, name: &str) -> Result<Upstream, Explanation> {
        let secret = secrets::user_secret(self.pass, &format!("{FIELD}.secretName"), name, [URI_KEY])?;
        match Upstream::parse(&secret.value(URI_KEY).unwrap_or_default(), secret.value(CA_KEY)) {
            Ok(upstream) => Ok(upstream),
            Err(fix) => Err(Reason::SecretUnusable.because(format!("{FIELD}: {URI_KEY} in Secret {name}: {fix}"))),
        }
    }

    pub fn idle_import(&self) -> Option<Explanation> {
        if self.has_imported() && self.access.next().is_some_and(|access| access.import_from.is_none()) {
            let why = "cannot tell whether the old server takes writes, for want of a usable Secret; once it is retired, \
                       remove importFrom";
            return Some(Reason::ImportUnchecked.because(why));
        }
        let why = "importFrom does nothing, since the shard has earlier data, from its volumes or from a backup; remove the \
                   field, or import into a group of another name";
        (self.spec.tablets.import_from.is_some() && !self.record.imports).then(|| Reason::ImportIgnored.because(why))
    }
}
