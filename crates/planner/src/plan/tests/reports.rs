//! The ConfigMaps that agents may write to, in the hands of an agent that misuses them.

use super::*;

fn spoilers() -> [Value; 4] {
    [
        json!({"immutable": true}),
        json!({"immutable": true, "metadata": {"finalizers": ["example.com/keep"]}}),
        json!({"metadata": {"annotations": {api::keys::OWNER: "Shard/another"}}}),
        json!({"binaryData": {"filler": "AAAA"}}),
    ]
}

#[test]
fn reports_that_an_agent_has_spoilt_are_made_anew() {
    for name in ["shop-db.reports", "shop-db.poolers"] {
        for spoiler in spoilers() {
            let mut shop = Shop::new(json!({"pooler": {"image": "p"}}), json!({}));
            let uid = shop.get(Kind::ConfigMap, name).uid().to_owned();
            shop.store.patch(Kind::ConfigMap.key(name), &spoiler);
            shop.see_through();
            assert_ne!(shop.get(Kind::ConfigMap, name).uid(), uid, "{name}: {spoiler}");
            shop.says("Ready", &["True"]);
        }
    }
}

#[test]
fn a_users_config_map_with_the_name_of_the_reports_is_left_alone() {
    for (name, is_running) in [("shop-db.reports", false), ("shop-db.poolers", true)] {
        let mut shop = if is_running { Shop::new(json!({}), json!({})) } else { Shop::empty() };
        shop.store.patch(Kind::ConfigMap.key(name), &json!({"immutable": true, "data": {"mine": "yes"}}));
        shop.apply(json!({"pooler": {"image": "p"}}), json!({}));
        shop.says("Stalled", &["NameCollision", name]);
        assert_eq!(shop.get(Kind::ConfigMap, name).text("/data/mine"), Some("yes"));
    }
}
