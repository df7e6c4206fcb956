//! The API server, and operators that die between writes, lose replies, read stale caches and run two at a time.

use std::collections::BTreeMap;

use api::{Key, Kind, Object, text};
use fastrand::Rng;
use jiff::Timestamp;
use planner::plan::execute::Execution;
use planner::plan::preview::Store;
use planner::plan::{self, Plan, Step};

use crate::admission::{self, Admission};
use crate::hashes::PlanHash;

#[derive(Clone, Copy, Default)]
pub struct Trace(pub bool);

/// Looks at the store after a write that took effect.
pub type Check<'a> = &'a mut dyn FnMut(&Step, &Store);

#[derive(Clone)]
pub struct Control {
    pub store: Store,
    pub admission: Admission,
    /// Of every plan so far.
    pub hash: PlanHash,
    /// How many plans there have been, which seeds the secrets of the next.
    plans: u64,
    trace: Trace,
    pub down: bool,
    /// For the next plans, last first: how many writes each gets through.
    cuts: Vec<usize>,
    /// What the caches of the second operator show, and whether it is at work.
    frozen: Vec<Object>,
    stalled: Vec<Kind>,
    rival_runs: bool,
    /// The plans of an operator that was paused before it could act on them.
    paused: Vec<Execution>,
    /// The state for which each subject was last planned, and when time alone would have it planned again.
    planned: BTreeMap<Key, (u64, Option<Timestamp>)>,
}

impl Default for Control {
    fn default() -> Self {
        let mut store = Store::new("test", Vec::new(), Timestamp::UNIX_EPOCH);
        // Each secret differs from the last, so that one which is generated twice shows.
        store.world.random = |bytes| Some((0..bytes).map(|_| fastrand::u8(..)).collect());
        Self {
            store,
            admission: Admission::default(),
            hash: PlanHash::default(),
            plans: 0,
            trace: Trace::default(),
            down: false,
            cuts: Vec::new(),
            frozen: Vec::new(),
            stalled: Vec::new(),
            rival_runs: false,
            paused: Vec::new(),
            planned: BTreeMap::new(),
        }
    }
}

impl Control {
    pub fn traced(self, trace: Trace) -> Self {
        Self { trace, ..self }
    }

    pub fn die_after(&mut self, writes: usize) {
        self.note(|| format!("the operator dies after {writes} writes"));
        self.cuts = vec![writes];
    }

    pub fn note(&self, line: impl FnOnce() -> String) {
        if self.trace.0 {
            println!("{:>8.2}s  {}", self.store.world.now.as_millisecond() as f64 / 1000.0, line());
        }
    }

    fn subjects(&self) -> Vec<Key> {
        [Kind::Cluster, Kind::Scheduler, Kind::Shard]
            .into_iter()
            .flat_map(|kind| self.store.of_kind(kind))
            .map(Object::key)
            .collect()
    }

    /// One fault of the operator or the API server. `kinds` are those whose watch may stall, or whose writes may fail.
    pub fn misbehave(&mut self, rng: &mut Rng, kinds: &[Kind], check: Check) {
        let what = match rng.u8(..7) {
            // A lost reply to the commit has the same effect: the write stands, and nothing that rests on it follows.
            0 | 1 => {
                self.cuts = (0..rng.usize(2..6)).map(|_| rng.usize(..4)).collect();
                format!("the operator dies, or loses the reply, after {:?} writes", self.cuts)
            }
            2 if self.frozen.is_empty() => {
                self.stalled = kinds.iter().copied().filter(|_| rng.bool()).collect();
                self.frozen = self.stalled.iter().flat_map(|kind| self.store.of_kind(*kind)).cloned().collect();
                format!("a second operator's watches of {:?} stall", self.stalled)
            }
            2 | 3 if !self.frozen.is_empty() => {
                self.rival_runs = true;
                "the second operator acts on its stale caches".into()
            }
            5 => {
                self.admission.outage = Some((*rng.choice(kinds).unwrap(), admission::any_failure(rng)));
                format!("writes fail: {:?}", self.admission.outage)
            }
            6 => {
                self.admission.mutates = true;
                "a webhook begins to change images and volumes".into()
            }
            _ if self.paused.is_empty() => {
                self.paused = self.subjects().iter().map(|subject| self.begin(subject).0).collect();
                "an operator plans, and is paused".into()
            }
            _ => {
                self.note(|| "the paused operator carries on".into());
                return self.resume(check);
            }
        };
        self.note(|| what);
    }

    fn resume(&mut self, check: Check) {
        for execution in std::mem::take(&mut self.paused) {
            self.run(execution, usize::MAX, check);
        }
    }

    /// Ends every fault, once each has had its last effect. A mutating webhook is no fault, and stays.
    pub fn heal(&mut self, check: Check) {
        self.down = false;
        self.admission.outage = None;
        self.rival_runs = !self.frozen.is_empty();
        self.resume(check);
        self.cuts.clear();
        self.reconcile(check);
    }

    pub fn reconcile(&mut self, check: Check) {
        if self.down {
            return;
        }
        if std::mem::take(&mut self.rival_runs) {
            self.note(|| "second operator:".into());
            let stale: Vec<Execution> = self.subjects().iter().map(|subject| self.begin_stale(subject)).collect();
            for execution in stale {
                self.run(execution, usize::MAX, check);
            }
            self.note(|| "first operator:".into());
        }
        for subject in self.subjects() {
            let (version, now) = (self.store.version, self.store.world.now);
            if self
                .planned
                .get(&subject)
                .is_some_and(|(seen, wake)| *seen == version && wake.is_none_or(|wake| wake > now))
            {
                continue;
            }
            let ((execution, wake), cut) = (self.begin(&subject), self.cuts.pop());
            let is_done = self.run(execution, cut.unwrap_or(usize::MAX), check) && cut.is_none();
            self.planned.insert(subject, (if is_done { version } else { 0 }, wake));
        }
    }

    /// Plans from the store, or from an operator's own view of it.
    fn plan(&mut self, subject: &Key, view: Option<&Store>) -> Plan {
        let view = view.unwrap_or(&self.store);
        self.plans += 1;
        fastrand::seed(self.plans);
        let plan = plan::plan(subject, &view.world);
        self.hash.add_plan(subject, &view.world, &plan);
        self.note(|| format!("{subject} is planned; the hash is {}", self.hash));
        plan
    }

    /// Also returns the plan's wake time.
    pub fn begin(&mut self, subject: &Key) -> (Execution, Option<Timestamp>) {
        let plan = self.plan(subject, None);
        let wake = plan.wake;
        (Execution::new(subject, &self.store.world, plan), wake)
    }

    /// Like the real operator, it asks the API server only for what it looks up by name and its cache lacks.
    fn begin_stale(&mut self, subject: &Key) -> Execution {
        let mut view = self.store.clone();
        view.world.objects.retain(|key, _| !self.stalled.contains(&key.kind));
        view.world.objects.extend(self.frozen.iter().map(|object| (object.key(), Some(object.clone()))));
        loop {
            let plan = self.plan(subject, Some(&view));
            let found: Vec<Object> = plan.unknown(&view.world).filter_map(|key| self.store.at(key)).cloned().collect();
            if found.is_empty() {
                return Execution::new(subject, &view.world, plan);
            }
            view.world.objects.extend(found.into_iter().map(|object| (object.key(), Some(object))));
        }
    }

    /// The operator dies after `writes` writes. Returns whether every step took effect.
    pub fn run(&mut self, mut execution: Execution, mut writes: usize, check: Check) -> bool {
        while let Some(step) = execution.next_step() {
            if step.key().kind == Kind::Event {
                continue;
            }
            if writes == 0 {
                return false;
            }
            writes -= 1;
            let result = self.admission.admit(&step).and_then(|admitted| self.store.write(&admitted));
            match &result {
                Ok(_) => {
                    self.note(|| format!("  {} {}{}", step.verb(), step.key(), gist(&step)));
                    every_wait_names_its_cause(&step);
                    check(&step, &self.store);
                }
                Err(failure) => self.note(|| format!("  {} {}: {failure}", step.verb(), step.key())),
            }
            execution.report(step, result);
        }
        execution.finish().is_ok()
    }

    /// Whether everything is ready, and the operator has seen all that there is and found nothing to write.
    pub fn is_converged(&self) -> bool {
        let is_ready = |subject| {
            self.store.at(subject).is_some_and(|object| object.observed() && object.true_condition("Ready").is_some())
        };
        self.subjects().iter().all(|subject| {
            self.planned.get(subject).is_some_and(|(seen, _)| *seen == self.store.version)
                && is_ready(subject)
                && self.store.plan(subject).writes().next().is_none()
        })
    }

    #[track_caller]
    pub fn assert_converged(&self) {
        let subjects = self.subjects();
        let statuses = subjects.iter().filter_map(|subject| {
            Some(format!("{subject}: {}", self.store.at(subject)?.condition("Ready")?["message"]))
        });
        assert!(self.is_converged(), "guarantee 9: it does not converge; {}", statuses.collect::<Vec<_>>().join("; "));
    }
}

fn every_wait_names_its_cause(step: &Step) {
    if let Step::SetStatus(object) = step {
        let ready = object.condition("Ready").unwrap();
        let named =
            !text(&ready["reason"]).is_empty() && text(&ready["message"]).trim_end().ends_with(|last| last != ':');
        assert!(ready["status"] == "True" || named, "guarantee 8: {} waits without a cause", object.key());
    }
}

fn gist(step: &Step) -> String {
    match step {
        Step::SetStatus(object) => {
            format!(": {}", object.condition("Ready").map_or("", |ready| text(&ready["message"])))
        }
        Step::Patch { patch, .. } if patch["data"]["record"].is_string() => {
            format!(": {}", text(&patch["data"]["record"]))
        }
        _ => String::new(),
    }
}
