//! Lets transactions through to a shard's leader, holds them while it changes, and counts those that are open.

use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::Notify;

use crate::lock;

/// How long a client waits for a shard.
pub const WAIT_LIMIT: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Gate {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// The leader, or the last one while the gate is paused.
    leader: Option<SocketAddr>,
    /// The tablet that the record names as leader.
    recorded: Option<SocketAddr>,
    is_open: bool,
    is_retired: bool,
    /// Counts the pauses. A connection from before one may lead to a server that has stopped since.
    pauses: u64,
    /// How many transactions are open at each address.
    open: Vec<(SocketAddr, usize)>,
    connections: Vec<(SocketAddr, Weak<TcpStream>)>,
    /// The gates at which open transactions wait.
    waits: Vec<Weak<Wait>>,
}

/// Which transactions may pass a paused gate.
#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    New,
    /// It is open on another shard, where transactions that this shard's drain waits for may wait for its locks.
    Underway,
    /// It finishes a prepared transaction, whose locks may keep the leader that the record names from taking writes.
    Recovery,
}

/// The shard has been split, and its children have its keys.
#[derive(Debug)]
pub struct Retired;

/// One open transaction.
pub struct Pass {
    gate: Arc<Gate>,
    pub leader: SocketAddr,
    pub pauses: u64,
}

/// A transaction waits at this gate for as long as the value lives.
pub struct Wait(pub Arc<Gate>);

impl Gate {
    pub fn resume(&self, leader: SocketAddr) {
        self.change(|state| (state.leader, state.is_open) = (Some(leader), true));
    }

    pub fn pause(&self) {
        self.change(|state| (state.is_open, state.pauses) = (false, state.pauses + 1));
    }

    pub fn retire(&self) {
        self.change(|state| (state.is_open, state.is_retired) = (false, true));
    }

    pub fn note_record(&self, leader: Option<SocketAddr>) {
        lock(&self.state).recorded = leader;
    }

    /// Whether a transaction of [`Priority::Recovery`] would pass.
    pub fn can_recover(&self) -> bool {
        let state = lock(&self.state);
        state.is_open || state.recorded.is_some_and(|recorded| state.leader != Some(recorded))
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_waiters();
    }

    pub fn is_open(&self) -> bool {
        lock(&self.state).is_open
    }

    /// Returns as soon as the gate is not open.
    pub async fn paused(&self) {
        loop {
            let changed = self.changed.notified();
            if !self.is_open() {
                return;
            }
            changed.await;
        }
    }

    /// The leader's address, once for each open transaction.
    pub fn busy(&self) -> Vec<SocketAddr> {
        lock(&self.state).open.iter().flat_map(|&(address, count)| std::iter::repeat_n(address, count)).collect()
    }

    pub fn note_wait(&self, wait: &Arc<Wait>) {
        let waits = &mut lock(&self.state).waits;
        waits.retain(|it| it.strong_count() > 0);
        waits.push(Arc::downgrade(wait));
    }

    /// Whether an open transaction waits for another shard's leader.
    pub fn is_blocked(&self) -> bool {
        let waits = lock(&self.state).waits.clone();
        waits.iter().filter_map(Weak::upgrade).any(|wait| !wait.0.is_open())
    }

    /// Notes a connection, so that [`Gate::cut_off`] can end it.
    pub fn watch(&self, address: SocketAddr, connection: &Arc<TcpStream>) {
        let connections = &mut lock(&self.state).connections;
        connections.retain(|(_, it)| it.strong_count() > 0);
        connections.push((address, Arc::downgrade(connection)));
    }

    /// Ends the connections to earlier leaders. A leader whose node is lost never closes them.
    pub fn cut_off(&self) {
        let state = lock(&self.state);
        let stranded =
            state.connections.iter().filter(|(address, _)| state.is_retired || state.leader != Some(*address));
        stranded.filter_map(|(_, connection)| connection.upgrade()).for_each(|it| drop(it.shutdown(Shutdown::Both)));
    }

    pub fn try_enter(self: &Arc<Self>, priority: Priority) -> Result<Option<Pass>, Retired> {
        let mut state = lock(&self.state);
        if state.is_retired {
            return Err(Retired);
        }
        let next =
            state.recorded.filter(|it| priority == Priority::Recovery && !state.is_open && state.leader != Some(*it));
        let Some(leader) = next.or(state.leader) else { return Ok(None) };
        let may_pass = state.is_open || next.is_some();
        match state.open.iter_mut().find(|(address, _)| *address == leader) {
            // Once the count has reached zero, the leader may stop at any moment.
            Some((_, count)) if may_pass || priority != Priority::New => *count += 1,
            None if may_pass => state.open.push((leader, 1)),
            _ => return Ok(None),
        }
        Ok(Some(Pass { gate: self.clone(), leader, pauses: state.pauses }))
    }

    pub async fn enter(self: &Arc<Self>, priority: Priority) -> Result<Pass, Retired> {
        loop {
            let changed = self.changed.notified();
            if let Some(pass) = self.try_enter(priority)? {
                return Ok(pass);
            }
            changed.await;
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        lock(&self.gate.state).open.retain_mut(|(address, count)| {
            *count -= usize::from(*address == self.leader);
            *count > 0
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transaction_that_is_underway_passes_a_pause_only_until_the_drain_is_over() {
        let gate = Arc::new(Gate::default());
        let passes = |priority| gate.try_enter(priority).unwrap().is_some();
        gate.resume("10.0.0.1:5432".parse().unwrap());
        let open = gate.try_enter(Priority::New).unwrap();
        gate.pause();
        assert_eq!((passes(Priority::New), passes(Priority::Underway), gate.busy().len()), (false, true, 1));
        drop(open);
        assert_eq!((passes(Priority::Underway), gate.busy().len()), (false, 0));
    }
}
