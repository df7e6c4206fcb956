//! Cluster `shop`, whose group `db` can be split, under writes from a worker that routes by key.

use std::collections::BTreeSet;

use api::merge;
use protocol::RECORD_KEY;

use super::*;

/// Tenants own rows in two levels of tables. `plans` is the same for all.
const SCHEMA: &str = "SET ROLE app;
CREATE TABLE plans (id int PRIMARY KEY); INSERT INTO plans VALUES (1), (2);
CREATE TABLE tenants (name text PRIMARY KEY, plan int REFERENCES plans);
INSERT INTO tenants SELECT 'w' || n, 1 + n % 2 FROM generate_series(0, 199) n;
CREATE TABLE audit (writer text REFERENCES tenants, key bigint, id bigserial PRIMARY KEY);
CREATE TABLE \"Bulk\" (writer text REFERENCES tenants ON DELETE CASCADE, n int, filler text) PARTITION BY HASH (n);
CREATE TABLE bulk0 PARTITION OF \"Bulk\" FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE bulk1 PARTITION OF \"Bulk\" FOR VALUES WITH (MODULUS 2, REMAINDER 1);
INSERT INTO \"Bulk\" VALUES (NULL, 0, '')";
/// Several tablets copy at once, on two cores.
const SPLIT_TIMEOUT: Duration = Duration::from_secs(900);

pub struct Group {
    pub ns: Namespace,
    pub writer: Writer,
    spec: Value,
}

impl Group {
    pub const PARENT: &str = "shop-db";

    /// `rest` makes the other fields of the Cluster's spec.
    pub fn start(purpose: &str, engine: Engine, overrides: Value, rest: impl FnOnce(&Namespace) -> Value) -> Self {
        let (ns, mut db) = (Namespace::new(&format!("{purpose}-{}", engine.name())), engine.group("db", 3));
        engine.install(&ns);
        db["sharding"] = match engine {
            Engine::Postgres => json!({"column": "writer", "tables": {"tenants": "name"}}),
            Engine::Described(_) => json!({"column": "writer"}),
            Engine::Valkey | Engine::Etcd => json!({}),
        };
        if engine == Engine::Postgres {
            ns.create_secret("schema", json!({"schema.sql": SCHEMA}));
            db["initScriptSecret"] = "schema".into();
        }
        merge(&mut db, &overrides);
        // The worker's variables change with the first shard, and a restart would lose what it has seen acknowledged.
        let mut spec = json!({"tablets": [db], "exec": [Writer::routing_pool(engine)], "update": {"only": ["db"]}});
        merge(&mut spec, &rest(&ns));
        ns.apply(&resource(Kind::Cluster, "shop", spec.clone()));
        ns.ready(Kind::Cluster, "shop");
        let writer = Writer::in_pod(&ns, "shop-writer-0");
        writer.progresses();
        Self { ns, writer, spec }
    }

    pub fn change(&mut self, db: Value) {
        merge(&mut self.spec["tablets"][0], &db);
        self.ns.apply(&self.manifest());
    }

    pub fn manifest(&self) -> Value {
        resource(Kind::Cluster, "shop", self.spec.clone())
    }

    pub fn shards(&self) -> Vec<String> {
        self.ns.shards()
    }

    pub fn record(&self, shard: &str) -> Value {
        let map = self.ns.find(Kind::ConfigMap, &format!("{shard}.shard-record"));
        map.and_then(|map| serde_json::from_str(text(&map.body["data"][RECORD_KEY])).ok()).unwrap_or_default()
    }

    pub fn leader(&self, shard: &str) -> String {
        eventually("it has a leader", || self.ns.get(Kind::Shard, shard).text("/status/leader").map(Into::into))
    }

    /// As the application, through the shard's Service.
    pub fn sql(&self, shard: &str, sql: &str) -> Result<String, String> {
        self.ns.psql(&self.leader(shard), &self.ns.secret(&format!("{shard}-credentials"), "uri"), sql)
    }

    pub fn load(&self, megabytes: u32) {
        let rows =
            format!("SELECT 'w' || n % 200, n, repeat(md5(n::text), 27) FROM generate_series(1, {megabytes} * 1024) n");
        self.sql(Self::PARENT, &format!("INSERT INTO \"Bulk\" {rows}")).unwrap();
    }

    #[track_caller]
    pub fn becomes(&self, shards: &[&str], meanwhile: impl FnMut()) {
        self.ns.has_only_shards(shards, meanwhile);
    }

    #[track_caller]
    pub fn has_each_write_on_its_own_shard(&self) {
        self.writer.lost_nothing();
        assert_eq!(self.writer.misplaced(), 0);
    }

    /// `megabytes` were loaded.
    #[track_caller]
    pub fn has_its_schema_intact(&self, megabytes: u32) {
        self.has_its_tables_intact(megabytes);
        let mut ids = BTreeSet::new();
        for shard in &self.shards() {
            assert!(self.sql(shard, "SELECT id FROM audit").unwrap().lines().all(|id| ids.insert(id.to_owned())));
        }
    }

    /// The same, but shards may have given out the same id.
    #[track_caller]
    pub fn has_its_tables_intact(&self, megabytes: u32) {
        let (mut tenants, mut bulk) = (0, 0);
        for shard in &self.shards() {
            let count =
                |sql: &str| self.sql(shard, &format!("SELECT count(*) FROM {sql}")).unwrap().parse::<u32>().unwrap();
            (tenants, bulk) = (tenants + count("tenants"), bulk + count("\"Bulk\""));
            assert_eq!(count("plans"), 2);
            for table in ["audit", "\"Bulk\""] {
                assert_eq!(count(&format!("{table} WHERE writer NOT IN (SELECT name FROM tenants)")), 0);
            }
            assert_eq!(count("audit WHERE id > (SELECT last_value FROM audit_id_seq)"), 0);
            let everybody = "INSERT INTO tenants SELECT 'new' || n FROM generate_series(1, 200) n";
            assert!(self.sql(shard, everybody).unwrap_err().contains("shardwright_range"));
        }
        assert_eq!((tenants, bulk), (200, megabytes * 1024 + 1));
    }
}

impl Namespace {
    pub fn shards(&self) -> Vec<String> {
        self.list(Kind::Shard, "").iter().map(|shard| shard.name().into()).collect()
    }

    /// Waits until Cluster `shop` has only these shards, and is ready. `meanwhile` runs many times a second.
    #[track_caller]
    pub fn has_only_shards(&self, shards: &[&str], mut meanwhile: impl FnMut()) {
        let (began, mut said) = (Instant::now(), String::new());
        loop {
            for _ in 0..20 {
                meanwhile();
                std::thread::sleep(Duration::from_millis(25));
            }
            let cluster = self.get(Kind::Cluster, "shop");
            let parts = cluster.list("/status/components").iter().filter(|part| part["name"] != "writer");
            let waits = parts.filter(|part| part["state"] != "Ready");
            let says: String =
                waits.map(|part| format!("[{} {}: {}] ", part["name"], part["reason"], part["message"])).collect();
            if says != said {
                println!("{:.0?} {}", began.elapsed(), says.replace('"', ""));
            }
            if says.is_empty() && cluster.observed() && self.shards() == shards {
                return;
            }
            assert!(began.elapsed() < SPLIT_TIMEOUT, "timed out waiting for {shards:?}");
            said = says;
        }
    }
}
