use super::{Description, Kind};
use crate::postgres::loopback::databases::{AWKWARD, Part};
use crate::postgres::loopback::in_pod;

#[test]
fn the_comparison_notices_each_kind_of_difference() {
    in_pod(&["postgresql=18"], async |pod| {
        let server = pod.server(18, 5433, &[], &[]).await;
        pod.load(server, &[Part::Objects, Part::Unlogged]).await;
        let before = server.describe("app").await;
        let changes = [
            ("DELETE FROM ONLY notes WHERE ctid = '(0,1)'", Kind::Rows, "public.notes"),
            ("SELECT lo_put(424242, 4000, 'x')", Kind::Rows, "large objects"),
            (
                "ALTER TABLE people DISABLE TRIGGER note_deletion",
                Kind::Catalog,
                "trigger note_deletion on public.people",
            ),
            (
                "ALTER TABLE vault.secrets NO FORCE ROW LEVEL SECURITY, OWNER TO app",
                Kind::Visibility,
                "vault.secrets as app",
            ),
            ("ALTER ROLE dba NOSUPERUSER", Kind::Visibility, "vault.invoiced_tenants() as analyst"),
            ("ALTER ROLE migrator PASSWORD 'other'", Kind::Visibility, "login as migrator"),
            ("GRANT DELETE ON offices TO readers", Kind::Rights, "analyst on table public.offices"),
            (
                "ALTER DEFAULT PRIVILEGES FOR ROLE app IN SCHEMA public REVOKE SELECT ON TABLES FROM readers",
                Kind::LaterRights,
                "analyst on table public.\"later by app\"",
            ),
            ("ALTER DATABASE app RESET timezone", Kind::Settings, "TimeZone as app"),
            ("ALTER DATABASE app RESET shop.currency", Kind::Settings, "shop.currency as acme"),
            ("ALTER ROLE app SET default_text_search_config = simple", Kind::TextSearch, "words as app"),
            (
                "ALTER COLLATION bytewise RENAME TO c; CREATE COLLATION bytewise FROM unicode",
                Kind::SortOrder,
                "public.bytewise",
            ),
            ("SELECT setval('countdown', -2)", Kind::Sequences, "public.countdown"),
            ("SELECT setval('never_used', 100)", Kind::Sequences, "public.never_used"),
        ];
        for (change, ..) in changes {
            server.admin("app", change).await;
        }
        let differences = before.differences(&server.describe("app").await);
        for (change, kind, subject) in changes {
            assert!(differences.iter().any(|found| found.kind == kind && found.subject == subject), "{change}");
        }
    });
}

#[test]
fn describing_changes_nothing_and_shards_add_up_only_with_each_tenant_once() {
    in_pod(&["postgresql=14"], async |pod| {
        let server = pod.server(14, 5433, &[], &[]).await;
        pod.load(server, AWKWARD).await;
        server.describe("app").await.assert_same(&server.describe("app").await);

        let mut descriptions = Vec::new();
        for (name, tenants) in [("whole", "1, 2"), ("low", "1, 1"), ("high", "2, 2")] {
            server.admin("postgres", &format!("CREATE DATABASE {name}")).await;
            let tables = format!(
                "CREATE TABLE shared AS SELECT 0; CREATE TABLE split AS SELECT generate_series({tenants}) AS tenant_id"
            );
            server.admin(name, &tables).await;
            descriptions.push(server.describe(name).await);
        }
        let (whole, halves) = descriptions.split_first().unwrap();
        whole.assert_same(&Description::sum(halves));
        let twice = whole.differences(&Description::sum(&descriptions));
        assert!(twice.iter().any(|found| found.kind == Kind::Rows && found.subject == "public.split"));
    });
}
