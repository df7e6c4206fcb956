//! How a Job ended, in words that are safe to put in status.

use std::cmp::Reverse;

use api::{Explanation, Reason};

use super::job_pods;
use crate::observe::{Exit, Job, JobEnd, Pod, Secret};
use crate::plan::Pass;
use crate::render::patch;

const MESSAGE_LIMIT: usize = 400;
/// Keys of a connection Secret that are no secret, and that an error is useless without.
const PUBLIC_KEYS: [&str; 4] = ["host", "port", "database", "username"];

/// `None` while the Job runs.
pub fn outcome(pass: &mut Pass, job: &Job) -> Option<Result<(), Explanation>> {
    let (reason, what) = match job.end.or_else(|| end_despite_sidecars(pass, job))? {
        JobEnd::Succeeded => return Some(Ok(())),
        JobEnd::Failed => (Reason::JobFailed, "failed".into()),
        JobEnd::TimedOut => {
            (Reason::JobOverdue, format!("ran past its timeout of {}s and was stopped", job.timeout_seconds))
        }
    };
    let mut message = format!("Job {} {what}", job.name());
    let exits = job_pods(pass, job.name()).into_iter().flat_map(|pod| Pod::failed_containers(&pod));
    let (mut exits, own): (Vec<Exit>, _) = (exits.collect(), job.containers());
    // A sidecar that had to be stopped explains nothing.
    if exits.iter().any(|exit| own.contains(&exit.container.as_str())) {
        exits.retain(|exit| own.contains(&exit.container.as_str()));
    }
    exits.sort_by_key(|exit| exit.at);
    if let Some((first, last)) = exits.first().zip(exits.last()) {
        let (first, last) = (describe(pass, job, first), describe(pass, job, last));
        message += &format!(" with {last}");
        // A retry often fails only because the first try left its work half done.
        if first != last {
            message += &format!("; its first try ended with {first}");
        }
    }
    Some(Err(reason.because(message)))
}

fn describe(pass: &mut Pass, job: &Job, Exit { code, output, .. }: &Exit) -> String {
    match redact(pass, job, output) {
        output if output.is_empty() => format!("exit code {code}"),
        output => format!("exit code {code}: {output}"),
    }
}

/// Kubernetes waits for every container, even one that a webhook has added and that never ends.
fn end_despite_sidecars(pass: &mut Pass, job: &Job) -> Option<JobEnd> {
    for pod in job_pods(pass, job.name()) {
        match pod.outlived_by_sidecar(&job.containers()) {
            Some(true) => return Some(JobEnd::Succeeded),
            // Once the pod has failed as a whole, the Job tries again or fails.
            Some(false) if !pod.is_finished() => pass.patch(&pod, patch::past_deadline()),
            Some(false) | None => {}
        }
    }
    None
}

/// The end of a job's output on one line, without the values of any Secret that the job was given.
fn redact(pass: &mut Pass, job: &Job, output: &str) -> String {
    let mut values = Vec::new();
    for secret in job.secrets().into_iter().filter_map(|name| pass.get::<Secret>(name)) {
        let keys = secret.data().into_keys().filter(|key| !PUBLIC_KEYS.contains(&key.as_str()));
        values.extend(keys.filter_map(|key| secret.value(&key)));
    }
    // Longest first, since a URI contains the password.
    values.sort_by_key(|value| Reverse(value.len()));
    let values = values.iter().map(|value| value.trim()).filter(|value| !value.is_empty());
    let clean = values.fold(output.to_owned(), |output, value| output.replace(value, "[redacted]"));
    let line = clean.split_whitespace().collect::<Vec<_>>().join(" ");
    line.chars().skip(line.chars().count().saturating_sub(MESSAGE_LIMIT)).collect()
}
