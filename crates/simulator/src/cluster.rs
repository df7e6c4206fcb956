//! A Cluster that migrates before its pods start, while its spec is edited and reverted.

use std::sync::LazyLock;

use api::{Key, Kind, Object, keys, names};
use fastrand::Rng;
use planner::plan::execute::Execution;
use planner::plan::preview::{Store, ideal};
use planner::plan::{self, Step};
use serde_json::{Value, json};

use crate::admission::MIRROR;
use crate::control::{Control, Trace};
use crate::hashes::PlanHash;

static UP: LazyLock<Control> = LazyLock::new(|| {
    let mut control = Control::default();
    release(&mut control, 0);
    settle(&mut control, &mut Checker::default());
    control
});

fn release(control: &mut Control, version: u8) {
    let pod = |image: Value| json!({"spec": {"containers": [{"name": "main", "image": image}]}});
    let process = json!({"updateStrategy": "Recreate", "dependsOn": ["archive"], "template": pod(format!("app:{version}").into())});
    let hook = |name: &str, run: &str| json!({"name": name, "run": run, "template": pod("tool".into())});
    let (mut workers, mut scheduler) = (process.clone(), process);
    (workers["name"], scheduler["archive"]) =
        ("workers".into(), json!({"dependsOn": [], "template": pod(Value::Null)}));
    let spec = json!({"exec": [workers], "scheduler": scheduler, "jobs": [hook("enter", "BeforeUpdate"), hook("leave", "AfterUpdate")]});
    control.note(|| format!("the spec moves to app:{version}"));
    control.store.patch(Kind::Cluster.key("shop"), &json!({"spec": spec}));
}

fn image(object: &Object) -> &str {
    object.text("/spec/template/spec/containers/0/image").unwrap().trim_start_matches(MIRROR)
}

struct Checker {
    /// The image of the last migration.
    schema: String,
    /// Its Job and the schema before it, until that has had the time to run.
    queued: Option<(Key, String)>,
    /// Between the jobs that run before and after an update.
    in_safe_mode: bool,
    /// The images that the spec has named since it named the schema's.
    asked_for: Vec<String>,
}

impl Default for Checker {
    fn default() -> Self {
        Self { schema: String::new(), queued: None, in_safe_mode: false, asked_for: vec!["app:0".into()] }
    }
}

impl Checker {
    fn wrote(&mut self, step: &Step, store: &Store) {
        match step {
            Step::Create(job) if job.kind == Kind::Job => match job.label(keys::COMPONENT).unwrap() {
                "archive" => self.migrate(job, store),
                hook => self.in_safe_mode = hook == "enter",
            },
            Step::Delete { key, .. } => {
                if let Some((_, before)) = self.queued.take_if(|(job, _)| job == key) {
                    self.schema = before;
                }
            }
            Step::Apply(set) if set.kind == Kind::StatefulSet && set.count("/spec/replicas") > 0 => {
                assert_eq!(image(set), self.schema, "order: {} starts on another version's schema", set.name());
            }
            _ => {}
        }
    }

    fn migrate(&mut self, job: &Object, store: &Store) {
        let to = image(job);
        assert_ne!(to, self.schema, "guarantee 6: a migration runs twice");
        assert!(self.in_safe_mode || self.schema.is_empty(), "order: a migration runs outside an update");
        let position = self.asked_for.iter().position(|asked| asked == to);
        self.asked_for.drain(..position.expect("guarantee 6: a migration goes back to a spec that was replaced"));
        let running =
            store.of_kind(Kind::StatefulSet).find(|set| set.count("/status/replicas") > 0 && image(set) != to);
        assert!(running.is_none(), "order: {running:?} runs beside a migration");
        self.queued = Some((job.key(), std::mem::replace(&mut self.schema, to.into())));
    }
}

fn round(control: &mut Control, checker: &mut Checker) {
    control.reconcile(&mut |step, store| checker.wrote(step, store));
    ideal::respond(&mut control.store);
    checker.queued = None;
}

fn settle(control: &mut Control, checker: &mut Checker) {
    for _ in 0..80 {
        round(control, checker);
        if control.is_converged() {
            break;
        }
    }
    control.assert_converged();
}

pub fn schedule(rng: &mut Rng, trace: Trace) -> PlanHash {
    let (mut control, mut checker) =
        (UP.clone().traced(trace), Checker { schema: "app:0".into(), ..Checker::default() });
    for edit in 0..rng.usize(1..4) {
        let version = rng.u8(u8::from(edit == 0)..3);
        release(&mut control, version);
        checker.asked_for.push(format!("app:{version}"));
        for _ in 0..rng.usize(..20) {
            if rng.u8(..4) == 0 {
                let kinds = [Kind::Cluster, Kind::Scheduler, Kind::ConfigMap, Kind::StatefulSet, Kind::Pod, Kind::Job];
                control.misbehave(rng, &kinds, &mut |step, store| checker.wrote(step, store));
            }
            round(&mut control, &mut checker);
        }
    }
    control.heal(&mut |step, store| checker.wrote(step, store));
    settle(&mut control, &mut checker);
    let wanted = checker.asked_for.last().unwrap();
    assert!(
        checker.schema == *wanted && control.store.of_kind(Kind::StatefulSet).all(|set| image(set) == wanted),
        "order: it ends on {}",
        checker.schema
    );
    assert!(!checker.in_safe_mode, "order: the job after the update never ran");
    control.hash
}

/// The plan of an operator whose watches of `kinds` stalled at `before`.
fn plan_with_stale(now: &Store, before: &Store, kinds: &[Kind], subject: Kind) -> Execution {
    let mut view = now.clone();
    view.world.objects.retain(|key, _| !kinds.contains(&key.kind));
    let frozen = kinds.iter().flat_map(|kind| before.of_kind(*kind));
    view.world.objects.extend(frozen.map(|object| (object.key(), Some(object.clone()))));
    let subject = subject.key("shop");
    Execution::new(&subject, &view.world, plan::plan(&subject, &view.world))
}

#[test]
fn a_stale_scheduler_from_before_a_migration_does_not_pass_for_its_revert() {
    let mut control = UP.clone();
    let mut checker = Checker { schema: "app:0".into(), ..Checker::default() };
    release(&mut control, 1);
    checker.asked_for.extend(["app:1".into(), "app:0".into()]);
    let mut before = control.store.clone();
    for _ in 0..40 {
        before = control.store.clone();
        round(&mut control, &mut checker);
        if checker.schema == "app:1" {
            break;
        }
    }
    assert_eq!(checker.schema, "app:1");
    release(&mut control, 0);
    for _ in 0..4 {
        let plan = plan_with_stale(&control.store, &before, &[Kind::Scheduler], Kind::Cluster);
        control.run(plan, usize::MAX, &mut |step, store| checker.wrote(step, store));
    }
    settle(&mut control, &mut checker);
    assert_eq!(checker.schema, "app:0");
}

#[test]
fn a_stale_stateful_set_from_an_earlier_stop_does_not_pass_for_the_next() {
    let update = |control: &mut Control| release(control, 1);
    let new_token = |control: &mut Control| {
        control.store.patch(Kind::Secret.key(names::token("shop")), &json!({"data": {"token": "bmV3"}}))
    };
    for (name, subject) in [("workers", Kind::Cluster), ("scheduler", Kind::Scheduler)] {
        for first_stop in [update, new_token] {
            let (mut control, mut checker) = (UP.clone(), Checker { schema: "app:0".into(), ..Checker::default() });
            let is_down = |store: &Store| {
                store.get(Kind::StatefulSet, &names::set("shop", name)).unwrap().count("/status/replicas") == 0
            };
            first_stop(&mut control);
            assert!((0..40).any(|_| {
                round(&mut control, &mut checker);
                is_down(&control.store)
            }));
            let before = control.store.clone();
            release(&mut control, 0);
            settle(&mut control, &mut checker);

            release(&mut control, 1);
            for _ in 0..20 {
                for kind in [Kind::Cluster, Kind::Scheduler] {
                    let stale: &[Kind] = if kind == subject { &[Kind::StatefulSet, Kind::Pod] } else { &[] };
                    control.run(plan_with_stale(&control.store, &before, stale, kind), usize::MAX, &mut |_, _| ());
                }
                ideal::respond(&mut control.store);
                let parts = control.store.get(subject, "shop").unwrap().list("/status/components");
                let said_to_be = parts.iter().any(|part| part["name"] == name && part["reason"] == "Stopped");
                assert!(is_down(&control.store) || !said_to_be, "{name} is still running");
            }
        }
    }
}

#[test]
fn a_stale_shard_from_before_an_update_does_not_pass_for_its_revert() {
    let mut control = Control::default();
    let mut run = |image: &str| {
        let master = json!({"engine": "postgres", "image": image, "replicas": 1, "storage": {"size": "1Gi"}});
        control.store.patch(Kind::Cluster.key("shop"), &json!({"spec": {"master": master}}));
        let edited = control.clone();
        settle(&mut control, &mut Checker::default());
        (edited, control.store.clone())
    };
    let ((_, before), _, (mut reverted, _)) = (run("db:0"), run("db:1"), run("db:0"));
    for _ in 0..10 {
        let plan = plan_with_stale(&reverted.store, &before, &[Kind::Shard], Kind::Cluster);
        reverted.run(plan, usize::MAX, &mut |_, _| ());
    }
    assert_eq!(reverted.store.get(Kind::Cluster, "shop").unwrap().text("/status/update/phase"), Some("Applying"));
}

#[test]
fn an_operator_that_has_not_seen_a_pause_does_not_carry_the_update_on() {
    let (mut control, key) = (UP.clone(), Kind::Cluster.key("shop"));
    release(&mut control, 1);
    control.reconcile(&mut |_, _| ());
    let before = control.store.at(&key).cloned();
    control.store.patch(key.clone(), &json!({"spec": {"paused": true}}));
    control.reconcile(&mut |_, _| ());
    control.store.world.objects.insert(key.clone(), before);
    assert_eq!(control.store.plan(&key).writes().next(), None);
}

#[test]
fn what_a_webhook_makes_of_a_stateful_set_counts_as_applied_and_later_edits_do_not() {
    let (mut control, mut checker) = (UP.clone(), Checker { schema: "app:0".into(), ..Checker::default() });
    control.admission.mutates = true;
    release(&mut control, 1);
    checker.asked_for.push("app:1".into());
    settle(&mut control, &mut checker);

    let key = Kind::StatefulSet.key(names::set("shop", "workers"));
    control.store.edit(key.clone(), |set| set["spec"]["template"]["spec"]["containers"][0]["image"] = "edited".into());
    settle(&mut control, &mut checker);
    assert_eq!(control.store.at(&key).unwrap().text("/spec/template/spec/containers/0/image"), Some("mirror/app:1"));
}
