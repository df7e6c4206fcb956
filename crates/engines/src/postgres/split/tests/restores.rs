//! A Restore to before a split, which the whole agent follows with a trim.

use agent::backup::loopback as backups;
use protocol::access::Access;
use protocol::backup::Target;

use super::*;
use crate::postgres::loopback::databases::AWKWARD;

/// The awkward database has one trigger that holds a split.
const NO_HOLD: &str = "ALTER TABLE bookings ENABLE TRIGGER note_deletion";

#[test]
fn a_restored_database_is_trimmed_and_that_child_is_restored_as_it_was() {
    in_pod(&["postgresql=18"], async |pod| {
        pod.mount("postgres", &[], &Access::default());
        let mut shard = backups::Shard::<Postgres>::new(&pod).await;
        pod.load(DB, AWKWARD).await;
        DB.admin("app", NO_HOLD).await;
        shard.back_up("parent").await.unwrap();
        shard.restore(Target::Latest).await.unwrap();

        let sharding = serde_json::from_value(json!({"column": "tenant_id", "tables": {"tenants": "id"}})).unwrap();
        shard.change(|record| record.trim = Some(Box::new(Trim { sharding, keep: parse("80-"), within: parse("-") })));
        shard.fence();
        shard.promote().await;
        shard.until(|report| report.status.maintenance.is_some()).await.status.maintenance.unwrap().result.unwrap();
        assert_eq!(DB.app(r"SELECT bool_and(sha256(id::text::bytea) >= '\x80') FROM tenants").await, "t");

        let child = DB.describe("app").await;
        shard.back_up("child").await.unwrap();
        shard.restore(Target::Latest).await.unwrap();
        child.assert_same(&DB.describe("app").await);
    });
}
