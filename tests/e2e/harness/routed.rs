//! Cluster `shop`, whose group `db` has a router, and accounts between which pgbench moves money.

use api::merge;

use super::*;

const SCHEMA: &str = "CREATE TABLE accounts (tenant_id int PRIMARY KEY, balance int);
CREATE TABLE history (id bigserial PRIMARY KEY, tenant_id int REFERENCES accounts);
INSERT INTO accounts SELECT n, 0 FROM generate_series(1, 200) n";
/// The lower account is always locked first, so transfers do not deadlock.
const TRANSFER: &str = r"\set from random(1, 100)
\set to random(101, 200)
BEGIN;
UPDATE accounts SET balance = balance - 1 WHERE tenant_id = :from;
UPDATE accounts SET balance = balance + 1 WHERE tenant_id = :to;
INSERT INTO history (tenant_id) VALUES (:to);
END;";

pub struct Routed {
    pub ns: Namespace,
    spec: Value,
}

impl Routed {
    pub const SECRET: &str = "shop-db-credentials";
    pub const HALVES: [&str; 2] = ["shop-db-80-x", "shop-db-x-80"];

    /// `rest` makes the other fields of the Cluster's spec.
    pub fn start(purpose: &str, overrides: Value, rest: impl FnOnce(&Namespace) -> Value) -> Self {
        let (ns, mut db) = (Namespace::new(purpose), Engine::Postgres.group("db", 2));
        db["sharding"] = json!({"column": "tenant_id"});
        merge(&mut db, &overrides);
        let mut spec = json!({"tablets": [db]});
        merge(&mut spec, &rest(&ns));
        let group = Self { ns, spec };
        group.ns.apply(&group.manifest());
        group.ns.ready(Kind::Cluster, "shop");
        group.sql(SCHEMA);
        group
    }

    /// With Valkey, and no accounts.
    pub fn valkey(purpose: &str, overrides: Value) -> Self {
        let (ns, mut db) = (Namespace::new(purpose), Engine::Valkey.group("db", 2));
        db["sharding"] = json!({});
        merge(&mut db, &overrides);
        let group = Self { ns, spec: json!({"tablets": [db]}) };
        group.ns.apply(&group.manifest());
        group.ns.ready(Kind::Cluster, "shop");
        group
    }

    /// Writes to Valkey through the router, from the node that no test takes down.
    pub fn writer(&self, name: &str, flags: &[&str]) -> Writer {
        let host = format!("--host={}", self.ns.secret(Self::SECRET, "router-host"));
        let flags = [&[host.as_str(), "--timeout-ms=60000"], flags].concat();
        Writer::start(&self.ns, "shop-db", Engine::Valkey, name, Some("node3"), &flags)
    }

    pub fn manifest(&self) -> Value {
        resource(Kind::Cluster, "shop", self.spec.clone())
    }

    /// The manifest after a change to the group, which is not applied yet.
    pub fn changed(&self, db: Value) -> Value {
        let mut manifest = self.ns.get(Kind::Cluster, "shop").body;
        merge(&mut manifest["spec"]["tablets"][0], &db);
        resource(Kind::Cluster, "shop", manifest["spec"].take())
    }

    pub fn change(&self, db: Value) {
        self.ns.apply(&self.changed(db));
    }

    pub fn routers(&self) -> Vec<Object> {
        self.ns.list(Kind::Pod, keys::ROUTER).into_iter().filter(|pod| !pod.terminating()).collect()
    }

    /// As the application, with the plugin.
    pub fn try_sql(&self, sql: &str) -> Result<String, String> {
        run("kubectl", &["shardwright", "-n", &self.ns.name, "connect", "shop", "--router", "--", "-qAtc", sql], "")
    }

    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.try_sql(sql).unwrap()
    }

    /// One pgbench process that makes transfers. With `repeats`, another follows when it fails.
    pub fn transfers(&self, flags: &str, repeats: bool) -> ClientPod<'_> {
        let pgbench = format!("{PGBENCH} --file=/tmp/transfer {flags} \"$ROUTER_URI\"");
        let pgbench =
            if repeats { format!("while :; do {pgbench} || sleep 0.1; done") } else { format!("exec {pgbench}") };
        ClientPod::with_secret(
            &self.ns,
            "pgbench",
            Self::SECRET,
            &format!("cat >/tmp/transfer <<'END'\n{TRANSFER}\nEND\n{pgbench}"),
        )
    }

    /// Checks that every transfer is whole, and has an id of its own. Returns how many there are.
    #[track_caller]
    pub fn has_whole_transfers(&self) -> usize {
        let read = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 'balance', balance FROM accounts; SELECT 'id', id FROM history; END";
        let rows = eventually("the accounts are read", || self.try_sql(read).map_err(|error| println!("{error}")).ok());
        let column = |name| rows.lines().filter_map(|row| row.strip_prefix(name)?.parse().ok()).collect::<Vec<i64>>();
        let (balances, ids) = (column("balance|"), column("id|"));
        let received: i64 = balances.iter().filter(|balance| **balance > 0).sum();
        let distinct = ids.iter().collect::<std::collections::BTreeSet<_>>().len();
        assert_eq!(
            (balances.len(), balances.iter().sum::<i64>(), received as usize, distinct),
            (200, 0, ids.len(), ids.len())
        );
        ids.len()
    }
}
