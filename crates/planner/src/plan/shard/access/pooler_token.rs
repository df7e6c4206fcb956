//! The token by which tablets' agents tell their shard's poolers from anybody else.

use api::cluster::Encoding;
use protocol::{access::PoolerToken, report::Capability};

use crate::{
    plan::{access::users::PASSWORD_BYTES, shard::Planner},
    render,
};

impl Planner<'_, '_> {
    /// Agents outlive upgrades, so a running shard gets a token once its tablets know of them, and demands it once its
    /// poolers show it.
    pub fn pooler_token(&mut self, current: Option<PoolerToken>) -> Option<PoolerToken> {
        let reporting: Vec<_> = self.members().filter(|tablet| tablet.report.is_some()).collect();
        let is_understood = reporting.iter().all(|tablet| tablet.can(Capability::PoolerToken))
            && (!reporting.is_empty() || current.is_some() || self.has_yet_to_start());
        let is_wanted = self.spec.tablets.pooler.is_some() || self.access.next.stage.accepts_tls();
        if !is_understood || !is_wanted {
            return None;
        }
        let token = current.or_else(|| {
            let secret = render::secret::encode(&(self.pass.world.random)(PASSWORD_BYTES)?, Encoding::Base64Url);
            Some(PoolerToken { secret, is_required: false })
        })?;
        Some(PoolerToken { is_required: token.is_required || self.do_all_poolers_have_token(), ..token })
    }
}
