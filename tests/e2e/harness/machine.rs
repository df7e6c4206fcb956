//! Faults: the sandbox's nodes, the processes in its pods, and the operator.

use std::fs;

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use super::*;

pub const OPERATOR: &str = "shardwright-system";

/// Undoes a fault when dropped, so that a failed test does not fail the next.
pub struct Fault(Option<Box<dyn FnOnce()>>);

impl Fault {
    pub fn until_dropped(undo: impl FnOnce() + 'static) -> Self {
        Self(Some(Box::new(undo)))
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|undo| undo());
    }
}

fn node_fault(node: &str, cause: &str, cure: &'static str) -> Fault {
    let number = node.trim_start_matches("node").to_owned();
    sh(&format!("scripts/sandbox {cause} {number}"));
    Fault::until_dropped(move || drop(run("scripts/sandbox", &[cure, &number], "")))
}

/// Ends once the node takes pods again. A kubelet that has just started is not ready, and the next test's tablets would
/// crowd onto the other nodes.
pub fn power_off(node: &str) -> Fault {
    let (off, node) = (node_fault(node, "kill", "start"), node.to_owned());
    Fault::until_dropped(move || {
        let started = jiff::Timestamp::now();
        drop(off);
        let is_back = || {
            let node = yaml(&run("kubectl", &["get", "node", &node, "-o", "json"], "").ok()?);
            let ready = node["status"]["conditions"].as_array()?.iter().find(|it| it["type"] == "Ready")?;
            let is_fresh = api::time(&ready["lastHeartbeatTime"])?.as_second() >= started.as_second();
            Some(is_fresh && ready["status"] == "True" && node["spec"]["taints"].is_null())
        };
        if !std::thread::panicking() {
            until("the node takes pods", || is_back() == Some(true));
        }
    })
}

pub fn cut_off(node: &str) -> Fault {
    node_fault(node, "cut", "heal")
}

/// A fourth node, for as long as the result lives.
pub fn extra_node() -> Fault {
    node_fault("node4", "add", "remove")
}

pub fn freeze_api() -> Fault {
    node_fault("", "freeze", "thaw")
}

pub fn cordon(node: &str) -> Fault {
    sh(&format!("kubectl cordon {node}"));
    let node = node.to_owned();
    Fault::until_dropped(move || drop(run("kubectl", &["uncordon", &node], "")))
}

pub struct Process {
    pub pid: Pid,
    pub command: String,
}

/// The processes of one of the sandbox's pods, oldest first, less its pause container.
pub fn processes(pod: &Object) -> Vec<Process> {
    let read = |pid: i32, file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    // A process that ends meanwhile, as an engine's short sessions do, is left out.
    let started = |pid| {
        let time: u64 = read(pid, "stat").rsplit(") ").next()?.split(' ').nth(19)?.parse().ok()?;
        let command = Some(read(pid, "cmdline").replace('\0', " ")).filter(|command| !command.is_empty())?;
        Some((time, pid, command))
    };
    let mut all: Vec<_> =
        pids.filter(|pid| read(*pid, "cgroup").contains(&format!("pod{}", pod.uid()))).filter_map(started).collect();
    all.sort();
    let all = all.into_iter().map(|(_, pid, command)| Process { pid: Pid::from_raw(pid).unwrap(), command });
    all.filter(|process| !process.command.starts_with("/busybox")).collect()
}

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid, signal).ok();
    }

    pub fn resident_mib(&self) -> f64 {
        self.mib("VmRSS:")
    }

    pub fn peak_mib(&self) -> f64 {
        self.mib("VmHWM:")
    }

    fn mib(&self, field: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid.as_raw_nonzero())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix(field)?.trim().trim_end_matches(" kB").parse::<f64>().ok())
            .unwrap()
            / 1024.0
    }
}

/// The engine's main process.
pub fn engine_process(pod: &Object) -> Process {
    processes(pod).into_iter().find(|process| !process.command.contains("shardwright agent")).unwrap()
}

pub fn freeze(processes: Vec<Process>) -> Fault {
    processes.iter().for_each(|process| process.signal(Signal::STOP));
    Fault::until_dropped(move || processes.iter().for_each(|process| process.signal(Signal::CONT)))
}

pub fn operator_pods() -> Vec<Object> {
    let pods =
        api(async |client| client.list(OPERATOR, Kind::Pod, "app.kubernetes.io/name=shardwright").await).unwrap();
    pods.into_iter().filter(|pod| !pod.terminating()).collect()
}

/// Waits for two replicas, and returns the one that holds the Lease.
pub fn active_operator() -> Object {
    eventually("an operator is active and another stands by", || {
        let ready: Vec<Object> = operator_pods()
            .into_iter()
            .filter(|pod| pod.true_condition("Ready").is_some() && !processes(pod).is_empty())
            .collect();
        let holder = sh(&format!("kubectl -n {OPERATOR} get lease shardwright -o jsonpath={{.spec.holderIdentity}}"));
        ready.iter().find(|pod| pod.name() == holder && ready.len() == 2).cloned()
    })
}

/// Gives it no chance to finish a write or to release its Lease.
pub fn kill_operator(pod: &Object) {
    processes(pod).iter().for_each(|process| process.signal(Signal::KILL));
    api(async |client| client.delete(OPERATOR, &pod.key(), pod.uid(), None, true).await).ok();
}

pub fn stop_operator() -> Fault {
    sh(&format!("kubectl -n {OPERATOR} scale deployment shardwright --replicas=0"));
    until("the operator is gone", || sh(&format!("kubectl -n {OPERATOR} get pods -o name")).is_empty());
    Fault::until_dropped(|| {
        drop(run("kubectl", &["-n", OPERATOR, "scale", "deployment", "shardwright", "--replicas=2"], ""))
    })
}
