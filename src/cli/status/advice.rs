//! The next thing to do, for each reason that status gives.

/// `{}` stands for the resource as the plugin names it, `{part}` for the tablet or part at fault, `{group}` for its group, `{-n}` for the flag
/// that names their namespace.
const ADVICE: &[(&[&str], &str)] = &[
    (
        &["NotObserved", "OperatorDown"],
        "if this lasts, check that the operator runs: kubectl get pods -A -l app.kubernetes.io/name=shardwright",
    ),
    (
        &["InvalidSpec", "CannotShrink", "NameCollision", "SettingsRejected"],
        "correct the field in the manifest, and apply it",
    ),
    (&["Refused"], "fix what the API server objects to: a value in the manifest, a quota or a policy"),
    (&["CannotGrow"], "mend what the storage driver objects to, or correct storage.size in the manifest"),
    (&["WriteDelayed"], "it is tried again; if this lasts, check the webhook or disruption budget that is named"),
    (&["ImagePullFailed"], "correct the image in the manifest, or add podDefaults.imagePullSecrets, and apply it"),
    (&["Unschedulable"], "free or add a node that fits, unless an autoscaler will, or ask for less in the manifest"),
    (
        &["VolumeUnbound"],
        "check the class with kubectl get storageclass, and correct storage.className in the manifest",
    ),
    (
        &["PodNotStarted"],
        "create what it mounts, or correct the template; kubectl describe pod has the kubelet's words",
    ),
    (&["NodeDrained"], "uncordon the node, or: kubectl shardwright replace {part} {-n}"),
    (&["NodeGone"], "nothing, or to have the clone at once: kubectl shardwright replace {part} {-n}"),
    (&["AccessRejected"], "correct the user, database or rule that is named; the others are in force"),
    (&["CertificateUnusable"], "correct the Secret; it is read again within seconds, and tablets keep what they have"),
    (
        &["CrashLooping", "CreateContainerConfigError", "CreateContainerError"],
        "fix or revert the pod's template, or what it refers to",
    ),
    (
        &["SecretMissing", "SecretUnusable", "CredentialsLost"],
        "create or correct the Secret; it is read again within seconds",
    ),
    (&["SecretLost"], "restore the Secret, or have a new value made: kubectl shardwright retry {} {-n}"),
    (
        &["EngineFailing"],
        "read kubectl logs {part} {-n}; then fix the manifest, or: kubectl shardwright replace {part} {-n}",
    ),
    (
        &["Lagging", "Detached", "Unreachable", "NotReady"],
        "check its node and kubectl logs {part} {-n}; if it is lost: kubectl shardwright replace {part} {-n}",
    ),
    (
        &["JobFailed", "JobOverdue"],
        "fix the job in the manifest and apply it, or run it again: kubectl shardwright retry {} {-n}",
    ),
    (&["DiskFull"], "raise storage.size in the manifest, and apply it; the shard recovers once the volumes have grown"),
    (&["DiskHung"], "check the volume and its node; if it is lost: kubectl shardwright replace {part} {-n}"),
    (&["MemoryFull", "QuotaExceeded", "EngineRefuses", "Busy"], "do as the message says; writes resume by themselves"),
    (&["NoQuorum"], "bring the followers back; commits wait for them"),
    (
        &["MajorityLost", "CopiedData"],
        "restore the volumes, or rebuild from the tablet that the message names; force-leader gives up writes that it lacks",
    ),
    (&["UnadoptedVolume"], "annotate the volume claim as the message says, or delete it"),
    (&["CutOverHeld"], "copy the rows first; or, to go on without them, annotate the Cluster as the message says"),
    (
        &["SplitHeld"],
        "do as the message says, or put the ranges back; the shard serves on. To see it all: kubectl shardwright sharding {} {group} {-n}",
    ),
    (&["RangesUnreachable"], "put the ranges back; the shards serve on, and nothing was made"),
    (&["TrimFailed"], "do as the message says; the shard serves on, and tries again"),
    (
        &["UpgradeFailed"],
        "remove what the message names, then: kubectl shardwright retry {} {-n}; or revert the manifest",
    ),
    (
        &["ImportHeld"],
        "do as the message says, on the old server or in the manifest; it is checked again within a minute",
    ),
    (
        &["CaughtUp"],
        "cut over: for an import, stop the old server's writers and set importFrom.cutOver: true; a split goes on as its message says",
    ),
    (&["ImportAbandoned"], "put importFrom back, and end it with cutOver: true"),
    (&["UpdateHeld"], "an update waits; let it go ahead: kubectl shardwright approve {} {-n}"),
    (&["LeftOut"], "add the parts to spec.update.only, or remove that field"),
    (&["WaitingForWindow"], "nothing; or to go ahead now, remove update.window from the manifest"),
    (&["Stopped"], "to undo a stop: kubectl shardwright start {} {-n}"),
    (&["Paused"], "kubectl shardwright resume {} {-n}"),
    (
        &["LeaderSuspected", "NoSafeLeader"],
        "bring back a tablet that the message names; force-leader gives up acknowledged writes",
    ),
    (
        &["NoCapacity", "NoSchedulablePods", "MaxSkew", "MaxPodsPerWorkload"],
        "grow the pool or ease the limit; to see each pod: kubectl shardwright snapshot {part} {-n}",
    ),
    (&["PoolMissing", "PoolTaken"], "correct the pool's name in the placement"),
    (&["ReplicasContested"], "stop whatever else sizes the pool, then: kubectl shardwright retry {} {-n}"),
    (
        &["StoreUnreachable", "StoreRefused"],
        "correct backup in the manifest, or the store or its Secret; it is tried again",
    ),
    (&["WrongKey"], "add the key that the backup was made with to the Secret that encryptionSecret names"),
    (
        &["BackupDamaged", "NoBackup", "OutsideWindow", "RivalHistories", "VerificationFailed"],
        "see what the store can restore: kubectl shardwright backups {} {-n}",
    ),
    (&["BackupFailed", "RestoreFailed"], "read the message, and the tablet's log; it is tried again"),
    (&["VolumeTooSmall"], "raise storage.size in the manifest, and apply it"),
    (&["RouterFailing"], "correct hba in the manifest, or set router.replicas to 0"),
    (&["PoolerFailing"], "correct pooler in the manifest; the pod that the message names has more in its log"),
    (&["OlderAgent"], "kubectl shardwright restart {} {-n}"),
    (&["RecordUnreadable"], "restore the ConfigMap, or delete it to have it rebuilt"),
];

pub fn next_step(reason: &str, resource: &str, path: &[String], namespace: &str) -> String {
    let [group, part] = [path.first(), path.last()].map(|it| it.map_or(api::names::SCHEDULER, String::as_str));
    let advice = ADVICE.iter().find(|(reasons, _)| reasons.contains(&reason)).map(|(_, advice)| *advice);
    let advice = advice.unwrap_or("nothing yet; follow it with: kubectl shardwright status {} {-n} --watch");
    advice
        .replace("{}", resource)
        .replace("{part}", part)
        .replace("{group}", group)
        .replace("{-n}", &format!("-n {namespace}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_explains_every_reason_that_has_advice() {
        let page = std::fs::read_to_string("docs/troubleshooting.md").unwrap();
        for reason in super::ADVICE.iter().flat_map(|(reasons, _)| *reasons) {
            assert!(page.contains(&format!("`{reason}`")), "{reason}");
        }
    }
}
