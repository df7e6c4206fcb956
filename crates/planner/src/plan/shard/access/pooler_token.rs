//! The token with which a shard's poolers and routers authenticate to its tablets' agents.

use api::cluster::Encoding;
use protocol::Capability;
use protocol::access::PoolerToken;

use crate::plan::Pass;
use crate::plan::access::users::PASSWORD_BYTES;
use crate::plan::shard::ShardState;
use crate::plan::shard::reports::{pooler_pods, pooler_reports};
use crate::render;

/// Agents outlive operator upgrades, so a running shard gets a token once all its tablets support one, and requires
/// it once all its poolers have it.
pub fn pooler_token(shard: &ShardState, pass: &mut Pass, current: Option<PoolerToken>) -> Option<PoolerToken> {
    let reporting: Vec<_> = shard.members().filter(|tablet| tablet.report.is_some()).collect();
    let is_understood = reporting.iter().all(|tablet| tablet.can(Capability::PoolerToken))
        && (!reporting.is_empty() || current.is_some() || shard.has_yet_to_start());
    let is_wanted =
        shard.spec.tablets.pooler.is_some() || shard.spec.routed_by.is_some() || shard.access.next.stage.accepts_tls();
    if !is_understood || !is_wanted {
        return None;
    }
    let token = current.or_else(|| {
        let secret = render::secret::encode(&(pass.world.random)(PASSWORD_BYTES)?, Encoding::Base64Url);
        Some(PoolerToken { secret, is_required: false })
    })?;
    Some(PoolerToken { is_required: token.is_required || do_all_poolers_have_token(shard, pass), ..token })
}

fn do_all_poolers_have_token(shard: &ShardState, pass: &mut Pass) -> bool {
    pooler_reports(shard, pass).iter().filter(|(_, report)| report.has_token).count() == pooler_pods(shard, pass).len()
}
