//! The same for the statements of sqlsmith, which are far stranger.

use super::*;

/// Some of its queries take too long on any server.
const SETTINGS: &str = "SET statement_timeout = '2s'";
const CANCELLED: &str = "57014";
/// The functions whose results may depend on the server, the moment, or the order of rows.
const ARBITRARY: &str = "SELECT proname FROM pg_proc WHERE provolatile <> 'i' OR prokind = 'w' OR proname ~ 'agg|^(stddev|var|regr|cov|corr|any_value)'";

/// sqlsmith samples tables, and takes the first rows that a scan finds. Here each query has one answer.
fn made_definite(sql: &str) -> String {
    let changes = [
        (" limit 1 offset ", " ORDER BY 1 LIMIT 1 OFFSET "),
        ("limit ", "LIMIT 1000000 + "),
        ("tablesample system (", "TABLESAMPLE SYSTEM (100 + 0 * "),
        ("tablesample bernoulli (", "TABLESAMPLE BERNOULLI (100 + 0 * "),
    ];
    changes.into_iter().fold(sql.into(), |sql, (from, to)| sql.replace(from, to))
}

#[test]
#[ignore = "make test-all runs it"]
fn sqlsmiths_queries_get_a_single_servers_answers_on_four_shards() {
    with_group(18, 4, async |group| {
        let mut counts = BTreeMap::<(bool, Verdict), u64>::new();
        for seed in seeds(0..2) {
            let database = format!("seed_{seed}");
            let [router, plain] = clients_of(&Schema::new(seed, &ICU), &database).await;
            let options =
                [format!("--target=dbname={database}"), format!("--seed={seed}"), "--max-queries=1000".into()];
            let options = [&options[0], &options[1], &options[2], "--dry-run", "--exclude-catalog"];
            let generated = group.run(PLAIN, "sqlsmith", &options).await;
            let arbitrary = plain.query(ARBITRARY).await;
            tokio::join!(router.query(SETTINGS), plain.query(SETTINGS));
            let is_read =
                |sql: &&str| sql.trim_start().to_lowercase().starts_with(['s', 'w']) && !sql.contains("for update");
            for sql in generated.split(";\n").filter(is_read).map(made_definite) {
                let ask = async |client: &Client| {
                    client.query("BEGIN READ ONLY").await;
                    (sorted(client.replies(&sql).await), client.query("ROLLBACK").await).0
                };
                let plain = ask(&plain).await;
                if plain.is_err() {
                    *counts.entry((false, Verdict::Invalid)).or_default() += 1;
                    continue;
                }
                let (routed, is_arbitrary) =
                    (ask(&router).await, arbitrary.lines().any(|name| sql.contains(&format!(".{name}("))));
                let verdict = judge(&routed, &plain);
                // Which values a query computes before it has filtered its rows is up to its plan.
                let is_of_plan = routed.as_ref().is_err_and(|code| code.starts_with("22") || code == CANCELLED);
                assert!(
                    verdict != Verdict::Differs || is_arbitrary || is_of_plan,
                    "{sql}\nrouted: {routed:?}\nplain:  {plain:?}"
                );
                if ![Verdict::HasRows, Verdict::Empty].contains(&verdict) {
                    println!("{verdict:?}: {}", sql.replace('\n', " "));
                }
                *counts.entry((is_arbitrary || is_of_plan, verdict)).or_default() += 1;
            }
        }
        println!("By whether another answer may be right too: {counts:?}");
        assert!(counts[&(false, Verdict::HasRows)] > 20, "{counts:?}");
    });
}
