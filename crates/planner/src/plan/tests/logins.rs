//! Secrets, and the pods that log in with them.

use api::keys;

use super::*;
use crate::render::secret::data;

fn workers() -> Value {
    json!({"exec": [{"name": "workers", "dependsOn": ["db"], "template": pod()}, {"name": "other", "template": pod()}]})
}

fn template(shop: &Shop, pool: &str) -> Value {
    shop.get(Kind::StatefulSet, &format!("shop-{pool}")).at("/spec/template").clone()
}

#[test]
fn a_new_shards_uri_has_no_parameters_and_other_keys_serve_libpq_java_and_readers() {
    let shop = Shop::new(json!({}), json!({}));
    let uri = |key| shop.get(Kind::Secret, "shop-db-credentials").secret(key).unwrap();
    assert!(uri("uri").ends_with("@shop-db-leader.test.svc:5432/app"));
    assert!(uri("replicas-uri").ends_with("@shop-db-replicas.test.svc:5432/app"));
    assert!(uri("libpq-uri").starts_with(&format!("{}?connect_timeout=", uri("uri"))));
    assert!(uri("jdbc-uri").starts_with("jdbc:postgresql://shop-db-leader.test.svc:5432/app?user=app&password="));
}

#[test]
fn workers_get_the_login_of_every_shard_and_of_later_ones_without_a_restart() {
    let mut shop = Shop::new(json!({"shards": 2, "replicas": 1}), workers());
    let before = template(&shop, "workers");
    assert!(before.to_string().contains("db/credentials.json"));
    shop.apply(json!({"shards": 4, "replicas": 1}), workers());
    let file: Value =
        serde_json::from_str(&shop.get(Kind::Secret, "shop-db.credentials").secret("credentials.json").unwrap())
            .unwrap();
    assert_eq!(file.as_object().unwrap().len(), 6);
    assert_eq!(
        file["shop-db-c0-x"]["uri"].as_str(),
        shop.get(Kind::Secret, "shop-db-c0-x-credentials").secret("uri").as_deref()
    );
    assert_eq!(template(&shop, "workers"), before);
}

#[test]
fn a_new_password_rolls_the_pods_that_hold_it_and_no_others() {
    let mut shop = Shop::new(json!({}), workers());
    let revisions = |shop: &Shop| {
        ["workers", "other"].map(|pool| template(shop, pool)["metadata"]["annotations"][keys::REVISION].clone())
    };
    let before = revisions(&shop);
    shop.store.patch(Kind::Secret.key("shop-db-credentials"), &json!({"data": {"password": data("new")}}));
    shop.settle();
    let after = revisions(&shop);
    assert!(after[0] != before[0] && after[1] == before[1]);
    shop.says("Ready", &["True"]);
}

#[test]
fn a_users_secret_under_our_name_is_never_changed_or_taken_over() {
    let (mut shop, name) = (Shop::empty(), "shop-db-credentials");
    shop.store.patch(
        Kind::Secret.key(name),
        &json!({"data": {"username": data("me"), "password": data("a"), "host": data("mine"), "uri": data("mine")}}),
    );
    let theirs = shop.get(Kind::Secret, name).clone();
    for credentials in [json!({"secretName": name}), Value::Null] {
        shop.apply(json!({"credentials": credentials, "storage": {"whenDeleted": "Delete"}}), workers());
        shop.says("Ready", &["True"]);
        assert_eq!(shop.get(Kind::Secret, name).body, theirs.body);
        assert_eq!(shop.get(Kind::Secret, "shop-db-connection").secret("username").unwrap(), "me");
        assert!(!template(&shop, "workers").to_string().contains(name));
    }
}
