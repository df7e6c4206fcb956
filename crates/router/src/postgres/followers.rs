//! Finds the followers that keep up with their leaders, for the clients of `replicas-uri`.
//!
//! Each is given the form of a shard, with a gate and a pool of its own. Such a client's layout has it in its leader's place.

use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{sleep, timeout};

use super::config::Config;
use super::error::Result;
use super::pool::Pool;
use super::{Layout, Router, Shard};
use crate::lock;

/// A follower that takes longer to replay what its leader has is left out.
const LAG_LIMIT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// The leader's position, and who follows it. The record alone would not do, since pods' addresses get reused.
const STREAMING: &str = "SELECT json_build_array(pg_current_wal_flush_lsn(), \
    ARRAY(SELECT application_name FROM pg_stat_replication WHERE state = 'streaming'))";
const HAS_REPLAYED: &str = "SELECT NOT pg_is_in_recovery() OR pg_last_wal_replay_lsn() >= $1::pg_lsn";

#[derive(Default)]
pub struct Followers {
    /// None is asked anything until a client has come for them.
    is_wanted: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    fit: Vec<(SocketAddr, Arc<Shard>)>,
    /// Clients are spread over these.
    layouts: Vec<Arc<Layout>>,
}

impl Followers {
    pub fn all(&self) -> Vec<Arc<Shard>> {
        lock(&self.state).fit.iter().map(|(_, follower)| follower.clone()).collect()
    }

    /// `preference` spreads callers over the followers.
    pub fn layout(&self, leaders: &Layout, preference: usize) -> Arc<Layout> {
        let State { fit, layouts } = &mut *lock(&self.state);
        if layouts.is_empty() {
            let of = |leader| Vec::from_iter(fit.iter().map(|(_, it)| it).filter(|it| it.follows(leader)));
            let choices: Vec<_> = leaders.shards.iter().map(|leader| (leader, of(leader))).collect();
            let layout = |turn: usize| {
                let shards = choices.iter().map(|(leader, own)| own.iter().cycle().nth(turn).unwrap_or(leader));
                Layout::new(shards.map(|shard| Arc::clone(shard)).collect())
            };
            *layouts = (0..choices.iter().map(|(_, own)| own.len()).fold(1, usize::max)).map(layout).collect();
        }
        layouts[preference % layouts.len()].clone()
    }

    /// For when the leaders' layout has changed.
    pub fn keep_to(&self, leaders: &Layout) {
        self.retain(|_, follower| leaders.shards.iter().any(|leader| follower.follows(leader)));
        lock(&self.state).outdate();
    }

    /// Transactions that are open on the others go on.
    fn retain(&self, keeps: impl Fn(&SocketAddr, &Shard) -> bool) {
        let mut state = lock(&self.state);
        for (_, follower) in Vec::from_iter(state.fit.extract_if(.., |(address, follower)| !keeps(address, follower))) {
            state.outdate();
            follower.gate.retire();
        }
    }

    fn known(&self, leader: &Shard, address: SocketAddr) -> Option<Arc<Shard>> {
        let state = lock(&self.state);
        state.fit.iter().find(|(it, follower)| *it == address && follower.follows(leader)).map(|(_, it)| it.clone())
    }

    fn add(&self, address: SocketAddr, follower: Arc<Shard>) {
        let mut state = lock(&self.state);
        if state.fit.iter().all(|(it, _)| *it != address) {
            state.fit.push((address, follower));
            state.outdate();
        }
    }
}

impl State {
    fn outdate(&mut self) {
        self.layouts.drain(..).for_each(|layout| layout.outdate());
    }
}

/// Returns once a follower has replayed its leader's log up to a position.
pub async fn replay(config: &Config, follower: &Arc<Shard>, position: &str) -> Result {
    let mut pause = POLL_INTERVAL;
    while config.query(follower, "postgres", HAS_REPLAYED, &[position]).await?.text()? != "t" {
        sleep(pause).await;
        pause += pause / 4;
    }
    Ok(())
}

/// The first client waits a moment for the first check, so that it need not begin on the leaders.
pub async fn want(router: &Router, leaders: Arc<Layout>) {
    if !router.followers.is_wanted.swap(true, Relaxed) && leaders.is_sharded() {
        drop(timeout(LAG_LIMIT / 5, check(router, leaders)).await);
    }
}

pub async fn check(router: &Router, leaders: Arc<Layout>) -> Result {
    let wanted = leaders.shards.iter().filter(|_| router.followers.is_wanted.load(Relaxed));
    join_all(wanted.map(|leader| check_shard(router, leader))).await;
    Ok(())
}

async fn check_shard(router: &Router, leader: &Arc<Shard>) {
    let (Router { config, followers, .. }, is_trimming) = (router, leader.is_trimming());
    let streaming = async { config.query(leader, "postgres", STREAMING, &[]).await?.json::<(String, Vec<String>)>() };
    // While nobody leads, the followers that answer go on serving.
    let (position, names) = timeout(LAG_LIMIT / 5, streaming).await.ok().and_then(Result::ok).unzip();
    let candidates = leader.followers().into_iter().filter(|tablet| match &names {
        Some(names) => names.contains(&tablet.name),
        None => followers.known(leader, tablet.address).is_some(),
    });
    let addresses: Vec<SocketAddr> = candidates.map(|tablet| tablet.address).collect();
    followers.retain(|address, follower| !follower.follows(leader) || addresses.contains(address));
    let check = async |address| {
        let pool = || Pool::new(config.current().given.connections as usize);
        let follower = followers.known(leader, address).unwrap_or_else(|| leader.follower(address, pool()));
        match timeout(LAG_LIMIT, replay(config, &follower, position.as_deref().unwrap_or("0/0"))).await {
            Ok(Ok(())) => {
                // It has replayed the trim only if that was over before the position was read.
                follower.set_trimming(if position.is_some() { is_trimming } else { follower.is_trimming() });
                followers.add(address, follower);
            }
            _ => followers.retain(|it, _| *it != address),
        }
    };
    join_all(addresses.into_iter().map(check)).await;
}
