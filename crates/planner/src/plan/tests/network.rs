//! A shard's network policy beside the namespace's own.

use api::keys;

use super::*;

impl Shop {
    fn put_own_policy(&mut self, spec: Value) {
        self.store.edit(Kind::NetworkPolicy.key("own"), |body| body["spec"] = spec);
        self.settle();
    }

    fn admits_everybody(&self) -> bool {
        self.get(Kind::NetworkPolicy, SHARD).list("/spec/ingress").iter().any(|rule| rule["from"].is_null())
    }
}

fn deny_all() -> Value {
    json!({"podSelector": {}, "policyTypes": ["Ingress"]})
}

#[test]
fn by_default_a_shard_admits_nobody_whom_the_namespaces_policies_would_not() {
    let having =
        |operator| json!({"matchExpressions": [{"key": keys::ROLE, "operator": operator, "values": ["leader"]}]});
    for (policy, isolates) in [
        (deny_all(), true),
        (json!({"podSelector": {"matchLabels": {keys::CLUSTER: "shop"}}}), true),
        (json!({"podSelector": having("In")}), true),
        (json!({"podSelector": having("NotIn")}), true),
        (json!({"podSelector": {"matchLabels": {"app": "other"}}}), false),
        (json!({"podSelector": {}, "policyTypes": ["Egress"]}), false),
    ] {
        let mut shop = Shop::new(json!({}), json!({}));
        assert!(shop.admits_everybody());
        shop.put_own_policy(policy.clone());
        assert_eq!(shop.admits_everybody(), !isolates, "{policy}");
        shop.store.remove(&Kind::NetworkPolicy.key("own"));
        shop.settle();
        assert!(shop.admits_everybody());
    }
}

#[test]
fn a_new_shard_is_closed_from_its_first_pass_and_its_pooler_is_no_way_around() {
    let mut shop = Shop::empty();
    shop.put_own_policy(json!({"podSelector": {"matchLabels": {keys::SHARD: SHARD}}}));
    let manifest = Shop::manifest(json!({"pooler": {"image": "p"}}), json!({}));
    shop.store.edit(manifest.key(), |body| body["spec"] = manifest.at("/spec").clone());
    for subject in [Kind::Cluster.key("shop"), Kind::Shard.key(SHARD)].iter().cycle().take(12) {
        shop.store.plan(subject).writes().for_each(|step| _ = shop.store.execute(step));
        assert!(shop.store.get(Kind::NetworkPolicy, SHARD).is_none() || !shop.admits_everybody());
    }
    assert!(shop.store.get(Kind::NetworkPolicy, "shop-db-pooler").is_some());
    shop.apply(json!({"networkPolicy": "Open"}), json!({}));
    assert!(shop.admits_everybody());
}

#[test]
fn an_upgrade_cuts_off_no_client_that_only_the_released_policy_admits() {
    let mut shop = Shop::new(json!({}), json!({}));
    let key = Kind::NetworkPolicy.key(SHARD);
    shop.store.patch(key.clone(), &json!({"metadata": {"annotations": {keys::NETWORK_POLICY: null}}}));
    shop.put_own_policy(deny_all());
    assert!(shop.admits_everybody());
    shop.store.remove(&key);
    shop.settle();
    assert!(!shop.admits_everybody());
}
