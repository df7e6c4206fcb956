//! What the tests have in common.

mod application;
mod capture;
mod client;
mod engine;
mod group;
mod machine;
mod namespace;
mod routed;
mod shard;
mod store;
mod volume;
mod webhook;
mod writer;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use api::{Kind, Object, keys, text};
pub use application::Application;
pub use capture::Capture;
pub use client::{ClientPod, PGBENCH, pooler_metric};
pub use engine::Engine;
pub use group::Group;
pub use machine::*;
pub use namespace::Namespace;
pub use routed::Routed;
use runtime::client::Client;
pub use serde_json::{Value, json};
pub use shard::Shard;
pub use store::*;
pub use volume::{Volume, sized};
pub use webhook::Webhook;
pub use writer::Writer;

/// Generous, since tests share two cores with a whole Kubernetes. Nothing here measures speed.
const TIMEOUT: Duration = Duration::from_secs(180);
/// For etcdctl. Logging in hashes the password, which takes a busy node longer than the default 2 s.
pub const TIME_TO_LOG_IN: &str = "--dial-timeout=20s";

static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());
static CLIENT: LazyLock<Client> = LazyLock::new(|| {
    sandbox_directory();
    RUNTIME.block_on(Client::infer(Duration::from_secs(30))).unwrap()
});

/// Also keeps the tests away from any cluster but the sandbox.
pub fn sandbox_directory() -> String {
    std::env::var("SANDBOX_DIR").expect("run these tests with scripts/e2e")
}

pub fn api<T>(request: impl AsyncFnOnce(&Client) -> T) -> T {
    let client = &*CLIENT;
    RUNTIME.block_on(request(client))
}

#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            println!("{} after {:.1?}: {what}", jiff::Timestamp::now().strftime("%T%.3f"), start.elapsed());
            return found;
        }
        assert!(start.elapsed() < TIMEOUT, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(200));
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

#[track_caller]
pub fn throughout(seconds: u64, what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(seconds) {
        assert!(holds(), "after {:.1?} it was no longer so that {what}", start.elapsed());
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// Standard output, or standard error if the program fails.
pub fn run(program: &str, arguments: &[&str], input: &str) -> Result<String, String> {
    sandbox_directory();
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// Runs a command line that has no quoting.
#[track_caller]
pub fn sh(line: &str) -> String {
    let words: Vec<&str> = line.split_whitespace().collect();
    run(words[0], &words[1..], "").unwrap_or_else(|error| panic!("{line}: {error}"))
}

/// The JSON that a pod answers with, to a GET or to a POST of `body`.
pub fn http(address: &str, port: u16, path: &str, body: Option<Value>) -> Option<Value> {
    let mut stream =
        TcpStream::connect_timeout(&(address.parse::<std::net::IpAddr>().ok()?, port).into(), Duration::from_secs(2))
            .ok()?;
    stream.set_read_timeout(Some(Duration::from_secs(30))).ok()?;
    let (method, body) = body.map_or(("GET", String::new()), |body| ("POST", body.to_string()));
    stream
        .write_all(format!("{method} {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .ok()?;
    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    serde_json::from_str(response.split_once("\r\n\r\n")?.1).ok()
}

pub fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}

pub fn example(name: &str) -> Value {
    yaml(&std::fs::read_to_string(format!("examples/{name}.yaml")).unwrap())
}

/// Every document of an example, with some text replaced.
pub fn examples(name: &str, replacements: &[(&str, &str)]) -> Vec<Value> {
    let file = std::fs::read_to_string(format!("examples/{name}.yaml")).unwrap();
    let file = replacements.iter().fold(file, |file, (old, new)| {
        assert!(file.contains(old), "{name} has no {old}");
        file.replace(old, new)
    });
    serde_saphyr::from_multiple(&file).unwrap()
}

pub fn resource(kind: Kind, name: &str, spec: Value) -> Value {
    json!({"apiVersion": kind.api_version(), "kind": kind.name(), "metadata": {"name": name}, "spec": spec})
}

/// A pod that runs a script, in its component's image unless given one.
pub fn script(image: Option<&str>, script: &str) -> Value {
    let mut container = json!({"name": "main", "command": ["sh", "-ec", script]});
    api::merge(&mut container, &json!({"image": image}));
    json!({"spec": {"terminationGracePeriodSeconds": 1, "containers": [container]}})
}

pub fn idle(version: &str) -> Value {
    script(Some("busybox:1"), &format!("echo {version}; exec sleep inf"))
}

/// An entry of `status.components`, or null.
pub fn component(object: &Object, name: &str) -> Value {
    object.list("/status/components").iter().find(|component| component["name"] == name).cloned().unwrap_or_default()
}
