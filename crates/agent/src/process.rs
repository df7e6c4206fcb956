//! Child processes. As process 1 the agent inherits every orphan, so one reaper waits for all children.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub use rustix::process::Signal;
use rustix::process::{Pid, WaitOptions, getpid, kill_process, set_child_subreaper, wait};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::activity::{Meter, descendants};
use crate::{During, Error, Result};

const KEPT_LINES: usize = 64;
/// Only output from this long before a program's exit is used to explain the exit.
const LAST_OUTPUT: Duration = Duration::from_secs(3);
/// How long after a program's exit its result may take to be read. Its own children may hold the pipe open.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
const LINE_LIMIT: u64 = 8192;
/// Limits for an Engine's command: on its logged output, and on the standard output that is its result.
const OUTPUT_LIMIT: usize = 1 << 20;
const ANSWER_LIMIT: usize = 64 << 10;

/// An exit code; a death by signal counts as 128 and the signal's number, as in a shell.
type Exit = Option<i32>;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Default)]
pub struct Processes(Arc<Mutex<HashMap<Pid, watch::Sender<Exit>>>>);

#[derive(Clone)]
pub struct Child {
    pid: Pid,
    program: String,
    exit: watch::Receiver<Exit>,
    /// Closes when the last line of output has been read.
    drained: watch::Receiver<()>,
    output: Arc<Mutex<VecDeque<(Instant, String)>>>,
    bytes_printed: Arc<AtomicUsize>,
}

impl Processes {
    pub fn start() -> Result<Self> {
        set_child_subreaper(Some(getpid())).during("becoming the reaper")?;
        let (processes, mut deaths) = (Self::default(), signal(SignalKind::child()).during("listening for children")?);
        let waiting = processes.0.clone();
        tokio::spawn(async move {
            while deaths.recv().await.is_some() {
                let mut waiting = lock(&waiting);
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                    let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                    if let Some(exit) = waiting.remove(&pid) {
                        exit.send_replace(code);
                    }
                }
            }
        });
        Ok(processes)
    }

    /// Starts a program. Its output goes to the pod's log if `logged`.
    pub fn spawn(&self, command: &mut Command, logged: bool) -> Result<Child> {
        self.spawn_with(command.stdin(Stdio::null()), logged, None)
    }

    /// Starts a program whose standard output is data.
    pub fn spawn_source(&self, command: &mut Command) -> Result<(Child, pipe::Receiver)> {
        let (reader, writer) = data_pipe()?;
        let child = self.spawn_with(command.stdin(Stdio::null()), false, Some(writer))?;
        Ok((child, pipe::Receiver::from_owned_fd(reader.into()).during("reading")?))
    }

    /// Starts a program whose standard input is data.
    pub fn spawn_sink(&self, command: &mut Command) -> Result<(Child, pipe::Sender)> {
        let (reader, writer) = data_pipe()?;
        let child = self.spawn_with(command.stdin(reader), true, None)?;
        Ok((child, pipe::Sender::from_owned_fd(writer.into()).during("writing")?))
    }

    fn spawn_with(&self, command: &mut Command, logged: bool, stdout: Option<PipeWriter>) -> Result<Child> {
        let program = command.get_program().to_string_lossy().into_owned();
        let failed = format!("cannot run {program}; check that the image is the engine's");
        let (reader, writer) = std::io::pipe().during(&failed)?;
        let stdout = stdout.map_or_else(|| writer.try_clone(), Ok).during(&failed)?;
        command.stdout(stdout).stderr(writer).process_group(0);
        // Held across the spawn, so that the reaper cannot see the child before it is listed.
        let mut waiting = lock(&self.0);
        let spawned = command.spawn();
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        let pid = Pid::from_child(&spawned.during(&failed)?);
        let exit = waiting.entry(pid).or_insert(watch::Sender::new(None)).subscribe();

        let (output, (reading, drained)) = (Arc::new(Mutex::new(VecDeque::new())), watch::channel(()));
        let bytes_printed = Arc::new(AtomicUsize::new(0));
        let (tail, printed) = (output.clone(), bytes_printed.clone());
        std::thread::spawn(move || {
            let (mut reader, _reading) = (BufReader::new(reader), reading);
            while let Some(lines) = next_lines(&mut reader) {
                printed.fetch_add(lines.len(), Ordering::Relaxed);
                if logged {
                    drop(std::io::stdout().write_all(&lines));
                }
                let mut tail = lock(&tail);
                tail.push_back((Instant::now(), String::from_utf8_lossy(&lines).into_owned()));
                if tail.len() > KEPT_LINES {
                    tail.pop_front();
                }
            }
        });
        Ok(Child { pid, program, exit, drained, output, bytes_printed })
    }

    /// Runs a program to its end and returns its last lines. It is killed if the caller stops waiting.
    pub async fn run(&self, command: &mut Command, logged: bool) -> Result<String> {
        let child = self.spawn(command, logged)?;
        let _guard = child.kill_on_drop();
        child.success().await?;
        drop(tokio::time::timeout(DRAIN_TIMEOUT, child.drained.clone().changed()).await);
        Ok(child.output(Duration::MAX).await.join("\n"))
    }

    /// Like `run`, but limits the output. The inner result is the program's own: its failure, or its standard output
    /// if `answers` is set.
    pub async fn run_guarded(&self, command: &mut Command, answers: bool) -> Result<Result<Vec<u8>>> {
        let (reader, writer) = std::io::pipe().during("making a pipe")?;
        let child = self.spawn_with(command.stdin(Stdio::null()), !answers, answers.then_some(writer))?;
        let _guard = child.kill_on_drop();
        let flooded = |limit: usize| Error::Failed(format!("it printed over {} KiB and was stopped", limit >> 10));
        let finish = async {
            let (reader, mut answer) = (pipe::Receiver::from_owned_fd(reader.into()).during("reading")?, Vec::new());
            if reader.take(ANSWER_LIMIT as u64 + 1).read_to_end(&mut answer).await.during("reading")? > ANSWER_LIMIT {
                return Err(flooded(ANSWER_LIMIT));
            }
            Ok(if child.wait().await == 0 { Ok(answer) } else { Err(child.failure().await) })
        };
        let flood = async {
            while child.bytes_printed.load(Ordering::Relaxed) <= OUTPUT_LIMIT {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::select! {
            result = finish => result,
            () = flood => Err(flooded(OUTPUT_LIMIT)),
        }
    }

    pub fn meter(&self) -> Meter {
        Meter::of(getpid())
    }

    /// Kills everything that the agent started, directly or not; engines move their children to other process groups.
    pub async fn kill_all(&self) {
        loop {
            let doomed = descendants(getpid());
            if doomed.is_empty() {
                return;
            }
            for pid in doomed {
                // It may have ended by itself.
                let _ = kill_process(pid, Signal::KILL);
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }
}

/// The next line, and all whole lines buffered behind it. Reading short lines one by one would slow the writer down.
fn next_lines(reader: &mut BufReader<impl Read>) -> Option<Vec<u8>> {
    let mut lines = Vec::new();
    reader.by_ref().take(LINE_LIMIT).read_until(b'\n', &mut lines).ok().filter(|read| *read > 0)?;
    let whole = reader.buffer().iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
    lines.extend_from_slice(&reader.buffer()[..whole]);
    reader.consume(whole);
    Some(lines)
}

fn data_pipe() -> Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = std::io::pipe().during("making a pipe")?;
    // A larger pipe only saves wake-ups, so it does not matter if the kernel refuses.
    let _ = rustix::pipe::fcntl_setpipe_size(&reader, 1 << 20);
    Ok((reader, writer))
}

pub struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if self.0.is_running() {
            let _ = rustix::process::kill_process_group(self.0.pid, Signal::KILL);
        }
    }
}

impl Child {
    pub fn kill_on_drop(&self) -> KillOnDrop {
        KillOnDrop(self.clone())
    }

    pub fn is_running(&self) -> bool {
        self.exit.borrow().is_none()
    }

    pub fn meter(&self) -> Meter {
        Meter::of(self.pid)
    }

    pub fn signal(&self, signal: Signal) {
        if self.is_running() {
            let _ = kill_process(self.pid, signal);
        }
    }

    pub async fn wait(&self) -> i32 {
        self.exit.clone().wait_for(Option::is_some).await.ok().and_then(|exit| *exit).unwrap_or(-1)
    }

    async fn output(&self, within: Duration) -> Vec<String> {
        // Its own children may hold the pipe open.
        drop(tokio::time::timeout(Duration::from_millis(30), self.drained.clone().changed()).await);
        let output = lock(&self.output);
        let recent = output.iter().filter(|(at, _)| at.elapsed() < within).flat_map(|(_, lines)| lines.lines());
        let mut last: Vec<String> = recent.rev().take(KEPT_LINES).map(|line| line.trim_end().to_owned()).collect();
        last.reverse();
        last
    }

    pub async fn last_lines(&self) -> Vec<String> {
        self.output(LAST_OUTPUT).await
    }

    pub async fn success(&self) -> Result {
        if self.wait().await == 0 { Ok(()) } else { Err(self.failure().await) }
    }

    /// How it ended, with the line of its output that most likely says why.
    pub async fn failure(&self) -> Error {
        let (code, output) = (self.wait().await, self.output(LAST_OUTPUT).await);
        // What a process that was killed by a signal said last does not explain its end.
        let last_words = cause(&output).filter(|_| code < 128).map(|line| line.chars().take(300).collect());
        Error::Exited { program: self.program.clone(), code, last_words }
    }
}

/// Guesses which line explains a failure. It is only shown to people, and decides nothing.
fn cause(output: &[String]) -> Option<&str> {
    // PostgreSQL's LOG lines are routine, however alarming "invalid record length" reads, with two exceptions.
    let is_routine = |line: &str| {
        let notable = line.contains("parameter") || line.contains("terminated by signal");
        (line.contains("LOG: ") && !notable) || line.contains("HINT: ") || line.contains("the database system is")
    };
    let lines = || output.iter().rev().filter(|line| !is_routine(line));
    let words = [
        "panic",
        "no space left",
        "terminated by signal",
        ">>> ",
        "invalid",
        "unrecognized",
        "not defined",
        "fatal",
        "error",
    ];
    let mentions = |word| lines().find(|line| line.to_lowercase().contains(word));
    let line = words.into_iter().find_map(mentions).or_else(|| lines().next())?;
    // Log lines begin with a time and a process id, which would make every failure look new.
    let message = ["FATAL: ", "LOG: ", "PANIC: "].iter().find_map(|level| line.split_once(level));
    Some(message.map_or(line.as_str(), |(_, message)| message).trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_is_whole_even_if_it_is_read_well_after_the_program_has_ended() {
        crate::loopback::in_pod(&[], async |pod| {
            let late = pod.processes.run(Command::new("sh").args(["-c", "(sleep 0.3; echo 18.1) &"]), false).await;
            assert_eq!(late.unwrap(), "18.1");
        });
    }

    #[test]
    fn a_flood_of_short_lines_is_read_by_the_buffer_and_no_line_is_cut() {
        let flood = "yes\n".repeat(100_000);
        let mut reader = BufReader::with_capacity(8190, flood.as_bytes());
        let reads: Vec<Vec<u8>> = std::iter::from_fn(|| next_lines(&mut reader)).collect();
        assert!(reads.len() < 100 && reads.iter().all(|lines| lines.ends_with(b"\n")));
        assert_eq!(reads.concat(), flood.as_bytes());
    }

    #[test]
    fn a_harmless_line_is_never_given_as_the_cause_of_death() {
        let cause =
            |lines: &[&str]| cause(&lines.iter().map(ToString::to_string).collect::<Vec<_>>()).map(String::from);
        let (harmless, last) =
            ("[7] LOG:  invalid record length at 0/1A2B3C0", "[7] LOG:  database system is shut down");
        let full = r#"[9] PANIC:  could not write to file "pg_wal/xlogtemp.9": No space left on device"#;
        assert!(cause(&[harmless, full, last]).unwrap().ends_with("No space left on device"));
        assert_eq!(cause(&[harmless, last]), None);
        let setting = [r#"LOG:  invalid value for parameter "work_mem""#, "FATAL:  configuration file contains errors"];
        assert!(cause(&setting).unwrap().contains("work_mem"));
    }
}
