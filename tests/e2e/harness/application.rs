//! A program on the test's own machine that keeps using a router, and says `ok` after each round.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};

use super::*;

pub struct Application(Child, Receiver<String>);

impl Application {
    /// `program` is one of those that `scripts/clients` installs.
    pub fn start(program: &str, arguments: &[&str], variables: &[(&str, String)]) -> Self {
        let cache = std::env::var("SHARDWRIGHT_CACHE").unwrap();
        let mut command = Command::new(format!("{cache}/programs/clients/bin/{program}"));
        command.args(arguments).envs(variables.iter().cloned()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let ((sender, lines), output) = (channel(), BufReader::new(child.stdout.take().unwrap()));
        std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self(child, lines)
    }

    /// It exits at its first error.
    #[track_caller]
    pub fn goes_on(&self) {
        self.1.try_iter().for_each(|line| assert_eq!(line, "ok"));
        assert_eq!(self.1.recv_timeout(Duration::from_secs(120)).as_deref(), Ok("ok"));
    }
}

impl Drop for Application {
    fn drop(&mut self) {
        drop(self.0.kill().and_then(|()| self.0.wait()));
    }
}
