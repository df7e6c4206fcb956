//! A namespace of a test's own.

use super::*;

thread_local! {
    /// Why this thread's test failed. It is said again after the long description, where a cut log still shows it.
    static FAILURE: std::cell::Cell<String> = Default::default();
}

fn remember_failures() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |failure| {
            FAILURE.set(failure.to_string());
            print(failure);
        }));
    });
}

/// Enforces the `restricted` Pod Security level, so every test shows that generated pods meet it.
pub struct Namespace {
    pub name: String,
}

impl Namespace {
    pub fn new(purpose: &str) -> Self {
        remember_failures();
        let namespace = Self { name: format!("{purpose}-{}", hex::encode(runtime::random(2).unwrap())) };
        namespace.create_itself();
        namespace
    }

    fn create_itself(&self) {
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted", "e2e": "true"});
        let metadata = json!({"name": self.name, "labels": labels});
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
        run("kubectl", &["create", "--validate=false", "-f", "-"], &namespace.to_string()).unwrap();
        until("the namespace is usable", || self.find(Kind::ServiceAccount, "default").is_some());
    }

    pub fn delete_and_create_again(&self) {
        sh(&format!("kubectl delete namespace {} --timeout=3m", self.name));
        self.create_itself();
    }

    pub fn try_kubectl(&self, arguments: &[&str], input: &str) -> Result<String, String> {
        run("kubectl", &[&["-n", &self.name], arguments].concat(), input)
    }

    #[track_caller]
    pub fn kubectl(&self, line: &str) -> String {
        sh(&format!("kubectl -n {} {line}", self.name))
    }

    /// The plugin's exit code, and all that it printed.
    pub fn plugin(&self, line: &str, input: &str) -> (i32, String) {
        let script = r#"kubectl shardwright "$@" 2>&1; echo "exit $?""#;
        let words = ["-c", script, "sh", "-n", &self.name].into_iter().chain(line.split_whitespace());
        let output = run("sh", &words.collect::<Vec<_>>(), input).unwrap();
        println!("$ kubectl shardwright {line}\n{output}");
        let (text, code) = output.rsplit_once("exit ").unwrap();
        (code.parse().unwrap(), text.into())
    }

    /// Runs the plugin, and expects an exit code and some words.
    #[track_caller]
    pub fn expect(&self, line: &str, code: i32, words: &[&str]) {
        let (actual, output) = self.plugin(line, "");
        assert!(actual == code && words.iter().all(|word| output.contains(word)), "expected {code} and {words:?}");
    }

    pub fn try_apply(&self, manifest: &Value) -> Result<String, String> {
        self.try_kubectl(&["apply", "-f", "-"], &manifest.to_string())
    }

    #[track_caller]
    pub fn apply(&self, manifest: &Value) {
        self.try_apply(manifest).unwrap();
    }

    pub fn create(&self, kind: Kind, mut body: Value) {
        body["metadata"]["namespace"] = self.name.as_str().into();
        api(async |client| client.create(&Object { kind, body }).await).unwrap();
    }

    pub fn create_secret(&self, name: &str, values: Value) {
        self.create(
            Kind::Secret,
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": values}),
        );
    }

    pub fn find(&self, kind: Kind, name: &str) -> Option<Object> {
        api(async |client| client.get(&self.name, &kind.key(name)).await).unwrap()
    }

    /// Waits for the object to exist.
    #[track_caller]
    pub fn get(&self, kind: Kind, name: &str) -> Object {
        self.find(kind, name)
            .unwrap_or_else(|| eventually(&format!("{} exists", kind.key(name)), || self.find(kind, name)))
    }

    pub fn list(&self, kind: Kind, labels: &str) -> Vec<Object> {
        api(async |client| client.list(&self.name, kind, labels).await).unwrap()
    }

    /// The objects of a Cluster's part.
    pub fn of_part(&self, kind: Kind, part: &str) -> Vec<Object> {
        self.list(kind, &format!("{}={part}", keys::COMPONENT))
    }

    #[track_caller]
    pub fn patch(&self, kind: Kind, name: &str, patch: Value) {
        api(async |client| client.patch(&self.name, &kind.key(name), &patch).await).unwrap();
    }

    #[track_caller]
    pub fn annotate(&self, kind: Kind, name: &str, key: &str, value: Option<&str>) {
        self.patch(kind, name, json!({"metadata": {"annotations": {key: value}}}));
    }

    #[track_caller]
    pub fn delete(&self, kind: Kind, name: &str) {
        let object = self.get(kind, name);
        api(async |client| client.delete(&self.name, &object.key(), object.uid(), None, false).await).unwrap();
    }

    pub fn secret(&self, name: &str, key: &str) -> String {
        self.get(Kind::Secret, name).secret(key).unwrap()
    }

    /// Waits until the status describes the present spec and passes `test`.
    #[track_caller]
    pub fn when(&self, kind: Kind, name: &str, what: &str, mut test: impl FnMut(&Object) -> bool) -> Object {
        eventually(&format!("{name} {what}"), || {
            self.find(kind, name).filter(|object| object.observed() && test(object))
        })
    }

    #[track_caller]
    pub fn ready(&self, kind: Kind, name: &str) -> Object {
        self.when(kind, name, "is ready", |object| object.true_condition("Ready").is_some())
    }

    /// Waits until the resource is stalled with a message that has all of `words`.
    #[track_caller]
    pub fn stalled(&self, kind: Kind, name: &str, words: &[&str]) {
        let says = |stalled: &Value| words.iter().all(|word| text(&stalled["message"]).contains(word));
        self.when(kind, name, &format!("is stalled with {words:?}"), |object| {
            object.true_condition("Stalled").is_some_and(says)
        });
    }

    /// Runs SQL in a PostgreSQL pod, as superuser unless `uri` says otherwise.
    pub fn psql(&self, pod: &str, uri: &str, sql: &str) -> Result<String, String> {
        self.try_kubectl(&["exec", pod, "--", "psql", uri, "-qAtc", sql], "")
    }

    /// Successful writes by service accounts other than Kubernetes' own, from the API server's audit log.
    pub fn writes(&self) -> Vec<Value> {
        let log = std::fs::read_to_string(format!("{}/log/writes.jsonl", sandbox_directory())).unwrap();
        let entries = log
            .lines()
            .filter(|line| line.contains(&self.name))
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries.filter(|entry| entry["objectRef"]["namespace"] == self.name.as_str()).collect()
    }

    /// How many Jobs the operator has ever created whose name starts with `stem`.
    pub fn jobs_created(&self, stem: &str) -> usize {
        let is_job = |entry: &&Value| {
            entry["objectRef"]["resource"] == "jobs" && text(&entry["objectRef"]["name"]).starts_with(stem)
        };
        let is_created =
            |entry: &&Value| entry["responseStatus"]["code"] == 201 && !text(&entry["requestURI"]).contains("dryRun");
        self.writes().iter().filter(is_job).filter(is_created).count()
    }

    #[track_caller]
    pub fn has_nothing_left(&self) {
        let kinds = "shardwright,all,pvc,secrets,configmaps,serviceaccounts,roles,rolebindings,pdb,networkpolicies";
        let left = || self.kubectl(&format!("get {kinds} -o name"));
        until("only Kubernetes' own objects are left", || {
            left() == "configmap/kube-root-ca.crt\nserviceaccount/default"
        });
    }

    fn describe(&self) {
        let show = |line: &str| {
            println!("{}", self.try_kubectl(&line.split(' ').collect::<Vec<_>>(), "").unwrap_or_else(|error| error))
        };
        show("get shardwright,pods,jobs,pvc -o wide");
        for map in self.list(Kind::ConfigMap, keys::MANAGED) {
            println!("{}: {}", map.name(), map.at("/data").to_string().replace('\\', ""));
        }
        show("logs --selector=shardwright.io/managed --prefix --tail=40");
        show("logs --selector=writer --prefix --tail=10");
        let operator = run(
            "kubectl",
            &["logs", "-n", OPERATOR, "--selector=app.kubernetes.io/name=shardwright", "--tail=3000"],
            "",
        )
        .unwrap_or_default();
        let lines: Vec<&str> = operator.lines().filter(|line| line.contains(&self.name)).collect();
        println!("{}", lines[lines.len().saturating_sub(30)..].join("\n"));
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.describe();
            println!("{}", FAILURE.take());
        }
        run("kubectl", &["delete", "namespace", &self.name, "--wait=false"], "").ok();
        // The namespace controller dawdles, and the next test wants the processors.
        run(
            "kubectl",
            &["-n", &self.name, "delete", "shardwright,pods", "--all", "--wait=false", "--grace-period=1"],
            "",
        )
        .ok();
        // Kept, the volumes of all tests would take over 50 GB.
        let own = format!("jsonpath={{.items[?(@.spec.claimRef.namespace=='{}')].metadata.name}}", self.name);
        let volumes = run("kubectl", &["get", "pv", "-o", &own], "").unwrap_or_default();
        let patch = ["patch", "-p", r#"{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}"#, "pv"];
        run("kubectl", &patch.into_iter().chain(volumes.split_whitespace()).collect::<Vec<_>>(), "").ok();
    }
}
