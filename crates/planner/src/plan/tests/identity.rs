//! The ServiceAccounts to which a cloud grants access to the store.

use std::collections::BTreeSet;

use super::*;

fn store() -> Value {
    json!({"url": "s3://backups", "serviceAccountAnnotations": {"example.com/role": "backups"}})
}

impl Shop {
    fn accounts_of_pods(&self) -> Vec<&str> {
        let pods = self.store.of_kind(Kind::Pod).filter(|pod| pod.label(api::keys::ROUTER).is_none());
        let accounts = pods.map(|pod| text(pod.at("/spec/serviceAccountName")));
        accounts.collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn role_of(&self, account: &str) -> Option<&str> {
        self.get(Kind::ServiceAccount, account).annotation("example.com/role")
    }
}

#[test]
fn a_clusters_tablets_have_one_account_before_and_after_a_split() {
    let group = |shards| json!({"shards": shards, "sharding": {"column": "tenant"}});
    let mut shop = Shop::new(group(1), json!({"backup": store()}));
    assert_eq!(shop.accounts_of_pods(), ["shop.store"]);
    shop.apply(group(2), json!({"backup": store()}));
    shop.see_through();
    shop.get(Kind::Pod, "shop-db-x-80-0");
    assert_eq!((shop.accounts_of_pods(), shop.role_of("shop.store")), (vec!["shop.store"], Some("backups")));
    let subjects = shop.get(Kind::RoleBinding, "shop-db-x-80-agent").list("/subjects");
    assert!(subjects.iter().any(|subject| subject["name"] == "shop.store"));
}

#[test]
fn a_clone_annotates_its_accounts() {
    let mut source = store();
    merge(&mut source, &json!({"cluster": "original", "encryptionSecret": "key"}));
    let mut shop = Shop::empty();
    shop.store.patch(Kind::Cluster.key("shop"), &Shop::manifest(json!({}), json!({"restoreFrom": source})).body);
    shop.plan();
    assert_eq!(shop.role_of("shop.secret-backup"), Some("backups"));
    shop.settle();
    assert_eq!((shop.accounts_of_pods(), shop.role_of("shop.store")), (vec!["shop.store"], Some("backups")));
}

#[test]
fn a_shard_whose_own_account_the_cloud_knows_keeps_it() {
    let mut shop = Shop::new(json!({}), json!({"backup": store()}));
    // As 0.1.0 leaves it.
    shop.store.edit(Kind::ConfigMap.key("shop-db.shard-record"), |record| {
        record["data"]["operator"] = text(&record["data"]["operator"]).replace(r#""sharesAccount":true,"#, "").into();
    });
    shop.apply(json!({"image": "b"}), json!({"backup": store()}));
    shop.see_through();
    assert_eq!((shop.accounts_of_pods(), shop.role_of("shop-db-agent")), (vec!["shop-db-agent"], Some("backups")));
}

#[test]
fn with_a_login_in_a_secret_each_shard_keeps_an_account_of_its_own() {
    let shop = Shop::new(json!({}), json!({"backup": {"url": "s3://backups", "credentialsSecret": "store"}}));
    assert_eq!(shop.accounts_of_pods(), ["shop-db-agent"]);
}
