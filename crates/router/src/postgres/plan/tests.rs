//! The planner's cases are in `cases/`: each statement, and under it where it goes in a group of four shards.
//! `make snapshots` records them anew.

use std::collections::BTreeSet;
use std::fs;

use protocol::KeyRange;
use protocol::router::ShardAccess;
use serde_json::{Value, json};

use super::key::Values;
use super::shape::Shape;
use super::*;
use crate::postgres::error::sqlstate;
use crate::postgres::wire::Arguments;
use crate::topology::Topology;

fn table(name: &str, key: Option<&str>, columns: &str, references: Value) -> Value {
    let column = |name: &str| {
        let (name, key_type) = name.split_once(':').unwrap_or((name, "Integer"));
        json!({"name": name, "sql_type": "bigint", "key_type": key_type, "default_varies": name == "id"})
    };
    let (columns, primary_key): (Vec<Value>, Vec<&str>) =
        (columns.split(' ').map(column).collect(), columns.matches("id ").take(1).map(str::trim).collect());
    json!({"Table": {"name": name, "key": key, "columns": columns, "primary_key": primary_key, "references": references, "is_guarded": true}})
}

fn catalog() -> Catalog {
    let view = |definition: &str, columns: &[&str]| json!({"View": {"definition": definition, "columns": columns}});
    let relations = json!({
        "tenants": table("tenants", Some("id"), "id name:Text", json!([])),
        "projects": table("projects", Some("tenant_id"), "id tenant_id name:Text", json!([])),
        "tasks": table("tasks", Some("tenant_id"), "id tenant_id project_id title:Text", json!([{"from": "project_id", "table": "projects", "to": "id"}])),
        "sites": table("sites", Some("host"), "host:Text hits", json!([])),
        "countries": table("countries", None, "id name:Text", json!([])),
        "notes": table("notes", None, "body:Text", json!([])),
        "open_tasks": view("SELECT id, tenant_id FROM tasks WHERE title = 'open'", &["id", "tenant_id"]),
        "latest_tasks": view("SELECT id, tenant_id FROM tasks ORDER BY id LIMIT 5", &["id", "tenant_id"]),
        "totals": view("SELECT tenant_id, count(*) AS n FROM tasks GROUP BY tenant_id", &["tenant_id", "n"]),
        "pg_class": "System",
        "scratch": "Temporary",
    });
    let functions = json!({
        "count": {"exists": true, "is_built_in": true, "is_aggregate": true, "is_immutable": true},
        "row_number": {"exists": true, "is_immutable": true},
        "lower": {"exists": true, "is_immutable": true},
        "unnest": {"exists": true, "is_immutable": true},
        "now": {"exists": true},
        "report": {"exists": true, "source": "select count(*) from tasks", "names_split_table": true},
        "sign_in": {"exists": true, "is_volatile": true, "source": "begin perform set_config('app.user', $1, false); end"},
    });
    let mut catalog: Catalog = serde_json::from_value(json!({"is_sharded": true, "functions": functions})).unwrap();
    catalog.defaults = serde_json::from_value(json!({"isolation": "read committed", "is_standard": true})).unwrap();
    for (name, relation) in relations.as_object().unwrap() {
        catalog.add_relation(format!("\"{name}\""), serde_json::from_value(relation.clone()).unwrap());
    }
    catalog
}

/// Other functions are volatile built-in ones, and other relations do not exist.
fn plan_of(sql: &str, shape: &Shape, catalog: &mut Catalog) -> Plan {
    loop {
        let missing = match plan(sql.as_bytes(), &shape.literals, catalog) {
            Ok(plan) => return plan,
            Err(missing) => missing,
        };
        let volatile = catalog::Function { exists: true, is_volatile: true, ..Default::default() };
        missing.functions.into_iter().for_each(|name| catalog.add_function(name, volatile.clone()));
        catalog.triggers.extend(
            missing.triggers.into_iter().map(|name| (name, catalog::Function { exists: true, ..Default::default() })),
        );
        missing.relations.into_iter().for_each(|name| catalog.add_relation(name, catalog::Relation::Unknown));
    }
}

/// `$1` is 42, and `$2` an array of 1 and 42.
fn printed(sql: &str, catalog: &mut Catalog) -> String {
    let shard = |range: KeyRange| ShardAccess { name: range.to_string(), range, ..ShardAccess::default() };
    let topology = Topology::default();
    topology.update(&Vec::from_iter(KeyRange::equal_parts(4).into_iter().map(shard)), &BTreeSet::new(), |_| ());
    let (layout, shape) = (topology.layout().unwrap(), Shape::of(sql.as_bytes()).unwrap_or_default());
    layout.shards.iter().for_each(|shard| shard.set_trimming(false));
    let plan = plan_of(sql, &shape, catalog);
    let values = Values {
        sql: sql.as_bytes(),
        literals: &shape.literals,
        types: &[],
        arguments: &Arguments::text(&["42", "{1,42}"]),
    };
    let placement = if let Route::Split(split) = &plan.route {
        Some(place::place(split, &plan.effects, &values, &layout, None))
    } else {
        None
    };
    let (shards, why) = explain::describe(&plan.route, placement.as_ref(), 4, false);
    let shards = if shards.len() == 4 {
        vec!["all"]
    } else {
        shards.iter().map(|it| layout.shards[*it].name.as_str()).collect()
    };
    let Effects { settings, may_pin, pins, .. } = &plan.effects;
    let notes =
        [(!settings.is_empty(), format!("; sets {}", settings.join(", "))), (*may_pin || *pins, "; may pin".into())];
    let notes: String = notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note).collect();
    format!("{}{}{why}{notes}", shards.join(" "), if shards.is_empty() { "" } else { ": " })
}

fn case_files() -> Vec<(std::path::PathBuf, String)> {
    let mut paths: Vec<_> =
        fs::read_dir("src/postgres/plan/cases").unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.into_iter().map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn is_statement(line: &&str) -> bool {
    !line.is_empty() && !line.starts_with([' ', '#'])
}

fn deeply(test: impl FnOnce() + Send) {
    crate::block_on(async || test()).unwrap();
}

#[test]
fn statements_go_where_their_recorded_plans_say() {
    let mut catalog = catalog();
    for (path, recorded) in case_files() {
        let mut line = |line| {
            if is_statement(&line) {
                format!("{line}\n  {}\n", printed(line, &mut catalog))
            } else {
                format!("{line}\n")
            }
        };
        let present: String = recorded.lines().filter(|line| !line.starts_with(' ')).map(&mut line).collect();
        if std::env::var_os("SHARDWRIGHT_RECORD").is_some() {
            fs::write(&path, &present).unwrap();
            continue;
        }
        let pairs = present.lines().zip(recorded.lines()).collect::<Vec<_>>();
        pairs.windows(2).for_each(|pair| assert_eq!(pair[1].0, pair[1].1, "{}", pair[0].0));
        assert_eq!(present, recorded);
    }
}

#[test]
fn a_plan_that_is_cached_holds_for_every_statement_of_its_shape() {
    let (mut catalog, mut random, mut compared) = (catalog(), fastrand::Rng::with_seed(1), 0);
    for sql in case_files().iter().flat_map(|(_, text)| text.lines().filter(is_statement)) {
        let Some(shape) = Shape::of(sql.as_bytes()).filter(|shape| !shape.literals.is_empty()) else { continue };
        let mut other = sql.to_owned();
        for range in shape.literals.iter().rev().filter(|range| !sql[(*range).clone()].contains('.')) {
            let quote = if sql[range.clone()].ends_with('\'') { "'" } else { "" };
            other.replace_range(range.clone(), &format!("{quote}{}{quote}", random.u64(..) >> random.u32(..64)));
        }
        let (plan, other_shape) = (plan_of(sql, &shape, &mut catalog), Shape::of(other.as_bytes()).unwrap());
        if !plan.effects.depends_on_literals {
            assert_eq!(
                (&shape.text, &plan),
                (&other_shape.text, &plan_of(&other, &other_shape, &mut catalog)),
                "{other}"
            );
            compared += 1;
        }
    }
    assert!(compared > 40, "{compared}");
}

#[test]
fn statements_that_are_cut_and_spliced_at_random_are_planned_or_refused() {
    let texts = case_files();
    let cases: Vec<Vec<&str>> = texts
        .iter()
        .flat_map(|(_, text)| text.lines().filter(is_statement))
        .map(|it| it.split(' ').collect())
        .collect();
    let (mut catalog, mut random, mut readable) = (catalog(), fastrand::Rng::with_seed(1), 0);
    for _ in 0..10_000 {
        let [mut words, other] = [(); 2].map(|()| random.choice(&cases).unwrap().clone());
        let (start, from) = (random.usize(..words.len()), random.usize(..other.len()));
        words.splice(
            start..random.usize(start..=words.len()),
            other[from..random.usize(from..=other.len())].iter().copied(),
        );
        readable += usize::from(!printed(&words.join(" "), &mut catalog).contains("cannot read"));
    }
    assert!(readable > 1000, "{readable}");
}

#[test]
fn a_statement_is_planned_up_to_the_limit_of_depth_and_refused_past_it() {
    let chains: [fn(usize) -> String; 6] = [
        |count| format!("SELECT 1{}", "+1".repeat(count / 2)),
        |count| format!("SELECT {}1", "- ".repeat(count)),
        |count| format!("SELECT {}1{}", "(SELECT ".repeat(count / 4), ")".repeat(count / 4)),
        |count| format!("SELECT 1, 2{}", " UNION SELECT 1, 2".repeat(count)),
        |count| format!("SELECT FROM notes{}", " JOIN notes ON true AND true".repeat(count)),
        |count| format!("SELECT {}1{}", "CASE WHEN true THEN ".repeat(count / 3), " END".repeat(count / 3)),
    ];
    deeply(|| {
        for chain in chains {
            let route = |count| plan_of(&chain(count), &Shape::default(), &mut catalog()).route;
            assert_eq!(route(syntax::DEPTH_LIMIT - 20), Route::Any, "{}", chain(4));
            assert!(matches!(route(200_000), Route::Refused(it) if it.code == sqlstate::TOO_COMPLEX), "{}", chain(4));
        }
        let wide = format!("SELECT FROM notes WHERE body IN (0{}){}", ", 1".repeat(10_000), " OR 1 = 1".repeat(10_000));
        assert_eq!(plan_of(&wide, &Shape::default(), &mut catalog()).route, Route::Any);
    });
}
