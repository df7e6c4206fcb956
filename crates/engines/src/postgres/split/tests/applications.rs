//! Whole databases, compared before and after a split.

use protocol::split_preview::{Blocker, Proposal};

use super::*;
use crate::postgres::loopback::comparison::{Description, Difference, Kind};
use crate::postgres::loopback::databases::{AWKWARD, Part};
use crate::postgres::split;

impl Shard {
    /// Splits the shard in halves, and asserts that together they are as it was.
    pub async fn splits_unchanged(&mut self) {
        let before = DB.describe("app").await;
        let halves = self.split("-", &HALVES, async || DB.describe("app").await).await;
        let is_meant = |it: &Difference| it.kind == Kind::Sequences || it.subject.contains("shardwright_range_");
        before.assert_same_except(&Description::sum(&halves), is_meant);
    }
}

#[test]
fn the_awkward_database_adds_up_to_what_it_was() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = Shard::empty(pod, &[]).await;
        shard.pod.load(DB, AWKWARD).await;
        shard.shard_by(json!({}));
        follow_advice(&shard.is_held(&["trigger note_deletion of public.bookings"]).await).await;
        shard.splits_unchanged().await;
    });
}

#[test]
fn all_that_is_awkward_for_a_split_is_named_and_a_preview_changes_nothing() {
    in_pod(&["postgresql=18"], async |pod| {
        let mut shard = Shard::empty(pod, &[("wal_level", "logical")]).await;
        let parts = [Part::Objects, Part::SplitObstacles, Part::Unlogged, Part::Publications, Part::EventTriggers];
        shard.pod.load(DB, &parts).await;
        shard.shard_by(json!({}));
        let before = DB.describe("app").await;
        let names = ["domains_name", "one_hall", "article_countries", "imported_totals", "tickets_id_seq", "carts"];
        let message = shard.is_held(&[&names[..], &["public.deletions", "replica identity"]].concat()).await;

        let proposal = Proposal::new(shard.sharding.clone(), parse("-"), HALVES.map(parse).into());
        let preview = split::preview(&shard.tablet.context.inputs.accounts.admin, &proposal).await.unwrap();
        assert_eq!(split::unless_blocked(&preview.blockers).unwrap_err().to_string(), message);
        let rows = |name: &str| {
            let table = preview.tables.iter().find(|table| table.name == name).unwrap();
            (table.key.as_deref(), table.sizes.values().map(|size| size.rows).collect::<Vec<_>>())
        };
        let low: u64 =
            DB.app(r"SELECT count(*) FROM tenants WHERE sha256(id::text::bytea) < '\x80'").await.parse().unwrap();
        assert_eq!(rows("public.tenants"), (Some("id"), vec![low, 12 - low]));
        assert_eq!(rows("public.events"), (Some("tenant_id"), vec![3 * low, 36 - 3 * low]));
        assert_eq!(rows("public.countries"), (None, vec![3, 3]));
        before.assert_same(&DB.describe("app").await);
    });
}

#[test]
fn django_is_split_once_the_advice_is_followed_and_its_models_stay_as_they_are() {
    in_pod(&["postgresql=18", "django"], async |pod| {
        let mut shard = Shard::empty(pod, &[]).await;
        shard.pod.use_django(DB).await;
        shard.shard_by(json!({}));
        follow_advice(&shard.is_held(&["public.shop_product_tags has no key"]).await).await;
        shard.pod.use_django(DB).await;
        shard.splits_unchanged().await;
    });
}

#[test]
#[ignore = "make test-all runs it"]
fn airflow_is_split_by_its_dags_once_the_advice_of_one_check_is_followed() {
    in_pod(&["postgresql=18", "airflow"], async |pod| {
        let mut shard = Shard::empty(pod, &[]).await;
        shard.pod.use_airflow(DB).await;
        // The comparison adds up only the rows that have a `tenant_id`.
        DB.app("DELETE FROM log").await;
        shard.shard_by(json!({"column": "dag_id", "tables": null}));
        let proposal = Proposal::new(shard.sharding.clone(), parse("-"), HALVES.map(parse).into());
        let preview = split::preview(&shard.tablet.context.inputs.accounts.admin, &proposal).await.unwrap();
        for Blocker { message, statements, .. } in preview.blockers {
            let between = |start, end| Some(message.split_once(start)?.1.split_once(end)?.0);
            let entry = between("sharding.tables: {", "}").and_then(|entry| entry.split_once(": "));
            shard.sharding.tables.extend(entry.map(|(table, column)| (table.into(), column.into())));
            shard.sharding.unique_per_shard.extend(between("constraint ", " of ").map(Into::into));
            for statement in statements {
                DB.admin("app", &statement).await;
            }
        }
        shard.splits_unchanged().await;
        shard.pod.use_airflow(DB).await;
    });
}
