//! What holds a split, and the advice that comes with it.

use super::*;

#[test]
fn a_unique_constraint_without_the_key_holds_a_split_until_it_is_listed() {
    in_pod(&["postgresql=18"], async |pod| {
        let schema = "
            CREATE TABLE people (id serial PRIMARY KEY, tenant_id bigint, token uuid UNIQUE DEFAULT gen_random_uuid(),
                email text UNIQUE, nick text, during int4range, EXCLUDE USING gist (during WITH &&), UNIQUE (nick, tenant_id));
            CREATE UNIQUE INDEX by_nick ON people (lower(nick)) INCLUDE (tenant_id);
            CREATE TABLE profiles (tenant_id bigint, person int UNIQUE REFERENCES people, email text UNIQUE REFERENCES people (email));
            CREATE SEQUENCE turns MAXVALUE 99 CYCLE;
            CREATE TABLE tickets (tenant_id bigint, turn int UNIQUE DEFAULT nextval('turns'), at date, UNIQUE (turn, tenant_id))
                PARTITION BY RANGE (turn);
            CREATE TABLE early_tickets PARTITION OF tickets DEFAULT;
            CREATE TABLE countries (code text UNIQUE)";
        let mut shard = Shard::new(pod, schema).await;
        let held = ["people_email_key", "people_during_excl", "by_nick", "profiles_email_key", "tickets_turn_key"];
        let message = shard.is_held(&[&held[..], &["sharding.uniquePerShard"]].concat()).await;
        assert_eq!(message.lines().count(), held.len(), "{message}");

        DB.app("ALTER TABLE tenants ADD UNIQUE (name)").await;
        let message = shard.is_held(&["tenants_name_key"]).await;
        let offers_key = |name| message.lines().any(|line| line.contains(name) && line.contains(" to it, or"));
        assert_eq!(["by_nick", "people_email_key", "tenants_name_key"].map(offers_key), [true, false, false]);
        DB.app("ALTER TABLE tenants DROP CONSTRAINT tenants_name_key").await;

        shard.shard_by(json!({"uniquePerShard": ["public.by_nick", "people_emial_key"]}));
        assert!(!shard.is_held(&["there is no constraint or index people_emial_key"]).await.contains("by_nick"));
        shard.shard_by(json!({"uniquePerShard": held}));
        shard.check("-", &HALVES).await.unwrap();
    });
}

#[test]
fn a_key_whose_equal_values_differ_as_text_holds_a_split_until_its_type_is_changed() {
    in_pod(&["postgresql=18"], async |pod| {
        let schema = "
            CREATE EXTENSION citext;
            CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
            CREATE DOMAIN amount AS numeric; CREATE DOMAIN nested AS amount; CREATE DOMAIN whole AS numeric(9);
            CREATE TABLE a (tenant_id citext); INSERT INTO a VALUES ('Shop'), ('shop');
            CREATE TABLE b (tenant_id numeric); INSERT INTO b VALUES (42), (42.0);
            CREATE TABLE c (tenant_id text COLLATE blind);
            CREATE TABLE d (tenant_id nested); CREATE TABLE e (tenant_id numeric(9, 2));
            CREATE TABLE good (tenant_id whole); CREATE TABLE padded (tenant_id char(9))";
        let mut shard = Shard::new(pod, schema).await;
        let message = shard.is_held(&["public.a.", "public.b.", "public.c.", "public.d.", "public.e."]).await;
        assert!(!message.contains("good") && !message.contains("padded"), "{message}");
        follow_advice(&message).await;
        shard.check("-", &HALVES).await.unwrap();
        let spellings = "SELECT DISTINCT tenant_id::text FROM a UNION ALL SELECT DISTINCT tenant_id::text FROM b";
        assert_eq!(DB.app(spellings).await, "shop\n42");
    });
}

#[test]
fn the_advice_for_a_join_table_gives_it_the_key_for_old_rows_and_new_ones() {
    in_pod(&["postgresql=18"], async |pod| {
        let schema = r#"
            CREATE TABLE tags (id serial PRIMARY KEY); INSERT INTO tags SELECT generate_series(1, 3);
            CREATE TABLE "Project's tags" (id serial PRIMARY KEY, project_id int NOT NULL REFERENCES projects DEFERRABLE INITIALLY DEFERRED,
                tag_id int NOT NULL REFERENCES tags, UNIQUE (project_id, tag_id));
            CREATE TABLE votes (link int REFERENCES "Project's tags" ON DELETE SET NULL, changes int DEFAULT 0);
            CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.changes := OLD.changes + 1; RETURN NEW; END $$;
            CREATE TRIGGER note BEFORE UPDATE ON votes FOR EACH ROW EXECUTE FUNCTION note();
            INSERT INTO "Project's tags" (project_id, tag_id) SELECT id, generate_series(1, 2) FROM projects;
            INSERT INTO votes SELECT id FROM "Project's tags" "#;
        let mut shard = Shard::new(pod, schema).await;
        follow_advice(&shard.is_held(&["Project's tags", "public.votes"]).await).await;
        DB.app(r#"INSERT INTO "Project's tags" (project_id, tag_id) SELECT id, 3 FROM projects"#).await;
        let joined = r#"SELECT count(*) FROM "Project's tags" JOIN projects p ON p.id = project_id"#;
        shard.keeps_sums(&[joined, r#"SELECT count(*) FROM "Project's tags""#, "SELECT count(*) FROM votes"]).await;
        assert_eq!(DB.app("SELECT max(changes) FROM votes").await, "0");
        assert_eq!(
            DB.app(r#"DELETE FROM "Project's tags"; SELECT bool_and(tenant_id IS NOT NULL) FROM votes"#).await,
            "t"
        );
    });
}

#[test]
fn every_obstacle_is_named_at_once() {
    in_pod(&["postgresql=18"], async |pod| {
        let schema = "
            CREATE TABLE invoices (org bigint REFERENCES tenants, number text UNIQUE);
            CREATE TABLE shares (tenant_id bigint, project int REFERENCES projects); INSERT INTO shares SELECT 1, id FROM projects;
            CREATE UNLOGGED TABLE cache AS SELECT 1;
            CREATE TABLE times (tenant_id timestamptz);
            CREATE TABLE sums (tenant_id numeric); CREATE POLICY own ON sums USING (tenant_id = 1);
            CREATE MATERIALIZED VIEW report AS TABLE shares;
            ALTER TABLE shares ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
            CREATE TABLE logs (tenant_id int); CREATE RULE keep AS ON DELETE TO logs DO INSTEAD NOTHING;
            ALTER TABLE logs ENABLE ALWAYS RULE keep;
            CREATE TABLE events (tenant_id int, other int) PARTITION BY LIST (other);
            CREATE TABLE near PARTITION OF events FOR VALUES IN (1);
            CREATE TABLE feed (tenant_id int); CREATE PUBLICATION feed FOR TABLE feed";
        let mut shard = Shard::new(pod, schema).await;
        let foreign = "CREATE FOREIGN DATA WRAPPER w; CREATE SERVER s FOREIGN DATA WRAPPER w;
            CREATE FOREIGN TABLE far PARTITION OF events FOR VALUES IN (2) SERVER s";
        DB.admin("app", foreign).await;
        DB.admin("app", "SELECT pg_create_logical_replication_slot('debezium', 'pgoutput')").await;
        DB.app("BEGIN; PREPARE TRANSACTION 'pending'").await;
        shard.shard_by(json!({"tables": {"tenant": "id", "near": "other"}}));
        let words = [
            "there is no table tenant",
            "sharding.tables: {invoices: org}",
            "invoices_number_key",
            "Drop policy own on table public.sums first",
            "materialized view public.report reads public.shares through its policies",
            "links rows that would be on different shards",
            "public.cache is unlogged",
            "timestamp with time zone",
            "rule keep of public.logs would fire",
            "public.far is a foreign table",
            "public.near would be split by other",
            "does not have a replica identity",
            "replication slot debezium",
            "transaction 'pending' is prepared",
        ];
        shard.is_held(&words).await;
    });
}

#[test]
fn a_library_that_refuses_the_range_constraint_holds_the_split() {
    const REFUSE: &str = r#"
        #include "postgres.h"
        #include "tcop/utility.h"
        PG_MODULE_MAGIC;
        static void refuse(PlannedStmt *plan, const char *text, bool read_only, ProcessUtilityContext context,
                           ParamListInfo parameters, QueryEnvironment *environment, DestReceiver *to, QueryCompletion *done) {
            if (strstr(text, "NO INHERIT")) elog(ERROR, "NO INHERIT is not supported");
            standard_ProcessUtility(plan, text, read_only, context, parameters, environment, to, done);
        }
        void _PG_init(void) { ProcessUtility_hook = refuse; }"#;
    in_pod(&["postgresql=18"], async |pod| {
        let library = format!("{AGENT_DIRECTORY}/refuse.so");
        fs::write(format!("{library}.c"), REFUSE).unwrap();
        // These headers ask for a file that the C library no longer has, and need nothing from it.
        fs::write(format!("{AGENT_DIRECTORY}/xlocale.h"), "").unwrap();
        let mut cc = Command::new("cc");
        cc.arg(format!("-I{AGENT_DIRECTORY}"));
        cc.args(["-shared", "-fPIC", "-I/programs/postgresql-18/include/server", "-I/programs/postgresql-18/include"]);
        pod.run(cc.args(["-o", &library, &format!("{library}.c")])).await.unwrap();
        let mut shard = Shard::empty(pod, &[("shared_preload_libraries", &library)]).await;
        DB.app(TENANTS).await;
        shard.shard_by(json!({}));
        shard.is_held(&["public.tenants", "public.projects", "NO INHERIT is not supported"]).await;

        // Such a table may have come after the last check.
        shard.stop_as_parent("-").await;
        shard.take_over("-", "-80").await;
        assert!(shard.trim().await.unwrap_err().to_string().contains("NO INHERIT is not supported"));
        assert_eq!(DB.app("INSERT INTO projects DEFAULT VALUES; SELECT count(*) FROM projects").await, "81");
    });
}

#[test]
fn the_advised_trigger_outlasts_renames_and_a_row_that_came_before_its_parent_is_mended_by_advice() {
    in_pod(&["postgresql=18"], async |pod| {
        let schema = "CREATE TABLE notes (project_id int NOT NULL REFERENCES projects INITIALLY DEFERRED, body json)";
        let mut shard = Shard::new(pod, schema).await;
        follow_advice(&shard.is_held(&["public.notes"]).await).await;
        DB.app("ALTER TABLE projects RENAME TO plans; ALTER TABLE notes RENAME project_id TO plan_id").await;
        let insert = r#"INSERT INTO notes VALUES (1, '{"b":  1}') RETURNING tenant_id = (SELECT tenant_id FROM plans WHERE id = 1), body"#;
        assert_eq!(DB.app(insert).await, r#"t|{"b":  1}"#);

        DB.app(
            "INSERT INTO notes SELECT generate_series(101, 140); INSERT INTO plans SELECT id + 100, id FROM tenants",
        )
        .await;
        follow_advice(&shard.is_held(&["with the key NULL"]).await).await;
        shard.keeps_sums(&["SELECT count(*) FROM notes JOIN plans ON id = plan_id"]).await;
    });
}
