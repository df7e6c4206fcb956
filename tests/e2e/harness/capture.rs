//! What crosses the sandbox's network to and from a shard's tablets.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Child;

use super::*;

pub struct Capture {
    tcpdump: Child,
    file: String,
}

impl Capture {
    /// It stops by itself after five minutes.
    pub fn start(shard: &Shard) -> Self {
        let hosts: Vec<String> = shard
            .tablets()
            .iter()
            .map(|tablet| format!("host {}", text(shard.pod(tablet).at("/status/podIP"))))
            .collect();
        let file = format!("{}/{}.pcap", sandbox_directory(), shard.ns.name);
        let mut command = Command::new("timeout");
        command.args([
            "300",
            "tcpdump",
            "-i",
            "br0",
            "-Z",
            "root",
            "--immediate-mode",
            "-U",
            "-w",
            &file,
            &hosts.join(" or "),
        ]);
        let mut tcpdump = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut greeting = String::new();
        BufReader::new(tcpdump.stderr.as_mut().unwrap()).read_line(&mut greeting).unwrap();
        assert!(greeting.contains("listening"), "{greeting}");
        Self { tcpdump, file }
    }

    /// Those of `texts` that have crossed in plain.
    pub fn finish<'a>(mut self, texts: &[&'a str]) -> Vec<&'a str> {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.tcpdump), Signal::TERM).unwrap();
        self.tcpdump.wait().unwrap();
        let packets = String::from_utf8_lossy(&fs::read(&self.file).unwrap()).into_owned();
        assert!(packets.len() > 5000, "next to nothing was captured");
        texts.iter().copied().filter(|text| packets.contains(text)).collect()
    }
}
