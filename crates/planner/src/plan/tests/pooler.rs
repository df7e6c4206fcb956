//! A shard's pooler.

use api::keys;
use api::shard::ShardSpec;
use protocol::Capability;
use protocol::access::{ACCESS_KEY, Access, PoolerToken};
use protocol::pooler::{POOLER_CONFIG_KEY, PoolerConfig, PoolerReport};

use super::*;
use crate::observe::{Secret, View};

fn pooled(group: Value) -> Value {
    let mut base = json!({"pooler": {"image": "p"}});
    merge(&mut base, &group);
    base
}

impl Shop {
    fn poolers(&self) -> Vec<&Object> {
        self.store.of_kind(Kind::Pod).filter(|pod| pod.label(keys::POOLER).is_some() && !pod.terminating()).collect()
    }

    fn pooler_config(&self) -> PoolerConfig {
        Secret::of(self.get(Kind::Secret, "shop-db.pooler")).decode(POOLER_CONFIG_KEY).unwrap()
    }
}

fn refusal(group: Value) -> String {
    let mut spec = json!({"engine": "postgres", "image": "a", "replicas": 3, "storage": {"size": "1Gi"}});
    merge(&mut spec, &pooled(group));
    let spec: ShardSpec = serde_json::from_value(spec).unwrap();
    spec.validate(&spec.engine().unwrap()).err().map(|invalid| invalid.to_string()).unwrap_or_default()
}

#[test]
fn a_pooler_comes_and_goes_without_a_restart_and_leaves_nothing() {
    let mut shop = Shop::new(json!({}), json!({}));
    assert_eq!(shop.steps_of(pooled(json!({})), json!({})), [0, 1].map(|n| format!("start pooler shop-db-pooler-{n}")));
    shop.says("Ready", &["True"]);
    let uri = shop.get(Kind::Secret, "shop-db-credentials").secret("pooler-uri").unwrap();
    assert!(uri.ends_with("@shop-db-pooler.test.svc:5432/app"), "{uri}");
    assert!(text(&shop.get(Kind::ConfigMap, "shop-db-shards").body["data"]["shards.json"]).contains("shop-db-pooler"));

    let more = pooled(json!({"pooler": {"config": {"server_fast_close": true}}}));
    assert_eq!(shop.steps_of(more, json!({})), ["reload pooler shop-db"]);
    assert_eq!(shop.pooler_config().config["server_fast_close"], "1");

    let removal = ["remove pooler shop-db-pooler", "stop pooler shop-db-pooler-0", "stop pooler shop-db-pooler-1"];
    assert_eq!(shop.steps_of(json!({}), json!({})), removal);
    assert!(shop.store.world.objects.keys().all(|key| !key.name.contains("pooler")));
    assert_eq!(shop.get(Kind::Secret, "shop-db-credentials").secret("pooler-uri"), None);
}

#[test]
fn a_pooler_holds_neither_the_superusers_password_nor_the_tablets_key_nor_a_vote() {
    let shop = Shop::new(pooled(json!({"users": [{"name": "web"}], "tls": {"mode": "Required"}})), json!({}));
    let (pooler_config, access) =
        (shop.pooler_config(), shop.get(Kind::Secret, "shop-db.access").secret("access.json").unwrap());
    assert!(pooler_config.passwords.keys().eq(["app", "web"]));
    assert!(!access.contains(pooler_config.certificates.unwrap().key.lines().nth(2).unwrap()));
    assert!(!shop.get(Kind::Role, "shop-db-pooler").body.to_string().contains("shop-db.reports"));
    assert!(shop.poolers().iter().all(|pod| !pod.at("/spec").to_string().contains("shop-db-admin")));
}

#[test]
fn old_poolers_serve_until_new_ones_are_ready_and_a_new_operator_replaces_none() {
    let mut shop = Shop::new(pooled(json!({})), json!({}));
    let images =
        |shop: &Shop| shop.poolers().iter().map(|pod| text(pod.at("/spec/containers/0/image"))).collect::<String>();
    shop.store.world.agent_image = "newer".into();
    shop.plan();
    assert_eq!(images(&shop), "pp");

    shop.store.edit(Kind::Cluster.key("shop"), |body| body["spec"]["tablets"][0]["pooler"]["image"] = "q".into());
    (0..5).for_each(|_| shop.wait(60));
    assert_eq!(images(&shop), "ppq");
    shop.settle();
    assert_eq!(images(&shop), "qq");
    shop.says("Ready", &["True"]);
}

#[test]
fn ready_hides_no_failure_of_a_pooler() {
    for (change, words) in [
        (json!({"rejected": "no such setting"}), "SettingsRejected"),
        (json!({"problem": "no pgbouncer"}), "PoolerFailing"),
        (json!({"misses": "shop-db-0"}), "does not reach the agent of shop-db-0"),
    ] {
        let mut shop = Shop::new(pooled(json!({})), json!({}));
        let mut report =
            protocol::json(&PoolerReport { pod_uid: shop.poolers()[0].uid().into(), ..Default::default() });
        merge(&mut report, &change);
        shop.store
            .patch(Kind::ConfigMap.key("shop-db.poolers"), &json!({"data": {"shop-db-pooler-0": report.to_string()}}));
        shop.plan();
        shop.says("Stalled", &["True", words]);
    }
    let mut shop = Shop::new(pooled(json!({})), json!({}));
    shop.report("shop-db-1", |report| report.status.capabilities.retain(|it| *it != Capability::Pooler));
    shop.says("Ready", &["False", "shop-db-1 has an older agent"]);
}

#[test]
fn a_rejected_setting_stalls_the_cluster_and_does_not_fail_the_group_that_serves() {
    let mut shop = Shop::new(pooled(json!({})), json!({}));
    let rejected = Some("unknown parameter: pool_sise".into());
    let report = PoolerReport { pod_uid: shop.poolers()[0].uid().into(), rejected, ..Default::default() };
    let data = json!({"data": {"shop-db-pooler-0": protocol::json(&report).to_string()}});
    shop.store.patch(Kind::ConfigMap.key("shop-db.poolers"), &data);
    shop.plan();
    shop.says("Stalled", &["True SettingsRejected", "pooler.config", "pool_sise"]);
    assert_eq!(shop.get(Kind::Cluster, "shop").text("/status/components/0/state"), Some("Ready"));
}

#[test]
fn a_stop_takes_the_pooler_down_first() {
    let mut shop = Shop::new(pooled(json!({})), json!({}));
    let steps = shop.steps_of(pooled(json!({})), json!({"stopped": true}));
    assert_eq!(steps[1..3], ["stop pooler shop-db-pooler-1", "stop tablet shop-db-0"]);
    assert_eq!(shop.store.of_kind(Kind::Pod).count(), 0);
}

#[test]
fn pools_are_sized_to_fit_the_leader_unless_the_user_has_sized_them() {
    let users = json!([{"name": "a"}, {"name": "b"}]);
    let shop = Shop::new(pooled(json!({"users": users})), json!({}));
    assert_eq!(shop.pooler_config().config["default_pool_size"], "10");
    let sized = json!({"users": users, "pooler": {"config": {"default_pool_size": 20}}});
    assert!(refusal(sized.clone()).contains("may open 120 connections"));
    for cure in [json!({"config": {"max_connections": 130}}), json!({"pooler": {"config": {"max_db_connections": 45}}})]
    {
        let mut cured = sized.clone();
        merge(&mut cured, &cure);
        assert_eq!(refusal(cured), "");
    }
}

#[test]
fn pools_grow_only_once_the_leader_has_room_for_them() {
    let with_limit = |limit| pooled(json!({"config": {"max_connections": limit}}));
    let mut shop = Shop::new(with_limit(40), json!({}));
    let size = |shop: &Shop| shop.pooler_config().config["default_pool_size"].clone();
    let before = size(&shop);
    shop.store
        .edit(Kind::Cluster.key("shop"), |body| body["spec"]["tablets"][0]["config"]["max_connections"] = "200".into());
    shop.plan();
    assert_eq!(size(&shop), before);
    shop.see_through();
    assert_eq!(size(&shop), "20");
}

#[test]
fn a_pooler_that_cannot_work_is_refused_with_its_field() {
    for (group, start) in [
        (json!({"engine": "valkey"}), "spec.pooler: only postgres"),
        (json!({"pooler": {"config": {"auth_type": "trust"}}}), "spec.pooler.config.auth_type: Shardwright manages"),
        (
            json!({"pooler": {"config": {"verbose": "1\nauth_type = any"}}}),
            "spec.pooler.config.verbose: write the value",
        ),
        (json!({"pooler": {"config": {"%include a": "1"}}}), "spec.pooler.config.%include a: a setting's name"),
        (json!({"pooler": {"config": {"default_pool_size": 50}}}), "spec.pooler.config.default_pool_size: the poolers"),
        (json!({"pooler": {"config": {"reserve_pool_size": 50}}}), "spec.pooler.config.reserve_pool_size: the poolers"),
        (json!({"config": {"max_connections": 10}}), "spec.pooler: the poolers may open 2"),
        (json!({"pooler": {"drainTimeout": "1m"}}), "spec.pooler.drainTimeout: allow at most 10s"),
        (json!({"pools": [{"name": "pooler", "replicas": 1}]}), "spec.pools[0].name"),
        (json!({"hba": ["host all +staff all md5"]}), "spec.hba[0]: the pooler cannot enforce the names +staff"),
    ] {
        let refusal = refusal(group);
        assert!(refusal.starts_with(start), "{refusal}");
    }
}

#[test]
fn new_pooler_pods_wait_for_approval() {
    let manual = || json!({"update": {"policy": "Manual"}});
    let mut shop = Shop::new(pooled(json!({})), manual());
    assert_eq!(
        shop.steps_of(pooled(json!({"pooler": {"image": "q"}})), manual())[..2],
        ["wait for approval shop", "start pooler shop-db-pooler-2"]
    );
}

#[test]
fn a_failing_pooler_is_no_reason_to_restart_tablets_outside_the_window() {
    let window = json!({"update": {"window": {"schedule": "0 2 * * sun", "duration": "4h"}}});
    let mut shop = Shop::new(pooled(json!({})), window);
    let report =
        PoolerReport { pod_uid: shop.poolers()[0].uid().into(), rejected: Some("no".into()), ..Default::default() };
    let data = json!({"data": {"shop-db-pooler-0": protocol::json(&report).to_string()}});
    shop.store.patch(Kind::ConfigMap.key("shop-db.poolers"), &data);
    shop.plan();
    shop.store.edit(Kind::Cluster.key("shop"), |body| body["spec"]["tablets"][0]["image"] = "b".into());
    shop.wait(60);
    assert_eq!(shop.get(Kind::Shard, "shop-db").text("/spec/image"), Some("a"));
}

#[test]
fn a_new_pooler_is_told_the_last_settings_that_worked() {
    let sized = |size| pooled(json!({"pooler": {"config": {"min_pool_size": size}}}));
    let mut shop = Shop::new(sized("1"), json!({}));
    for size in ["few", "many"] {
        shop.store.edit(Kind::Cluster.key("shop"), |body| {
            body["spec"]["tablets"][0]["pooler"] = sized(size)["pooler"].take()
        });
        shop.plan();
        assert_eq!(shop.pooler_config().fallback.unwrap()["min_pool_size"], "1");
    }
}

#[test]
fn clients_can_verify_the_pooler_while_tls_is_optional() {
    let shop = Shop::new(pooled(json!({"users": [{"name": "web"}]})), json!({}));
    for secret in ["shop-db-credentials", "shop-db-user-web"] {
        let uri = shop.get(Kind::Secret, secret).secret("pooler-tls-uri").unwrap();
        assert!(uri.contains("@shop-db-pooler.test.svc:5432/app?sslmode=verify-full&sslrootcert="), "{uri}");
    }
}

impl Shop {
    /// Has every pooler report the same, whatever an ideal one would.
    fn report_poolers(&mut self, report: &PoolerReport) {
        let own = |pod: &&Object| {
            let report = PoolerReport { pod_uid: pod.uid().into(), ..report.clone() };
            (pod.name().to_owned(), protocol::json(&report).to_string())
        };
        let data: Value = self.poolers().iter().map(own).collect();
        self.store.patch(Kind::ConfigMap.key("shop-db.poolers"), &json!({"data": data}));
        self.plan();
    }

    fn report_knowing_tokens(&mut self, tablet: &str, knows: bool) {
        self.report(tablet, |report| {
            report.status.capabilities.retain(|it| *it != Capability::PoolerToken);
            report.status.capabilities.extend(knows.then_some(Capability::PoolerToken));
        });
    }

    fn pooler_token(&self) -> Option<PoolerToken> {
        Secret::of(self.get(Kind::Secret, "shop-db.access")).decode::<Access>(ACCESS_KEY).unwrap().pooler_token
    }
}

#[test]
fn each_client_keeps_to_one_pooler_and_those_that_can_forward_cancels_know_each_other() {
    let mut shop = Shop::new(pooled(json!({"networkPolicy": "Closed"})), json!({}));
    for (name, address) in [("shop-db-pooler-0", "10.0.0.7"), ("shop-db-pooler-1", "10.0.0.8")] {
        shop.store.patch(Kind::Pod.key(name), &json!({"status": {"podIP": address}}));
    }
    for (forwards, peers) in [(true, 2), (false, 0)] {
        shop.report_poolers(&PoolerReport { forwards_cancels: Some(forwards), ..Default::default() });
        assert_eq!(shop.pooler_config().peers.len(), peers);
        assert_eq!(shop.get(Kind::Service, "shop-db-pooler").text("/spec/sessionAffinity"), Some("ClientIP"));
        assert_eq!(shop.get(Kind::NetworkPolicy, "shop-db-pooler").list("/spec/ingress/0/from").len() == 2, forwards);
    }
    shop.apply(pooled(json!({"pooler": {"service": {"type": "LoadBalancer"}}})), json!({}));
    shop.report_poolers(&PoolerReport { forwards_cancels: Some(false), ..Default::default() });
    shop.says("Stalled", &["True", "pooler.service: before 1.19"]);
}

#[test]
fn a_new_shard_demands_its_poolers_token_and_an_older_one_once_every_agent_has_it() {
    let (mut shop, manifest) =
        (Shop::empty(), Shop::manifest(pooled(json!({"replicas": 1, "tls": {"mode": "Off"}})), json!({})));
    shop.store.edit(manifest.key(), |body| body["spec"] = manifest.at("/spec").clone());
    (0..3).for_each(|_| shop.plan());
    let token = shop.pooler_token().unwrap();
    assert!(token.is_required && shop.pooler_config().token == Some(token.secret));

    shop.settle();
    shop.report_poolers(&PoolerReport::default());
    shop.report_knowing_tokens("shop-db-0", false);
    let pooler_config = shop.pooler_config();
    assert!(shop.pooler_token().is_none() && pooler_config.token.is_none() && pooler_config.connections.is_none());
    shop.report_knowing_tokens("shop-db-0", true);
    assert!(!shop.pooler_token().unwrap().is_required && shop.pooler_config().token.is_some());
    shop.report_poolers(&PoolerReport { has_token: true, ..Default::default() });
    assert!(shop.pooler_token().unwrap().is_required);
}

#[test]
fn idle_users_take_nothing_from_the_connections_that_a_pooler_shares_out() {
    let users: Vec<Value> = (0..60).map(|number| json!({"name": format!("user{number}")})).collect();
    let mut shop = Shop::new(pooled(json!({"users": users})), json!({}));
    shop.says("Ready", &["True"]);
    shop.report_poolers(&PoolerReport { forwards_cancels: Some(true), ..Default::default() });
    assert_eq!(shop.pooler_config().connections, Some(30));
}
