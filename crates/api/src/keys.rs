//! Label and annotation keys.

macro_rules! keys {
    ($($(#[$doc:meta])* $name:ident = $key:literal;)*) => {
        $($(#[$doc])* pub const $name: &str = concat!("shardwright.io/", $key);)*
    };
}

// Labels.
keys! {
    /// On everything that the operator watches.
    MANAGED = "managed";
    CLUSTER = "cluster";
    COMPONENT = "component";
    SHARD = "shard";
    POOL = "pool";
    /// Permanent and unique to a pod, so that the leader Service moves in one write.
    TABLET = "tablet";
    ROLE = "role";
    /// `true` on followers that are fit to serve reads, and on the leader while none is.
    SERVING = "serving";
    /// The StatefulSet that a pod belongs to.
    SET = "set";
    /// In a Workload's selector, and on no pod.
    WORKLOAD = "workload";
    /// On the leader Service, whose EndpointSlices inherit it.
    LEADER_OF = "leader-of";
}

// Annotations that users write.
keys! {
    DRAIN = "drain";
    REPLACE = "replace";
    RESTART = "restart";
    RETRY = "retry";
    APPROVE = "approve";
    UNSCHEDULABLE = "unschedulable";
    FORCE_LEADER = "force-leader";
}

// Annotations that the operator writes.
keys! {
    /// `Kind/name`. Retained objects have no owner reference, so this is what ownership rests on.
    OWNER = "owner";
    /// Digest of what was last applied, which reveals fields that have since been dropped.
    APPLIED = "applied";
    /// Rises whenever an update stops or changes a part, so that a stale copy from an earlier one cannot pass for it.
    RELEASE = "release";
    /// Digest of the inputs that take a new pod to change.
    REVISION = "revision";
    /// Digest of the inputs that take a restart of the engine to change.
    RESTART_REVISION = "restart-revision";
    /// What the agent needs to know, as JSON; it reaches the pod through the downward API.
    SETTINGS = "settings";
    /// Changing it makes the kubelet refresh mounted Secrets at once.
    CREDENTIALS = "credentials-version";
    DRAIN_SUPPORTED = "drain-supported";
    DRAIN_STATE = "drain-state";
    /// The data set that a volume belongs to.
    IDENTITY = "identity";
    RETIRED = "retired";
    /// On a Switchover that the operator asked for: the leader to move. It is moot once another leads.
    FROM = "from";
    /// On a Shard, from a Rebalance: `tablet/node/request`. Removing it undoes a move that is not far along.
    MOVE = "move";
    /// On a Rebalance's Switchover: the step of the plan that it is.
    STEP = "step";
    /// A worker's file, which reaches it through the downward API.
    ASSIGNMENTS = "assignments";
    /// The size to which a stopped StatefulSet returns.
    RESUME_REPLICAS = "resume-replicas";
    /// Finalizer that keeps a Job until its outcome is recorded.
    RECORD_OUTCOME = "record-outcome";
}

pub const PREFIX: &str = "shardwright.io/";
pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const HOSTNAME: &str = "kubernetes.io/hostname";

/// On a volume claim, from a user: the shard is to start from its data.
pub const ADOPT: &str = "shardwright.io/adopt";
/// On a Cluster, from a user: the old Shards that may be cut over although their rows were not copied.
pub const CUT_OVER: &str = "shardwright.io/cut-over";
/// On a Cluster, from a user, as `<group>/<number of shards>`: ranges that no split leads to may get empty shards.
pub const RESHARD: &str = "shardwright.io/reshard";
/// On a volume claim: the UID of the Shard that created it.
pub const CREATED_FOR: &str = "shardwright.io/created-for";
/// What a mutating webhook made of our write, so that it does not count as drift. On a tablet's pod it is the engine's
/// image; on an applied object, a digest.
pub const ADMITTED: &str = "shardwright.io/admitted";
/// On a Job: the names of its own containers, to which admission may have added.
pub const CONTAINERS: &str = "shardwright.io/containers";
/// On a volume claim: the size that we last asked for, which admission may have raised.
pub const REQUESTED_SIZE: &str = "shardwright.io/requested-size";
/// On a volume claim: the class that we asked for, if any. Admission may have given it another.
pub const REQUESTED_CLASS: &str = "shardwright.io/requested-class";
/// From a Cluster, as JSON. On a Shard, the jobs that have run on its data; on a Scheduler, those that restored data has seen.
pub const COMPLETED: &str = "shardwright.io/completed";
/// On a Backup or a Restore that a Cluster has made for one shard: the request that it is part of.
pub const PART_OF: &str = "shardwright.io/part-of";
/// On a shard's part of a Cluster's Backup: the name to store it under.
pub const BACKUP_NAME: &str = "shardwright.io/backup-name";
/// On a shard's part of a Cluster's Restore, which stops nothing while this is set.
pub const HELD: &str = "shardwright.io/held";
/// On the same: the moment that it goes to in place of its backup's end, which it shares with the group's other shards.
pub const MOMENT: &str = "shardwright.io/moment";
/// On a scratch Shard, which restores a backup, checks it, and never serves.
pub const VERIFIES: &str = "shardwright.io/verifies";
/// On a Shard that is backed up, from its Cluster: it comes from resharding, so it recovers nothing at its first start.
pub const STARTS_EMPTY: &str = "shardwright.io/starts-empty";
/// On a Cluster or a Shard outside any, from a user: a new value has the generated certificates issued again.
pub const RENEW_CERTIFICATES: &str = "shardwright.io/renew-certificates";
/// The same, for the authority that signs them.
pub const RENEW_AUTHORITY: &str = "shardwright.io/renew-authority";
/// On a tablet's pod: the revision of the shard's access Secret. Changing it has the kubelet mount that at once.
pub const ACCESS: &str = "shardwright.io/access";
/// On a shard's NetworkPolicy: the `networkPolicy` that it was made for.
pub const NETWORK_POLICY: &str = "shardwright.io/network-policy";
/// A label on a user's connection Secret.
pub const USER: &str = "shardwright.io/user";
/// On a Switchover or a Rebalance that has ended: `<phase>/<name>`, which a restored copy keeps although it loses status.
pub const SERVED: &str = "shardwright.io/served";
/// On a Shard, from its Cluster, as JSON: how far it may go in splitting itself.
pub const SPLIT: &str = "shardwright.io/split";
/// On a Shard, from its Cluster, until the cut-over: the Shard whose data it takes.
pub const PARENT: &str = "shardwright.io/parent";
/// On a worker's pod: a digest of the shard maps. Changing it has the kubelet mount them at once.
pub const SHARD_MAP: &str = "shardwright.io/shard-map";
/// A label on a pooler's objects: its shard. They lack [`SHARD`], which would make them peers of the tablets.
pub const POOLER: &str = "shardwright.io/pooler";
/// A label on a router's objects: the name of its Service.
pub const ROUTER: &str = "shardwright.io/router";
