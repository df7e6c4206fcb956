//! Follows one shard's leader, and opens and closes the shard's gate. The decisions are a pooler's.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use agent::exchange::{self, RecordConsumer, TICK};
use agent::pooler::calls::{self, Caller};
use agent::pooler::state::{Action, PoolerState};
use agent::{Options, Shared, pause};
use engines::postgres::standby_name;
use protocol::{Member, ShardRecord};
use runtime::client::Client;
use tokio::sync::Notify;

use crate::topology::{Quorum, Shard, Tablet};

/// Every client of the shard waits while transactions are counted, so the last one's end has to be seen soon.
const COUNT_INTERVAL: Duration = Duration::from_millis(1);

pub struct Link {
    pub caller: Caller,
    /// The engine's.
    port: u16,
    /// Whether the record says that the shard has no copies of its siblings' rows.
    is_trimmed: bool,
    recorded_leader: Option<SocketAddr>,
    followers: Vec<Tablet>,
    quorum: Quorum,
    pub was_split: bool,
    pub has_led: bool,
}

impl Link {
    pub fn new(pod: &Options, port: u16) -> Arc<Shared<Self>> {
        let caller = Caller::new(PoolerState::new(&pod.name, Duration::ZERO));
        let (is_trimmed, recorded_leader, followers, quorum, was_split, has_led) = Default::default();
        Shared::new(Self { caller, port, is_trimmed, recorded_leader, followers, quorum, was_split, has_led })
    }

    fn server_at(&self, address: &str) -> Option<SocketAddr> {
        Some(SocketAddr::new(address.parse().ok()?, self.port))
    }
}

/// A new leader may take writes before the record has a quorum that names it. Its predecessor then takes its place.
fn quorum(record: &ShardRecord) -> Quorum {
    let Some(last) = record.quorums.last() else { return Quorum::default() };
    let is_member = |name: &&String| last.members.contains(name) || last.leader.as_ref() == Some(name);
    let followers = record.tablets.keys().filter(|name| record.last_leader() != Some(name));
    let (members, others): (Vec<&String>, Vec<&String>) = followers.partition(is_member);
    let address = |name: &&String| record.tablets.get(*name)?.address.as_ref()?.parse().ok();
    let outsiders = others.len() + record.targets().count();
    Quorum { acks: last.acks, members: members.iter().filter_map(address).collect(), outsiders }
}

impl AsMut<Caller> for Link {
    fn as_mut(&mut self) -> &mut Caller {
        &mut self.caller
    }
}

impl RecordConsumer for Link {
    fn take_record(&mut self, record: ShardRecord, _: Option<Duration>, rebuilt: bool, _: Duration) {
        self.is_trimmed = record.trim.is_none() && record.parent.is_none() && !record.is_bootstrapping();
        let leader = record.leader().and_then(|leader| record.tablets.get(leader)?.address.as_deref());
        self.recorded_leader = leader.and_then(|it| self.server_at(it));
        let follower = |(name, member): (&String, &Member)| {
            let serves = record.leader() != Some(name) && member.belongs() && !member.is_upgrade_replica();
            let address = self.server_at(member.address.as_ref().filter(|_| serves)?)?;
            Some(Tablet { name: standby_name(name, record.term), address })
        };
        self.followers = record.tablets.iter().filter_map(follower).collect();
        self.quorum = quorum(&record);
        self.was_split = record.was_split();
        self.caller.state.on_record(record, rebuilt);
    }

    fn doubts_watch(&self, now: Duration) -> bool {
        self.caller.state.needs_uncached_read(now)
    }
}

/// `pod` names the shard. `cut_over` is notified when the shard first leads, and when it has been split.
pub async fn follow<P>(
    link: Arc<Shared<Link>>,
    shard: Arc<Shard<P>>,
    client: Client,
    pod: Options,
    cut_over: Arc<Notify>,
) {
    let steer = async {
        let (mut news, mut told) = (link.subscribe(), (false, false));
        loop {
            let (has_acted, wants_count, seen) = link.with(|link, now| {
                shard.set_trimming(!link.is_trimmed);
                shard.gate.note_record(link.recorded_leader);
                shard.set_followers(&link.followers);
                shard.set_quorum(link.quorum.clone());
                (act(link, &shard, now), link.caller.state.wants_count(now), (link.has_led, link.was_split))
            });
            if std::mem::replace(&mut told, seen) != seen {
                cut_over.notify_one();
            }
            if wants_count {
                link.update(|link, _| {
                    link.caller.state.is_blocked = shard.gate.is_blocked();
                    link.caller.state.on_count(shard.gate.busy().iter().map(|it| it.ip().to_string()).collect())
                });
                tokio::time::sleep(COUNT_INTERVAL).await;
            } else if !has_acted {
                pause(&mut news, TICK).await;
            }
        }
    };
    tokio::join!(steer, calls::call_tablets(link.clone()), exchange::follow_record(&link, client, &pod));
}

/// Returns whether there was anything to do.
fn act<P>(link: &mut Link, shard: &Shard<P>, now: Duration) -> bool {
    let Some(action) = link.caller.state.next(now) else { return false };
    match &action {
        Action::Start | Action::Pause => shard.gate.pause(),
        Action::Resume(address) => {
            link.server_at(address).into_iter().for_each(|leader| shard.gate.resume(leader));
            link.has_led = true;
            tracing::info!(shard = shard.name, "resumed, with the leader at {address}");
        }
        Action::CutOff(_) => shard.gate.cut_off(),
        Action::TurnAway | Action::Exit => {}
    }
    link.caller.state.on_done(action, now);
    true
}
