//! A pod with PostgreSQL's own clients, and with the shard's connection details as `$URI`, `$POOLER_URI` and `$ROUTER_URI`.

use super::*;

/// It exits at its first error, and stops by itself.
pub const PGBENCH: &str = "pgbench --exit-on-abort --no-vacuum --time=1800 --progress=1 --client=4";

pub struct ClientPod<'a> {
    ns: &'a Namespace,
    name: String,
}

impl<'a> ClientPod<'a> {
    /// On the node that no test takes down.
    pub fn start(ns: &'a Namespace, name: &str, command: &str) -> Self {
        Self::with_secret(ns, name, "db-credentials", command)
    }

    pub fn with_secret(ns: &'a Namespace, name: &str, secret: &str, command: &str) -> Self {
        let from = |key: &str| json!({"secretKeyRef": {"name": secret, "key": key, "optional": true}});
        let mut spec = script(Some("postgres:18"), command)["spec"].take();
        spec["containers"][0]["env"] = [("URI", "uri"), ("POOLER_URI", "pooler-uri"), ("ROUTER_URI", "router-uri")]
            .map(|(name, key)| json!({"name": name, "valueFrom": from(key)}))
            .into();
        spec["containers"][0]["volumeMounts"] = json!([{"name": "login", "mountPath": "/var/run/shardwright/db"}]);
        let rest = json!({"nodeName": "node3", "restartPolicy": "Never", "volumes": [{"name": "login", "secret": {"secretName": secret}}]});
        api::merge(&mut spec, &rest);
        let mut pod = resource(Kind::Pod, name, spec);
        pod["metadata"]["labels"] = json!({"writer": name});
        planner::render::pod::restrict(&mut pod, 999);
        ns.create(Kind::Pod, pod);
        until("the client has started", || ns.get(Kind::Pod, name).text("/status/phase") != Some("Pending"));
        Self { ns, name: name.into() }
    }

    pub fn idle(ns: &'a Namespace) -> Self {
        Self::start(ns, "client", "exec sleep 3600")
    }

    /// One pgbench process through the pooler.
    pub fn pgbench(ns: &'a Namespace, flags: &str) -> Self {
        let command = format!("pgbench --initialize --quiet \"$URI\"; exec {PGBENCH} {flags} \"$POOLER_URI\"");
        let pgbench = Self::start(ns, "pgbench", &command);
        pgbench.goes_on();
        pgbench
    }

    pub fn sh(&self, command: &str) -> Result<String, String> {
        self.ns.try_kubectl(&["exec", &self.name, "--", "sh", "-ec", command], "")
    }

    pub fn address(&self) -> String {
        self.ns.get(Kind::Pod, &self.name).text("/status/podIP").unwrap().into()
    }

    pub fn log(&self) -> String {
        self.ns.kubectl(&format!("logs {}", self.name))
    }

    /// Waits for pgbench to complete further transactions, and demands that none has ever failed.
    #[track_caller]
    pub fn goes_on(&self) {
        let busy_seconds = || {
            let log = self.log();
            let progress = || log.lines().filter(|line| line.starts_with("progress:"));
            assert!(!log.contains("error") && progress().all(|line| line.contains(" 0 failed")), "{log}");
            progress().filter(|line| !line.contains(" 0.0 tps")).count()
        };
        let before = busy_seconds();
        until("pgbench goes on", || busy_seconds() > before + 1);
    }

    /// Begins a transaction through the pooler, and leaves it open. The result says how it ends, once it is asked to.
    pub fn open_transaction(&self) -> impl FnOnce() -> String {
        let session = r#"{ echo 'BEGIN; SELECT 1; \! touch /tmp/begun'; until [ -e /tmp/end ]; do sleep 0.1; done; echo 'COMMIT;'; } | psql "$POOLER_URI""#;
        self.sh(&format!("rm -f /tmp/begun /tmp/end; ({session} || true; echo ended) >/tmp/session 2>&1 &")).unwrap();
        until("the transaction has begun", || self.sh("test -e /tmp/begun").is_ok());
        || {
            self.sh("touch /tmp/end").unwrap();
            eventually("it has ended", || self.sh("cat /tmp/session").ok().filter(|output| output.contains("ended")))
        }
    }
}

impl Shard {
    /// With TLS required, and poolers beside the clients.
    pub fn pooled(purpose: &str, overrides: Value) -> Self {
        let template = json!({"spec": {"nodeSelector": {keys::HOSTNAME: "node3"}}});
        let mut spec = json!({"tls": {"mode": "Required"}, "pooler": {"image": "pgbouncer:1", "template": template}});
        api::merge(&mut spec, &overrides);
        let shard = Self::backed_up(purpose, Engine::Postgres, spec);
        shard.ready();
        shard
    }

    pub fn poolers(&self) -> Vec<Object> {
        self.ns.list(Kind::Pod, "shardwright.io/pooler").into_iter().filter(|pod| !pod.terminating()).collect()
    }
}

/// Asked of the pod itself, so that it takes no API server.
pub fn pooler_metric(pod: &Object, name: &str) -> Option<f64> {
    let url = format!("http://{}:9191/metrics", pod.text("/status/podIP")?);
    let page = run("curl", &["-sSf", "-m", "2", "--noproxy", "*", &url], "").ok()?;
    let series = page.lines().filter(|line| line.starts_with(&format!("shardwright_pooler_{name}")));
    series.map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).reduce(|a, b| Some(a? + b?))?
}

impl Writer {
    /// It gives a write as long as a failover takes.
    pub fn through_pooler(ns: &Namespace, name: &str, flags: &[&str]) -> Self {
        let host = format!("--host=db-pooler.{}.svc", ns.name);
        let flags = [&[host.as_str(), "--timeout-ms=60000"], flags].concat();
        Self::start(ns, Shard::NAME, Engine::Postgres, name, Some("node3"), &flags)
    }
}
