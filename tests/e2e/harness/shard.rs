//! A standalone Shard of any engine.

use super::*;

pub struct Shard {
    pub ns: Namespace,
    pub engine: Engine,
}

impl Shard {
    pub const NAME: &str = "db";

    pub fn start(purpose: &str, engine: Engine, overrides: Value) -> Self {
        let shard = Self::apply(purpose, engine, overrides);
        shard.ready();
        shard
    }

    /// The same, without waiting for it.
    pub fn apply(purpose: &str, engine: Engine, overrides: Value) -> Self {
        let shard = Self { ns: Namespace::new(&format!("{purpose}-{}", engine.name())), engine };
        engine.install(&shard.ns);
        let mut spec = engine.spec();
        api::merge(&mut spec, &overrides);
        shard.ns.apply(&resource(Kind::Shard, Self::NAME, spec));
        shard
    }

    pub fn get(&self) -> Object {
        self.ns.get(Kind::Shard, Self::NAME)
    }

    #[track_caller]
    pub fn ready(&self) -> Object {
        self.ns.ready(Kind::Shard, Self::NAME)
    }

    #[track_caller]
    pub fn when(&self, what: &str, test: impl Fn(&Object) -> bool) -> Object {
        self.ns.when(Kind::Shard, Self::NAME, what, test)
    }

    pub fn change(&self, spec: Value) {
        self.ns.patch(Kind::Shard, Self::NAME, json!({"spec": spec}));
    }

    pub fn leader(&self) -> String {
        eventually("a tablet leads", || self.get().text("/status/leader").map(Into::into))
    }

    pub fn term(&self) -> u32 {
        self.get().count("/status/term")
    }

    pub fn tablets(&self) -> Vec<String> {
        self.get().list("/status/tablets").iter().map(|tablet| text(&tablet["name"]).into()).collect()
    }

    pub fn followers(&self) -> Vec<String> {
        let leader = self.leader();
        self.tablets().into_iter().filter(|tablet| *tablet != leader).collect()
    }

    pub fn pod(&self, name: &str) -> Object {
        self.ns.get(Kind::Pod, name)
    }

    pub fn pod_uids(&self) -> Vec<String> {
        self.ns.list(Kind::Pod, keys::TABLET).iter().map(|pod| pod.uid().into()).collect()
    }

    pub fn node(&self, tablet: &str) -> String {
        self.pod(tablet).text("/spec/nodeName").unwrap().into()
    }

    #[track_caller]
    pub fn sql(&self, tablet: &str, sql: &str) -> String {
        self.ns.psql(tablet, "app", sql).unwrap()
    }

    /// Runs a command in a Valkey tablet as superuser.
    #[track_caller]
    pub fn valkey(&self, tablet: &str, words: &[&str]) -> String {
        let cli = if text(self.get().at("/spec/image")).contains("redis") { "redis-cli" } else { "valkey-cli" };
        let login = ["exec", tablet, "--", cli, "--no-auth-warning", "--pass", &self.ns.secret("db-admin", "password")];
        self.ns.try_kubectl(&[&login, words].concat(), "").unwrap()
    }

    /// Runs etcdctl in a tablet as superuser.
    pub fn etcdctl(&self, tablet: &str, words: &[&str], input: &str) -> Result<String, String> {
        let login = format!("--user=root:{}", self.ns.secret("db-admin", "password"));
        let etcdctl = ["exec", "-i", tablet, "--", "etcdctl", TIME_TO_LOG_IN, "--command-timeout=20s", &login];
        self.ns.try_kubectl(&[&etcdctl, words].concat(), input)
    }

    pub fn volume(&self, tablet: &str) -> Volume {
        Volume::of(&self.ns, tablet)
    }

    pub fn log(&self, tablet: &str) -> String {
        self.ns.kubectl(&format!("logs {tablet}"))
    }

    /// Waits until a condition has a status, and a reason or message with all of `words`.
    #[track_caller]
    pub fn says(&self, kind: &str, status: &str, words: &[&str]) -> Object {
        self.when(&format!("has {kind} {status} with {words:?}"), |shard| {
            shard.condition(kind).is_some_and(|condition| {
                let said = format!("{} {}", text(&condition["reason"]), text(&condition["message"]));
                condition["status"] == status && words.iter().all(|word| said.contains(word))
            })
        })
    }

    /// Restarts every tablet in turn.
    pub fn roll(&self, spec: Value) {
        let before = self.pod_uids();
        self.change(spec);
        until("every pod is new", || self.pod_uids().iter().all(|uid| !before.contains(uid)));
        self.ready();
    }

    pub fn request(&self, spec: Value) -> String {
        let requests = self.ns.list(Kind::Switchover, "");
        let name = format!("request-{}", requests.iter().filter(|other| other.name().starts_with("request-")).count());
        let mut all = json!({"shard": Self::NAME});
        api::merge(&mut all, &spec);
        self.ns.create(Kind::Switchover, resource(Kind::Switchover, &name, all));
        name
    }

    /// The status of a Switchover once it has ended.
    pub fn outcome(&self, request: &str) -> Value {
        self.ns
            .when(Kind::Switchover, request, "has ended", |request| request.text("/status/finishedAt").is_some())
            .at("/status")
            .clone()
    }

    #[track_caller]
    pub fn switch_to(&self, candidate: &str) {
        let outcome = self.outcome(&self.request(json!({"candidate": candidate})));
        assert_eq!((text(&outcome["phase"]), text(&outcome["newLeader"])), ("Succeeded", candidate), "{outcome}");
        self.when("has recovered", |shard| {
            shard.true_condition("Ready").is_some() && shard.text("/status/leader") == Some(candidate)
        });
    }

    #[track_caller]
    pub fn new_leader(&self, old: &str) -> String {
        let shard =
            self.when("has another leader", |shard| shard.text("/status/leader").is_some_and(|leader| leader != old));
        shard.text("/status/leader").unwrap().into()
    }

    /// Deletes a pod and waits for its successor to be healthy.
    pub fn delete_pod(&self, tablet: &str) {
        let old = self.pod(tablet);
        self.ns.delete(Kind::Pod, tablet);
        until("the pod is back", || {
            self.ns
                .find(Kind::Pod, tablet)
                .is_some_and(|pod| pod.uid() != old.uid() && pod.true_condition("Ready").is_some())
        });
        self.ready();
    }
}
