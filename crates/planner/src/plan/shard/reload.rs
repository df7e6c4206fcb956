//! Hands live settings to one tablet at a time, so that a bad one stops there.

use api::keys;
use api::shard::Impact;

use super::tablets::Tablet;
use super::{ShardState, Waits};
use crate::plan::Pass;
use crate::render::patch;

pub fn reload_settings(shard: &ShardState, pass: &mut Pass) -> Waits {
    let tablets = shard.in_update_order();
    let has_settings =
        |tablet: &Tablet| tablet.annotation(keys::SETTINGS) == Some(&shard.blueprint(&tablet.member.pool).settings());
    let pending = tablets.iter().filter(|tablet| shard.pending(tablet) == Some(Impact::Live));
    let (trying, waiting): (Vec<&Tablet>, Vec<&Tablet>) = pending.partition(|tablet| has_settings(tablet));
    let failing = tablets.iter().find(|tablet| has_settings(tablet) && tablet.failure.is_some());
    let mut ahead = trying.first().copied().or(failing);

    let mut waits = Waits::new();
    for tablet in waiting {
        // The new settings may be the fix for a tablet that refuses its present ones.
        let is_refusing =
            tablet.failure.is_some() || tablet.report.as_ref().is_some_and(|report| report.rejected.is_some());
        if !is_refusing && let Some(ahead) = ahead {
            waits.insert(tablet.name.clone(), format!("waiting for {} to accept the settings first", ahead.name));
        } else if let Some(pod) = tablet.pod {
            let settings = shard.blueprint(&tablet.member.pool).settings();
            pass.patch(&pod, patch::annotation(keys::SETTINGS, Some(&settings)));
            // A tablet that is down cannot test the settings, so the others do not wait for it.
            if pod.is_ready {
                ahead = ahead.or(Some(tablet));
            }
        }
    }
    waits
}
