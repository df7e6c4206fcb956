//! Which major version a shard's data belongs to, and keeping the tablets on an image of that version.

use std::cmp::Ordering;

use api::engine::Feature;
use api::engine::release::Release;
use api::shard::ShardSpec;
use api::{Path, Reason, keys};
use protocol::{Capability, UpgradeStage};
use serde::{Deserialize, Serialize};

use crate::plan::shard::ShardState;
use crate::plan::status::Stall;

/// The version and image that a leader last ran.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    /// An agent from before major upgrades does not say.
    pub major: Option<u32>,
    pub image: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub major: u32,
    pub image: String,
}

/// Keeps the running image if the spec's cannot open the data as it is. Returns the upgrade that the spec asks for.
pub fn hold_image(
    spec: &mut ShardSpec,
    running: Option<&Version>,
    was_upgraded: bool,
) -> Result<Option<Target>, Stall> {
    let Some(running) = running else { return Ok(None) };
    if let Some(why) = refusal_of_image(spec, running) {
        spec.tablets.image = running.image.clone();
        return Err(Path::spec().field("image").invalid(why).into());
    }
    let Some(wanted) = spec.tablets.major_version else {
        // An upgraded shard with another image and no `majorVersion` looks like a revert to the old manifest.
        let Some(major) = running.major.filter(|_| was_upgraded && running.image != spec.tablets.image) else {
            return Ok(None);
        };
        spec.tablets.image = running.image.clone();
        let fix =
            format!("the data was upgraded, and cannot go back; set this to {major}, with an image of that version");
        return Err(Path::spec().field("majorVersion").invalid(fix).into());
    };
    if running.major == Some(wanted) || (running.major.is_none() && running.image == spec.tablets.image) {
        return Ok(None);
    }
    let image = std::mem::replace(&mut spec.tablets.image, running.image.clone());
    spec.tablets.major_version = running.major;
    let Some(major) = running.major else {
        let why = "a major upgrade needs newer agents; restart the tablets, which keep their image meanwhile";
        return Err(Stall::of(Reason::OlderAgent, why));
    };
    let fix = match wanted.cmp(&major) {
        Ordering::Greater if image != running.image => return Ok(Some(Target { major: wanted, image })),
        Ordering::Greater => format!("{image} has PostgreSQL {major}; set image to one of {wanted} as well"),
        _ => format!(
            "the data is of PostgreSQL {major}, and cannot go back; set this to {major}, and image to {}",
            running.image
        ),
    };
    Err(Path::spec().field("majorVersion").invalid(fix).into())
}

/// Goes by the images' tags. Where they say too little, the first tablet's agent refuses to start the engine.
fn refusal_of_image(spec: &ShardSpec, running: &Version) -> Option<String> {
    let pools = spec.tablets.all_pools();
    if matches!(&pools[..], [pool] if pool.replicas == 1 && pool.storage.ephemeral) {
        // No data outlives its only pod.
        return None;
    }
    Release::of_image(&running.image)?
        .refusal_of(&Release::of_image(&spec.tablets.image)?, &spec.tablets.main_pool().config)
}

pub fn note_version(shard: &mut ShardState) {
    let leader = shard.record.leader().and_then(|leader| shard.tablet(leader));
    let is_guarded = shard.engine.has(Feature::MajorUpgrade)
        || shard.stored.version.is_some()
        || Release::of_image(&shard.spec.tablets.image).is_some();
    let Some(leader) = leader.filter(|_| is_guarded) else { return };
    let revision = shard.blueprint(&leader.member.pool).revision();
    let has_spec = leader.annotation(keys::REVISION) == Some(&revision);
    if let Some(report) = leader.report.as_ref().filter(|_| has_spec)
        && shard.record.upgrade_stage() != Some(&UpgradeStage::Recloning)
    {
        // A current agent reports no version until it has checked that the engine can open the data.
        let is_older = !leader.can(Capability::BASELINE);
        if report.status.major.is_some() || is_older {
            shard.stored.version =
                Some(Version { major: report.status.major, image: shard.spec.tablets.image.clone() });
        }
    }
}
