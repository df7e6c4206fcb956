//! The audited write load: a pod that runs `tests/support/audit`.

use api::merge;

use super::*;

pub struct Writer {
    address: String,
}

impl Writer {
    /// Writes through the leader Service, from a node where no leader is.
    pub fn on(shard: &Shard) -> Self {
        let tablet = shard.followers().pop().unwrap_or_else(|| shard.leader());
        Self::start(&shard.ns, Shard::NAME, shard.engine, "writer", Some(&shard.node(&tablet)), &["--timeout-ms=1500"])
    }

    /// Holds a session with one tablet from that tablet's own node, and waits for it however long it takes.
    pub fn pinned(shard: &Shard, tablet: &str) -> Self {
        let writer = Self::beside(shard, &shard.pod(tablet), "pinned");
        writer.progresses();
        writer
    }

    /// The same, whether or not the tablet takes writes.
    pub fn beside(shard: &Shard, tablet: &Object, name: &str) -> Self {
        let pinned = format!("--pinned-to={}", tablet.text("/status/podIP").unwrap());
        Self::launch(
            &shard.ns,
            Shard::NAME,
            shard.engine,
            name,
            tablet.text("/spec/nodeName"),
            &["--timeout-ms=600000", &pinned],
        )
    }

    pub fn start(ns: &Namespace, shard: &str, engine: Engine, name: &str, node: Option<&str>, flags: &[&str]) -> Self {
        let writer = Self::launch(ns, shard, engine, name, node, flags);
        writer.progresses();
        writer
    }

    fn launch(ns: &Namespace, shard: &str, engine: Engine, name: &str, node: Option<&str>, flags: &[&str]) -> Self {
        let (mut spec, secret) = (Self::pod_spec(engine, name, flags), format!("{shard}-credentials"));
        merge(&mut spec, &json!({"nodeName": node, "restartPolicy": "Never"}));
        spec["containers"][0]["envFrom"] = json!([{"secretRef": {"name": secret}}]);
        if !matches!(engine, Engine::Described(_)) {
            spec["volumes"] = json!([{"name": "connection", "secret": {"secretName": secret}}]);
            spec["containers"][0]["volumeMounts"] = json!([{"name": "connection", "mountPath": "/connection"}]);
        }
        let mut pod = resource(Kind::Pod, name, spec);
        pod["metadata"]["labels"] = json!({"writer": name});
        planner::render::pod::restrict(&mut pod, 65532);
        ns.create(Kind::Pod, pod);
        Self::in_pod(ns, name)
    }

    fn pod_spec(engine: Engine, name: &str, flags: &[&str]) -> Value {
        let own = [format!("--engine={}", engine.name()), format!("--writer={name}")];
        let mut arguments: Vec<String> = own.into_iter().chain(flags.iter().map(ToString::to_string)).collect();
        let mut spec = json!({"terminationGracePeriodSeconds": 0});
        let mut container = json!({"name": "audit", "image": "localhost/audit:sandbox"});
        if let Engine::Described(profile) = engine {
            container["volumeMounts"] = json!([{"name": "audit", "mountPath": "/.audit"}]);
            spec["volumes"] = json!([{"name": "audit", "emptyDir": {}}]);
            spec["initContainers"] = json!([container]);
            merge(&mut spec["initContainers"][0], &json!({"name": "install", "args": ["install", "/.audit/audit"]}));
            merge(&mut container, &json!({"image": engine.spec()["image"], "command": ["/.audit/audit"]}));
            let scripts = [("write", &profile.write), ("read", &profile.read)];
            arguments.extend(scripts.map(|(flag, script)| format!("--{flag}={}", script.replace('$', "$$"))));
            // Each write starts a process.
            arguments.push("--pace-ms=150".into());
        }
        container["args"] = arguments.into();
        spec["containers"] = json!([container]);
        spec
    }

    /// An exec pool that writes to the shards of group `db`, by its mounted shard map.
    pub fn routing_pool(engine: Engine) -> Value {
        let flags = ["--timeout-ms=3000", "--shard-map=/var/run/shardwright/db/shards.json"];
        let mut spec = Self::pod_spec(engine, "writer", &flags);
        let variable =
            |name: &str| json!({"name": name, "value": format!("$(SHARDWRIGHT_DB_{})", name.to_uppercase())});
        spec["containers"][0]["env"] = ["host", "database", "username", "password"].map(variable).into();
        let template = json!({"metadata": {"labels": {"writer": "writer"}}, "spec": spec});
        json!({"name": "writer", "replicas": 1, "dependsOn": ["db"], "template": template})
    }

    pub fn in_pod(ns: &Namespace, name: &str) -> Self {
        let address = || ns.get(Kind::Pod, name).text("/status/podIP").map(Into::into);
        let writer = Self { address: eventually("the writer has an address", address) };
        writer.report();
        writer
    }

    /// Writes a few keys and leaves. Returns how many the leader has then, as `reader` counts them.
    pub fn visit(shard: &Shard, name: &str, reader: &Self) -> u64 {
        Self::start(&shard.ns, Shard::NAME, shard.engine, name, None, &["--timeout-ms=5000"]);
        shard.ns.kubectl(&format!("delete pod {name} --grace-period=1"));
        reader.stored(name)
    }

    /// Has the kubelet bring its mounted Secret up to date now, and not within a minute and a half.
    pub fn read_secret_again(ns: &Namespace, name: &str) {
        ns.annotate(Kind::Pod, name, "read-at", Some(&jiff::Timestamp::now().to_string()));
    }

    fn ask(&self, path: &str) -> Option<Value> {
        http(&self.address, 8000, &format!("/{path}"), None).filter(|answer| answer["error"].is_null())
    }

    #[track_caller]
    pub fn report(&self) -> Value {
        self.ask("report").unwrap_or_else(|| eventually("the writer answers", || self.ask("report")))
    }

    pub fn acked(&self) -> u64 {
        self.report()["acked"].as_u64().unwrap()
    }

    #[track_caller]
    pub fn progresses(&self) {
        let before = self.acked();
        until("writes are acknowledged", || self.acked() > before + 4);
    }

    /// The acknowledged keys that the leader does not have.
    #[track_caller]
    pub fn missing(&self) -> Vec<u64> {
        serde_json::from_value(eventually("the audit is done", || self.ask("audit"))["missing"].take()).unwrap()
    }

    /// How many keys are on a shard that is not theirs.
    pub fn misplaced(&self) -> u64 {
        eventually("the audit is done", || self.ask("audit"))["misplaced"].as_u64().unwrap()
    }

    /// The pauses between acknowledgements, with when each began.
    pub fn pauses(&self) -> Vec<(jiff::Timestamp, Duration)> {
        let gaps: Vec<(i64, u64)> = serde_json::from_value(self.report()["gaps"].take()).unwrap();
        let pause =
            |(start, length)| (jiff::Timestamp::from_millisecond(start).unwrap(), Duration::from_millis(length));
        gaps.into_iter().map(pause).collect()
    }

    /// The longest pause between acknowledgements that reaches into the two seconds around a moment.
    pub fn pause_around(&self, moment: jiff::Timestamp) -> Duration {
        let (second, pauses) = (Duration::from_secs(1), self.pauses());
        let near =
            pauses.iter().filter(|(start, length)| *start < moment + second && moment - second < *start + *length);
        near.map(|(_, length)| *length).max().unwrap_or_default()
    }

    /// How many keys of any writer's the leader has.
    pub fn stored(&self, writer: &str) -> u64 {
        eventually("the keys are counted", || self.ask(&format!("stored/{writer}"))?.as_u64())
    }

    #[track_caller]
    pub fn lost_nothing(&self) {
        self.progresses();
        assert_eq!(self.missing(), [0; 0], "acknowledged writes are missing");
    }

    /// After a failure. An engine that replicates asynchronously may lose its last moment and nothing else.
    #[track_caller]
    pub fn lost_nothing_promised(&self, engine: Engine, failures: usize) {
        if engine.is_synchronous() {
            return self.lost_nothing();
        }
        self.progresses();
        let missing = self.missing();
        assert!(missing.len() <= 3 * failures, "more than the last moment is missing: {missing:?}");
    }
}
