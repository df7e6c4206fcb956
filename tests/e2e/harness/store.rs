//! The sandbox's S3 store, and requests for backups and restores.

use super::*;

pub const STORE: &str = "http://10.77.0.1:9000";
/// Nothing listens there.
pub const DEAD_STORE: &str = "http://10.77.0.1:9001";

pub fn new_key() -> String {
    sh("age-keygen")
}

/// Asks the store with curl.
#[track_caller]
pub fn s3(path: &str, arguments: &[&str]) -> String {
    run("scripts/sandbox", &[&["s3", path], arguments].concat(), "").unwrap()
}

impl Namespace {
    /// Makes the Secrets `store` and `backup-key`. Returns a policy with a directory of this namespace's own.
    pub fn store(&self, key: Option<&str>) -> Value {
        self.create_secret("store", json!({"AWS_ACCESS_KEY_ID": "sandbox", "AWS_SECRET_ACCESS_KEY": "sandbox-secret"}));
        let url = format!("s3://backups/{}", self.name);
        let mut policy = json!({"url": url, "endpoint": STORE, "credentialsSecret": "store"});
        if let Some(key) = key {
            self.create_secret("backup-key", json!({"key": key}));
            policy["encryptionSecret"] = "backup-key".into();
        }
        policy
    }

    /// The paths in that directory that have `word` in them, with the bucket.
    pub fn stored(&self, word: &str) -> Vec<String> {
        let listing = s3(&format!("backups?list-type=2&prefix={}", self.name), &[]);
        assert!(listing.contains("<IsTruncated>false"));
        let keys = listing.split("<Key>").skip(1).filter_map(|rest| rest.split('<').next());
        keys.filter(|key| key.contains(word)).map(|key| format!("backups/{key}")).collect()
    }

    /// The status of a Backup or a Restore, once it has ended.
    #[track_caller]
    pub fn request(&self, kind: Kind, name: &str, spec: Value) -> Value {
        self.create(kind, resource(kind, name, spec));
        self.ended(kind, name)
    }

    #[track_caller]
    pub fn ended(&self, kind: Kind, name: &str) -> Value {
        let request = self.when(kind, name, "has ended", |request| request.text("/status/finishedAt").is_some());
        println!("{}", text(request.at("/status/message")));
        request.at("/status").clone()
    }

    #[track_caller]
    pub fn succeeds(&self, kind: Kind, name: &str, spec: Value) {
        let status = self.request(kind, name, spec);
        assert_eq!(status["phase"], "Succeeded", "{status}");
    }
}

impl Shard {
    /// With encrypted backups, and without waiting for it. `overrides` may change the policy.
    pub fn backed_up(purpose: &str, engine: Engine, overrides: Value) -> Self {
        let shard = Self { ns: Namespace::new(&format!("{purpose}-{}", engine.name())), engine };
        engine.install(&shard.ns);
        let mut spec = engine.spec();
        spec["backup"] = shard.ns.store(Some(&new_key()));
        api::merge(&mut spec, &overrides);
        shard.ns.apply(&resource(Kind::Shard, Self::NAME, spec));
        shard
    }

    /// All at once, with no chance to store anything more. Returns when that was.
    pub fn lose_every_volume(&self) -> jiff::Timestamp {
        let (tablets, data_set) = (self.tablets().join(" "), self.get().at("/status/dataSet").clone());
        let running: Vec<Process> = self.ns.list(Kind::Pod, keys::TABLET).iter().flat_map(processes).collect();
        let lost_at = jiff::Timestamp::now();
        running.iter().for_each(|process| process.signal(Signal::STOP));
        self.ns.kubectl(&format!("delete pvc {tablets} --wait=false"));
        self.ns.kubectl(&format!("delete pod {tablets} --wait=false --grace-period=1"));
        running.iter().for_each(|process| process.signal(Signal::KILL));
        self.when("has recovered", |shard| {
            *shard.at("/status/dataSet") != data_set && shard.true_condition("Ready").is_some()
        });
        lost_at
    }
}
