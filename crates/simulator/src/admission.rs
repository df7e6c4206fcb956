//! What a real cluster does to writes: policies refuse them, and webhooks fail or change them.

use std::time::Duration;

use api::quantity::amount;
use api::{Kind, Object, text};
use fastrand::Rng;
use planner::plan::Step;
use planner::plan::execute::Failure;

pub const MIRROR: &str = "mirror/";
const SMALLEST_VOLUME: &str = "5Gi";

#[derive(Clone, Default)]
pub struct Admission {
    /// Every write of this kind fails so.
    pub outage: Option<(Kind, Failure)>,
    /// Whether a webhook points images at a mirror, and raises small volumes to a minimum.
    pub mutates: bool,
}

pub fn refusal() -> Failure {
    Failure::Refused("denied by a policy".into())
}

pub fn server_error() -> Failure {
    Failure::Delayed { message: "failed calling webhook".into(), retry_after: None }
}

pub fn any_failure(rng: &mut Rng) -> Failure {
    let throttled = Failure::Delayed { message: "too many requests".into(), retry_after: Some(Duration::from_secs(1)) };
    rng.choice([refusal(), server_error(), throttled]).unwrap()
}

impl Admission {
    /// The step as it reaches storage.
    pub fn admit(&self, step: &Step) -> Result<Step, Failure> {
        if let Some((_, failure)) = self.outage.as_ref().filter(|(kind, _)| *kind == step.key().kind) {
            return Err(failure.clone());
        }
        let mut step = step.clone();
        if self.mutates
            && let Step::Create(object) | Step::Apply(object) = &mut step
        {
            mutate(object);
        }
        Ok(step)
    }
}

fn mutate(object: &mut Object) {
    let containers = match object.kind {
        Kind::Pod => object.body.pointer_mut("/spec/containers"),
        _ => object.body.pointer_mut("/spec/template/spec/containers"),
    };
    for container in containers.and_then(|list| list.as_array_mut()).into_iter().flatten() {
        container["image"] = format!("{MIRROR}{}", text(&container["image"]).trim_start_matches(MIRROR)).into();
    }
    if let Some(size) = object.body.pointer_mut("/spec/resources/requests/storage")
        && amount(text(size)) < amount(SMALLEST_VOLUME)
    {
        *size = SMALLEST_VOLUME.into();
    }
}
