//! What applications and tools do across shards.

use futures::future::join_all;

use super::*;

const ROWS: &str = "INSERT INTO countries (name) VALUES ('a'), ('b');
    INSERT INTO tenants (name, country) SELECT 'tenant ' || n, 1 + n % 2 FROM generate_series(1, 8) n;
    INSERT INTO projects SELECT n, 1 + n % 8, E'a\\t\"b\",\\n\\\\' || n, 'low' FROM generate_series(1, 20) n;
    INSERT INTO tasks SELECT n, 1 + n % 20 % 8, nullif(n % 20, 0), nullif(repeat('x', n % 3), 'x'), n FROM generate_series(1, 200) n";

async fn filled(port: u16) -> Client {
    let client = Client::to(port).await;
    client.query(SCHEMA).await;
    client.query(ROWS).await;
    client
}

#[test]
fn workers_that_skip_locked_rows_take_each_job_once_and_lock_no_more_than_they_take() {
    with_group(18, 4, async |_| {
        let (first, second) = (filled(ROUTERS[0]).await, Client::to(ROUTERS[1]).await);
        let next = "BEGIN; SELECT id FROM tasks ORDER BY size LIMIT 2 FOR UPDATE SKIP LOCKED";
        assert_eq!([first.query(next).await, second.query(next).await], ["1\n2", "3\n4"]);
        tokio::join!(first.query("ROLLBACK"), second.query("ROLLBACK"));

        let take = "UPDATE tasks SET title = 'taken' WHERE id IN (
            SELECT id FROM tasks WHERE title IS DISTINCT FROM 'taken' ORDER BY size LIMIT 3 FOR UPDATE SKIP LOCKED) RETURNING id";
        let work = async |port| {
            let (worker, mut taken) = (Client::to(port).await, Vec::<u32>::new());
            while first.query("SELECT count(*) FROM tasks WHERE title = 'taken'").await != "200" {
                taken.extend(worker.query(take).await.lines().map(|id| id.parse::<u32>().unwrap()));
            }
            taken
        };
        let mut taken = join_all([ROUTERS, ROUTERS].concat().into_iter().map(work)).await.concat();
        taken.sort_unstable();
        assert_eq!(taken, Vec::from_iter(1..=200));
    });
}

#[test]
fn psql_and_pg_dump_show_what_they_show_of_a_single_server() {
    with_group(18, 4, async |group| {
        tokio::join!(filled(ROUTERS[0]), filled(PLAIN));
        let ordered = "(SELECT * FROM projects p JOIN tasks t ON t.project_id = p.id ORDER BY t.id)";
        let copies = [
            "",
            "(FORMAT csv, HEADER, FORCE_QUOTE (title))",
            "(DELIMITER ',', NULL 'none')",
            "(FORMAT csv, ESCAPE '\\', NULL '1')",
        ];
        let copies = copies.map(|options| format!("COPY {ordered} TO STDOUT {options}"));
        let describing = ["\\d", "\\d tasks", "\\d+ totals", "\\dt", "\\di", "\\dT", "\\dn", "\\dy", "\\df"];
        for command in describing.into_iter().chain(copies.iter().map(String::as_str)) {
            let [routed, plain] = [ROUTERS[0], PLAIN].map(async |port| group.run(port, "psql", &["-c", command]).await);
            assert_eq!(routed.await, plain.await, "{command}");
        }

        // The dump goes into a single server, which then has all that the group has, and takes any key.
        let (dump, plain) = (data(1), Client::to(PLAIN).await);
        group.run(ROUTERS[0], "pg_dump", &["--format=custom", "--file", &dump]).await;
        plain.query("CREATE DATABASE restored").await;
        group.run(PLAIN, "pg_restore", &["--exit-on-error", "--dbname=restored", &dump]).await;
        let restored = Client::open(PLAIN, "dbname=restored").await.unwrap();
        for sql in [
            "SELECT * FROM tenants n JOIN projects p ON p.tenant_id = n.id FULL JOIN tasks t ON t.project_id = p.id ORDER BY t.id, p.id",
            "SELECT conrelid::regclass::text, pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid > 16384 ORDER BY 1, 2",
            "INSERT INTO accounts SELECT generate_series(1, 9) RETURNING *",
        ] {
            assert_eq!(restored.query(sql).await, plain.query(sql).await);
        }
    });
}

#[test]
fn a_statement_that_brings_too_much_together_is_refused_and_one_whose_rows_are_concatenated_never_is() {
    with_group(18, 2, async |group| {
        let mut client = filled(ROUTERS[0]).await;
        group.configure(|config| config.gather_limit = 1 << 20);
        client.query("UPDATE tasks SET title = repeat('x', 10000)").await;
        assert_eq!(client.error("SELECT count(*) FROM tasks a JOIN tasks b ON a.title = b.title").await, "54000");
        assert_eq!(client.query("SELECT sum(length(title)) FROM tasks").await, "2000000");
        for streamed in
            ["SELECT title FROM tasks", "DECLARE c CURSOR FOR SELECT title FROM tasks; FETCH 150 FROM c; FETCH ALL c"]
        {
            assert_eq!(client.query(streamed).await.len(), 200 * 10_001 - 1);
        }

        // These are more than the router would keep of any result.
        let transaction = client.0.transaction().await.unwrap();
        let portal = transaction.bind("SELECT repeat(title, $1) FROM tasks", &[&40]).await.unwrap();
        for count in [70, 70, 60, 0] {
            assert_eq!(transaction.query_portal(&portal, 70).await.unwrap().len(), count);
        }
    });
}

#[test]
fn djangos_admin_lists_counts_searches_and_deletes_on_four_shards() {
    in_pod(&["postgresql=18", "django"], async |pod| {
        let group = Group::start(pod, 4).await;
        let django =
            async |port, command| group.run(port, "python", &["-B", "tests/databases/django/serve.py", command]).await;
        django(PLAIN, "migrate").await;
        // The join table gets its key as it would before a split.
        let key = "ALTER TABLE shop_product_tags ADD tenant_id bigint;
            CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS $$
                BEGIN NEW.tenant_id = (SELECT tenant_id FROM shop_product WHERE id = NEW.product_id); RETURN NEW; END $$;
            CREATE TRIGGER fill BEFORE INSERT ON shop_product_tags FOR EACH ROW EXECUTE FUNCTION fill()";
        group.run(PLAIN, "psql", &["-c", key]).await;
        group.run(PLAIN, "pg_dump", &["--file", &data(1)]).await;
        group.run(ROUTERS[0], "psql", &["--set=ON_ERROR_STOP=1", "--single-transaction", "--file", &data(1)]).await;
        assert_eq!(django(ROUTERS[0], "browse").await, "ok");
    });
}
