//! The work queue. Unlike kube-runtime's it has an urgent lane, and it serves resources that do not exist, which is
//! how a request for an unknown shard gets its answer.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{sync::Notify, time::Instant};

use super::Subject;

const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Normal,
    Urgent,
}

/// When a subject should be reconciled again, unless something changes sooner.
pub enum Next {
    Idle,
    After(Duration),
    Backoff,
}

#[derive(Default)]
struct Slot {
    /// The lane in which it waits, or will once it has stopped running.
    wanted: Option<Lane>,
    running: bool,
    failures: u32,
    timer: Option<Instant>,
}

#[derive(Default)]
struct Inner {
    slots: HashMap<Subject, Slot>,
    /// A subject that moved up to the urgent lane leaves an entry behind, which is skipped.
    urgent: VecDeque<Subject>,
    normal: VecDeque<Subject>,
    timers: BTreeSet<(Instant, Subject)>,
    /// A standby queues work and hands none out.
    active: bool,
    closed: bool,
}

#[derive(Default)]
pub struct Queue {
    inner: Mutex<Inner>,
    changed: Notify,
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, subject: Subject, lane: Lane) {
        self.lock().add(subject, lane);
        self.changed.notify_waiters();
    }

    pub fn set_active(&self, active: bool) {
        self.lock().active = active;
        self.changed.notify_waiters();
    }

    pub fn close(&self) {
        self.lock().closed = true;
        self.changed.notify_waiters();
    }

    /// Whether it hands work out, and how much waits in each lane.
    pub fn load(&self) -> (bool, [(&'static str, usize); 2]) {
        let inner = self.lock();
        (inner.active, [("urgent", inner.urgent.len()), ("normal", inner.normal.len())])
    }

    pub fn has_urgent(&self, subject: &Subject) -> bool {
        self.lock().slots.get(subject).is_some_and(|slot| slot.wanted == Some(Lane::Urgent))
    }

    /// The next subject from `least` or a more urgent lane. No subject is given to two workers at once.
    pub async fn take(&self, least: Lane) -> Option<Subject> {
        loop {
            let changed = self.changed.notified();
            let due = {
                let mut inner = self.lock();
                if inner.closed {
                    return None;
                }
                if inner.active
                    && let Some(subject) = inner.take(least)
                {
                    return Some(subject);
                }
                inner.timers.first().map(|(due, _)| *due).filter(|_| inner.active && least == Lane::Normal)
            };
            match due {
                Some(due) => drop(tokio::time::timeout_at(due, changed).await),
                None => changed.await,
            }
        }
    }

    pub fn finish(&self, subject: Subject, next: Next) {
        let mut inner = self.lock();
        let mut slot = inner.slots.remove(&subject).unwrap_or_default();
        if let Some(due) = slot.timer {
            inner.timers.remove(&(due, subject.clone()));
        }
        let (delay, failures) = match next {
            Next::Idle => (None, 0),
            Next::After(delay) => (Some(delay), 0),
            Next::Backoff => (Some((FIRST_BACKOFF * (1 << slot.failures.min(10))).min(MAX_BACKOFF)), slot.failures + 1),
        };
        let timer = delay.and_then(|delay| Instant::now().checked_add(delay));
        if let Some(due) = timer {
            inner.timers.insert((due, subject.clone()));
            inner.slots.insert(subject.clone(), Slot { timer, failures, ..Slot::default() });
        }
        if let Some(lane) = slot.wanted.take() {
            inner.add(subject, lane);
        }
        drop(inner);
        self.changed.notify_waiters();
    }
}

impl Inner {
    fn add(&mut self, subject: Subject, lane: Lane) {
        let slot = self.slots.entry(subject.clone()).or_default();
        if slot.wanted < Some(lane) {
            slot.wanted = Some(lane);
            match lane {
                _ if slot.running => {}
                Lane::Urgent => self.urgent.push_back(subject),
                Lane::Normal => self.normal.push_back(subject),
            }
        }
    }

    fn take(&mut self, least: Lane) -> Option<Subject> {
        while least == Lane::Normal
            && self.timers.first().is_some_and(|(due, _)| *due <= Instant::now())
            && let Some((_, subject)) = self.timers.pop_first()
        {
            self.add(subject, Lane::Normal);
        }
        loop {
            let subject = self
                .urgent
                .pop_front()
                .or_else(|| (least == Lane::Normal).then(|| self.normal.pop_front()).flatten())?;
            if let Some(slot) = self.slots.get_mut(&subject).filter(|slot| slot.wanted.is_some() && !slot.running) {
                (slot.wanted, slot.running) = (None, true);
                return Some(subject);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::api::object::Kind;

    fn shard(name: &str) -> Subject {
        Subject { namespace: "default".into(), key: Kind::Shard.key(name) }
    }

    #[tokio::test]
    async fn an_urgent_subject_overtakes_the_backlog_and_runs_once() {
        let queue = Queue::default();
        queue.set_active(true);
        [("a", Lane::Normal), ("b", Lane::Normal), ("b", Lane::Urgent)]
            .into_iter()
            .for_each(|(name, lane)| queue.add(shard(name), lane));
        assert_eq!(queue.take(Lane::Normal).await, Some(shard("b")));
        queue.finish(shard("b"), Next::Idle);
        assert_eq!(queue.take(Lane::Urgent).now_or_never(), None);
        assert_eq!(queue.take(Lane::Normal).await, Some(shard("a")));
        assert_eq!(queue.take(Lane::Normal).now_or_never(), None);
    }

    #[tokio::test]
    async fn a_standby_keeps_its_work_until_it_is_active() {
        let queue = Queue::default();
        queue.add(shard("a"), Lane::Urgent);
        assert_eq!(queue.take(Lane::Normal).now_or_never(), None);
        queue.set_active(true);
        assert_eq!(queue.take(Lane::Normal).await, Some(shard("a")));
    }

    #[tokio::test]
    async fn a_change_during_a_reconcile_causes_another_after_it() {
        let queue = Queue::default();
        queue.set_active(true);
        queue.add(shard("a"), Lane::Normal);
        queue.take(Lane::Normal).await;
        queue.add(shard("a"), Lane::Normal);
        assert_eq!(queue.take(Lane::Normal).now_or_never(), None);
        queue.finish(shard("a"), Next::Idle);
        assert_eq!(queue.take(Lane::Normal).await, Some(shard("a")));
    }
}
