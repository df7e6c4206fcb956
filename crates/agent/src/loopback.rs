//! Test support: runs a driver against its real engine without Kubernetes, in the namespaces that `scripts/pod` makes.
#![allow(clippy::unwrap_used, clippy::expect_used, reason = "only tests call this")]

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use api::pod_settings::Settings;
use protocol::access::{ACCESS_KEY, Access};
use protocol::pod_layout::{CREDENTIALS_DIRECTORY, SETTINGS_DIRECTORY, VOLUME_DIRECTORY};
use tokio::io::AsyncReadExt;

use crate::driver::{Context, Driver};
use crate::process::Processes;
use crate::{Options, Result};

/// The password of the admin's account, of the application's, and of servers beside the tablet.
pub const PASSWORD: &str = "secret";
/// Set in the process that runs inside the pod.
const INSIDE: &str = "SHARDWRIGHT_TEST_POD";
/// Ends a test that hangs.
const DEADLINE: Duration = Duration::from_secs(300);

/// Runs the calling test again, in a pod of its own with these packages, such as `postgresql=18`.
///
/// The agent reaps every child of that process, so `test` starts programs through its [`Pod`] alone.
pub fn in_pod(packages: &[&str], test: impl AsyncFnOnce(Pod)) {
    if env::var_os(INSIDE).is_some() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        return runtime.block_on(async {
            let pod = Pod { processes: Processes::start().unwrap() };
            tokio::time::timeout(DEADLINE, Box::pin(test(pod))).await.expect("the test hangs");
        });
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mut pod = Command::new(root.join("scripts/pod"));
    pod.current_dir(root);
    pod.args(packages).arg("--").arg(env::current_exe().unwrap()).env(INSIDE, "1");
    pod.args(["--exact", std::thread::current().name().unwrap(), "--include-ignored", "--nocapture"]);
    let output = pod.output().unwrap();
    let [printed, failure] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let passed = output.status.success() && printed.contains("1 passed");
    let lines: Vec<&str> = printed.lines().collect();
    assert!(passed, "{}\n{failure}", lines[lines.len().saturating_sub(40)..].join("\n"));
}

#[derive(Clone)]
pub struct Pod {
    pub processes: Processes,
}

impl Pod {
    /// Writes the files that the kubelet would mount. The application's account and database are both called `app`.
    pub fn mount(&self, engine: &str, config: &[(&str, &str)], access: &Access) {
        let settings = Settings {
            engine: engine.into(),
            data_path: VOLUME_DIRECTORY.into(),
            database: "app".into(),
            config: config.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect(),
            ..Settings::default()
        };
        fs::write(Path::new(SETTINGS_DIRECTORY).join("settings.json"), protocol::json(&settings).to_string()).unwrap();
        let admin = match engine {
            "postgres" => "postgres",
            "etcd" => "root",
            _ => "default",
        };
        let credentials = Path::new(CREDENTIALS_DIRECTORY).join("..data");
        for (account, username) in [("admin", admin), ("app", "app")] {
            fs::create_dir_all(credentials.join(account)).unwrap();
            fs::write(credentials.join(account).join("username"), username).unwrap();
            fs::write(credentials.join(account).join("password"), PASSWORD).unwrap();
        }
        fs::write(credentials.join(ACCESS_KEY), protocol::json(access).to_string()).unwrap();
    }

    /// The driver of tablet `db-0`, on the files that are mounted. It waits until any earlier driver is dropped.
    pub async fn driver<D: Driver>(&self) -> D {
        let options = Options {
            name: "db-0".into(),
            pod_uid: "uid".into(),
            address: "127.0.0.1".into(),
            namespace: "test".into(),
            shard: "db".into(),
            grace_period: 30,
        };
        D::new(Context::open(options, self.processes.clone()).await.unwrap())
    }

    /// Runs a program to its end, and returns all of its standard output.
    pub async fn run(&self, command: &mut Command) -> Result<String> {
        let (child, mut output) = self.processes.spawn_source(command)?;
        let mut printed = String::new();
        output.read_to_string(&mut printed).await.unwrap();
        child.success().await.map(|()| printed.trim_end().into())
    }
}

/// Asks again and again, until the answer is there or the test's time is up.
pub async fn eventually<T>(mut ask: impl AsyncFnMut() -> Option<T>) -> T {
    loop {
        match ask().await {
            Some(answer) => return answer,
            None => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
}
