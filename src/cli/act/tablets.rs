//! `drain` and `replace`.

use api::engine::Feature;
use api::{Component, Key, Kind, Object, Reason, State, keys};
use planner::observe::{Shard, View, components};

use super::{Progress, Session, now, unpaused};
use crate::cli::Result;

#[derive(clap::Args)]
pub struct Drain {
    /// The tablet's pod
    tablet: String,
    /// Withdraw the request
    #[arg(long)]
    undo: bool,
}

#[derive(clap::Args)]
pub struct Replace {
    /// The tablet's pod
    tablet: String,
}

/// A tablet's pod, and its Shard.
async fn find(session: &Session, tablet: &str) -> Result<(Key, Object)> {
    let pod = session.get(&Kind::Pod.key(tablet.trim_start_matches("pod/"))).await?;
    let shard =
        pod.label(keys::TABLET).and(pod.label(keys::SHARD)).ok_or_else(|| format!("{} is not a tablet", pod.key()))?;
    Ok((pod.key(), unpaused(&session.get(&Kind::Shard.key(shard)).await?)?.clone()))
}

fn part(shard: &Object, name: &str) -> Option<Component> {
    components(shard).into_iter().find(|part| part.name == name)
}

pub async fn drain(session: &Session, options: &Drain) -> Result {
    let (pod, shard) = find(session, &options.tablet).await?;
    session.annotate(&pod, keys::DRAIN, (!options.undo).then(now).as_deref()).await?;
    let judge = async |pod: &Object| {
        let name = pod.name();
        Ok(match (options.undo, pod.annotation(keys::DRAIN_STATE)) {
            (true, None) => Progress::Done(format!("{name} is back in service")),
            (false, Some("Finished")) => {
                Progress::Done(format!("{name} is drained; delete its pod, or withdraw this with --undo"))
            }
            _ => {
                let part =
                    part(&session.get(&shard.key()).await?, name).filter(|part| part.reason != Reason::Ready.as_str());
                Progress::Waiting(part.map_or_else(|| "waiting for the operator".into(), |part| part.message))
            }
        })
    };
    session.follow(&pod, judge).await
}

pub async fn replace(session: &Session, options: &Replace) -> Result {
    let (pod, before) = find(session, &options.tablet).await?;
    if Shard::of(&before).status.features_off.contains(&format!("{:?}", Feature::Replication)) {
        return Err(
            format!("the Engine of {} has no replication, so there is nothing to clone with", before.key()).into()
        );
    }
    session.annotate(&pod, keys::REPLACE, Some(&now())).await?;
    let judge = async |shard: &Object| {
        let added = components(shard).into_iter().find(|new| part(&before, &new.name).is_none());
        Ok(match (part(shard, &pod.name), added) {
            (None, Some(added)) => Progress::Done(format!("{} has taken the place of {}", added.name, pod.name)),
            (None, None) => Progress::Done(format!("{} is gone", pod.name)),
            (_, Some(added)) if added.state == State::Failed => {
                Progress::Failed(format!("{}: {}", added.name, added.message))
            }
            (Some(old), _) if old.reason == Reason::TurningDown.as_str() => Progress::Waiting(old.message),
            (Some(_), _) => Progress::Waiting("waiting for the operator".into()),
        })
    };
    session.follow(&before.key(), judge).await
}
