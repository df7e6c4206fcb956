//! A standalone Shard of any engine.

use super::*;

pub struct Shard {
    pub ns: Namespace,
    pub engine: Engine,
}

impl Shard {
    pub const NAME: &str = "db";

    pub fn start(purpose: &str, engine: Engine, overrides: Value) -> Self {
        let shard = Self { ns: Namespace::new(&format!("{purpose}-{}", engine.name())), engine };
        engine.install(&shard.ns);
        let mut spec = engine.spec();
        shardwright::api::object::merge(&mut spec, &overrides);
        shard.ns.apply(&resource(Kind::Shard, Self::NAME, spec));
        shard.ready();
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

    pub fn request(&self, spec: Value) -> String {
        let requests = self.ns.list(Kind::Switchover, "");
        let name = format!("request-{}", requests.iter().filter(|other| other.name().starts_with("request-")).count());
        let mut all = json!({"shard": Self::NAME});
        shardwright::api::object::merge(&mut all, &spec);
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
            shard.holds("Ready").is_some() && shard.text("/status/leader") == Some(candidate)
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
            self.ns.find(Kind::Pod, tablet).is_some_and(|pod| pod.uid() != old.uid() && pod.holds("Ready").is_some())
        });
        self.ready();
    }
}
