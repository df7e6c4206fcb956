//! The Rebalances that a Cluster with `balance.leaders: Automatic` asks for.

use api::names;
use api::rebalance::RebalanceSpec;
use protocol::{Duration, digest};

use super::plan_leaders;
use super::survey::survey_in;
use crate::observe::{Rebalance, Shard};
use crate::plan::{Pass, Step};
use crate::render::{self, Owner};

const DEFAULT_COOL_DOWN: Duration = Duration::seconds(300);
/// How many requests are kept.
const HISTORY: usize = 3;

pub fn request_if_uneven<'s, 'w: 's>(
    pass: &mut Pass,
    cluster: &Owner,
    shards: impl Iterator<Item = &'s Shard<'w>>,
    cool_down: Option<Duration>,
) {
    let cool_down = cool_down.unwrap_or(DEFAULT_COOL_DOWN);
    let mut own: Vec<Rebalance> = pass.related();
    own.sort_by_key(|request| request.created());
    for old in own.iter().rev().skip(HISTORY) {
        pass.delete(old);
    }
    if own
        .last()
        .is_some_and(|last| last.is_open() || last.finished_at.is_some_and(|ended| !pass.elapsed(ended, cool_down.0)))
    {
        return;
    }
    let spec =
        RebalanceSpec { cluster: Some(cluster.name().into()), cool_down: Some(cool_down), ..RebalanceSpec::default() };
    let survey = survey_in(pass, &spec, shards);
    if let Some(time) = survey.next_change {
        pass.wake_at(time);
    }
    if !plan_leaders(&survey.layout).is_empty() {
        // Named after its predecessor, so that a stale cache cannot make two.
        let name = names::run(&format!("{}-balance", cluster.name()), &digest(&own.last().map(|last| last.uid())));
        pass.push(Step::Create(render::resources::rebalance(cluster, &name, &spec)));
    }
}
