//! The rollout state machine: gives tablets new pods. Broken ones go first, then followers one at a time, then the
//! leader after a switchover. Changes that need no new pod are in `reload`.

use api::keys;
use api::pod_settings::Settings;
use api::shard::Impact;
use protocol::{Capability, Cause, ConfigCheck, LockHolder, Verdict, digest};

use super::lock::Ticket;
use super::tablets::Tablet;
use super::{ShardState, Waits};
use crate::observe::{Pod, View};
use crate::plan::shard::{disruption, lock, objects};
use crate::plan::{Pass, Step, drift};

/// The state of a tablet that needs a new pod.
enum RolloutState<'t> {
    /// Its pod is on its way out already.
    Terminating,
    /// It is failing, unready or lagging, and the change may be the fix. It skips the lock and the health checks.
    Broken,
    /// Another outdated tablet goes first.
    Queued { behind: &'t str },
    /// Its running engine has yet to confirm that it would start with the new settings.
    CheckingSettings(ConfigCheck),
    /// It is next. Any config check stays in the record, so that the agent goes on reporting its verdict.
    Due(Option<ConfigCheck>),
}

impl<'w> ShardState<'_, 'w> {
    /// The desired tablets: the unhealthy first, and the leader last.
    pub fn in_update_order(&self) -> Vec<Tablet<'w>> {
        let mut tablets: Vec<Tablet> = self.tablets.iter().filter(|tablet| tablet.is_desired()).cloned().collect();
        tablets.sort_by_key(|tablet| (tablet.healthy, self.record.last_leader() == Some(&tablet.name)));
        tablets
    }

    /// The costliest change that a tablet has yet to take on.
    pub fn pending(&self, tablet: &Tablet) -> Option<Impact> {
        let pod = tablet.pod?;
        if !tablet.is_desired() {
            return None;
        }
        let blueprint = self.blueprint(&tablet.member.pool);
        if self.was_edited(&pod) || !has_revision(self, tablet, &pod) {
            return Some(Impact::Recreate);
        }
        let settings = blueprint.settings();
        let has_settings = pod.annotation(keys::SETTINGS) == Some(&settings);
        let engine_wants_restart = has_settings && tablet.status().is_some_and(|status| !status.restart_for.is_empty());
        if engine_wants_restart
            || self.restarts_for_resize(tablet)
            || pod.annotation(keys::RESTART_REVISION) != Some(&blueprint.restart_revision())
        {
            return Some(Impact::Restart);
        }
        let reported = tablet.report.as_ref().map(|report| &report.settings).filter(|digest| !digest.is_empty());
        let are_in_force = has_settings && reported.is_none_or(|reported| *reported == digest(&settings));
        (!are_in_force).then_some(Impact::Live)
    }

    /// Whether somebody has changed the engine's image since the pod was made. The generation alone cannot tell, since
    /// `kubectl debug` and resizes raise it too.
    fn was_edited(&self, pod: &Pod) -> bool {
        let original = pod.annotation(keys::ADMITTED).unwrap_or(&self.spec.tablets.image);
        pod.generation() > 1 && pod.engine_image().is_some_and(|image| image != original)
    }

    /// The engine's image, if it differs from the spec's in a pod that nobody has edited: a webhook has rewritten it.
    pub fn admitted_image<'p>(&self, tablet: &Tablet, pod: &Pod<'p>) -> Option<&'p str> {
        let image = pod.engine_image().filter(|image| *image != self.spec.tablets.image)?;
        (pod.generation() <= 1 && has_revision(self, tablet, pod)).then_some(image)
    }

    pub fn needs_new_pod(&self, tablet: &Tablet) -> bool {
        self.pending(tablet) > Some(Impact::Live)
    }
}

/// `awaits_updated` says that a tablet has been given the change and is not ready yet.
fn rollout_state<'t>(
    shard: &ShardState,
    pass: &mut Pass,
    tablet: &Tablet,
    pod: &Pod,
    ahead: Option<&'t str>,
    awaits_updated: bool,
) -> RolloutState<'t> {
    if pod.terminating() {
        return RolloutState::Terminating;
    }
    // Where the fault may pass by itself, the change is tried on one tablet only.
    if is_failing(shard, tablet)
        || (!awaits_updated && is_unready_or_lagging(shard, tablet) && !lock::is_regrouping(shard, pass))
    {
        return RolloutState::Broken;
    }
    if let Some(behind) = ahead {
        return RolloutState::Queued { behind };
    }
    match config_check(shard, pass, tablet, pod) {
        Some(config_check) if verdict(tablet, &config_check).is_none_or(|verdict| verdict.error.is_some()) => {
            RolloutState::CheckingSettings(config_check)
        }
        config_check => RolloutState::Due(config_check),
    }
}

pub fn roll_out(shard: &mut ShardState, pass: &mut Pass) -> (Option<Ticket>, Waits) {
    let tablets = shard.in_update_order();
    let (outdated, current): (Vec<&Tablet>, Vec<&Tablet>) =
        tablets.iter().partition(|tablet| shard.needs_new_pod(tablet));
    let mut awaits_updated = current.iter().any(|tablet| !tablet.is_ready());
    let (mut ahead, mut ticket, mut waits) = (None, None, Waits::new());
    *shard.record.edit().config_check = None;
    for tablet in outdated {
        let Some(pod) = tablet.pod else { continue };
        let wait = match rollout_state(shard, pass, tablet, &pod, ahead, awaits_updated) {
            RolloutState::Terminating => {
                awaits_updated = true;
                "its pod is shutting down".into()
            }
            RolloutState::Broken => {
                pass.delete(&pod);
                awaits_updated = true;
                "replacing its pod, which is broken".into()
            }
            RolloutState::Queued { behind } => format!("waiting for {behind} to go first"),
            RolloutState::CheckingSettings(config_check) => {
                *shard.record.edit().config_check = Some(config_check);
                "checking the new settings".into()
            }
            RolloutState::Due(config_check) => {
                *shard.record.edit().config_check = config_check;
                let wait;
                (ticket, wait) = evict(shard, pass, tablet, &pod);
                wait
            }
        };
        ahead = ahead.or(Some(tablet.name.as_str()));
        waits.insert(tablet.name.clone(), wait);
    }
    (ticket, waits)
}

fn evict(shard: &mut ShardState, pass: &mut Pass, tablet: &Tablet, pod: &Pod) -> (Option<Ticket>, String) {
    let holder = LockHolder::Restart { tablet: tablet.name.clone(), pod_uid: pod.uid().into() };
    match disruption::permit_disruption(shard, pass, tablet, holder, "rollout") {
        Ok(ticket) => {
            let successor = Some(objects::new_pod(shard, pass, tablet));
            pass.push(Step::Evict { pod: pod.name().into(), uid: pod.uid().into(), successor });
            (Some(ticket), "evicting its pod".into())
        }
        Err(wait) => (wait.ticket, wait.message),
    }
}

fn is_failing(shard: &ShardState, tablet: &Tablet) -> bool {
    // Some volumes grow only with a new pod, and no leader may be had before they do.
    let is_full = tablet.fault().is_some_and(|fault| fault.cause == Cause::DiskFull);
    (is_full && shard.known_leader().is_none()) || (tablet.failure.is_some() && !tablet.is_ready())
}

/// Whether the tablet is unready, or lags while all the others are ready.
fn is_unready_or_lagging(shard: &ShardState, tablet: &Tablet) -> bool {
    let mut others = shard.tablets.iter().filter(|other| other.is_desired() && other.name != tablet.name);
    let lags = !tablet.healthy && shard.known_leader().is_some_and(|leader| leader.name != tablet.name);
    !tablet.is_ready() || (lags && others.all(Tablet::is_ready))
}

fn has_revision(shard: &ShardState, tablet: &Tablet, pod: &Pod) -> bool {
    pod.annotation(keys::REVISION) == Some(&shard.blueprint(&tablet.member.pool).revision())
}

/// New settings that the running engine can check, because the next pod has the same programs and files.
fn config_check(shard: &ShardState, pass: &Pass, tablet: &Tablet, pod: &Pod) -> Option<ConfigCheck> {
    let running: Settings = serde_json::from_str(pod.annotation(keys::SETTINGS)?).ok()?;
    let config = shard.blueprint(&tablet.member.pool).config();
    if !tablet.can(Capability::BASELINE) || config == running.config || running.definition != shard.engine.definition {
        return None;
    }
    let is_alike = has_revision(shard, tablet, pod)
        || drift::has_same_engine_files(&Pod::of(&objects::new_pod(shard, pass, tablet)), pod);
    is_alike.then(|| ConfigCheck { tablet: tablet.name.clone(), config })
}

/// A tablet's answer to a config check.
pub fn verdict<'t>(tablet: &'t Tablet, config_check: &ConfigCheck) -> Option<&'t Verdict> {
    tablet.status()?.verdict.as_ref().filter(|verdict| verdict.config_check == digest(config_check))
}
