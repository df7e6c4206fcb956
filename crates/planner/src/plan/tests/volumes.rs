//! Volumes whose growth is slow, takes a new pod, or is refused by their driver.

use super::*;

const TABLETS: [&str; 3] = ["shop-db-0", "shop-db-1", "shop-db-2"];

impl Shop {
    fn set_claim_status(&mut self, claim: &str, status: Value) {
        self.store.patch(Kind::PersistentVolumeClaim.key(claim), &json!({"status": status}));
        self.plan();
    }

    fn await_file_system_resize(&mut self, claim: &str) {
        self.wait(1);
        let since = self.store.world.now;
        let pending = json!({"type": "FileSystemResizePending", "status": "True", "lastTransitionTime": since});
        self.set_claim_status(claim, json!({"conditions": [pending]}));
    }

    fn has_restarted(&self, tablet: &str) -> bool {
        self.store.get(Kind::Pod, tablet).is_none_or(|pod| pod.terminating() || pod.created() > Default::default())
    }

    fn requested_size(&self, claim: &str) -> &str {
        text(self.get(Kind::PersistentVolumeClaim, claim).at("/spec/resources/requests/storage"))
    }
}

#[test]
fn a_volume_that_grows_online_restarts_nothing() {
    let mut shop = Shop::new(json!({}), json!({}));
    shop.await_file_system_resize("shop-db-1");
    shop.see_through();
    shop.set_claim_status("shop-db-1", json!({"conditions": null}));
    shop.wait(3600);
    shop.see_through();
    assert!(!shop.has_restarted("shop-db-1"));
    shop.says("Ready", &["True"]);
}

#[test]
fn a_volume_that_needs_a_new_pod_gets_one_in_the_window() {
    let mut shop = Shop::new(json!({}), json!({"update": {"window": {"schedule": "0 2 * * *", "duration": "1h"}}}));
    shop.await_file_system_resize("shop-db-1");
    shop.wait(3600);
    shop.see_through();
    assert!(!shop.has_restarted("shop-db-1"));
    shop.says("Ready", &["WaitingForWindow", "resizeRestart"]);
    shop.wait(3600);
    shop.see_through();
    assert_eq!(TABLETS.map(|tablet| shop.has_restarted(tablet)), [false, true, false]);
    shop.says("Ready", &["True"]);
}

#[test]
fn a_restart_for_a_volume_waits_for_approval() {
    let mut shop = Shop::new(json!({}), json!({"update": {"policy": "Manual"}}));
    shop.await_file_system_resize("shop-db-1");
    shop.wait(3600);
    shop.see_through();
    assert!(!shop.has_restarted("shop-db-1"));
    let revision = text(shop.get(Kind::Cluster, "shop").at("/status/revision")).to_owned();
    shop.annotate(Kind::Cluster, "shop", api::keys::APPROVE, &revision);
    shop.see_through();
    assert!(shop.has_restarted("shop-db-1"));
    shop.says("Ready", &["True"]);
}

#[test]
fn a_full_volume_that_needs_a_new_pod_waits_for_no_update() {
    let mut shop = Shop::new(json!({}), json!({"update": {"policy": "Manual"}}));
    shop.await_file_system_resize("shop-db-1");
    shop.report("shop-db-1", |report| report.status.fault = Some(protocol::Cause::DiskFull.because("full")));
    assert_eq!(shop.get(Kind::Shard, SHARD).text("/status/tablets/1/pending"), Some("Restart"));
}

#[test]
fn a_size_that_the_driver_refuses_is_reported_and_can_be_taken_back() {
    for (mistake, intended) in [
        (json!({"size": "100Ti"}), json!({"size": "100Gi"})),
        (json!({"size": "100Ti"}), json!({"size": "200Gi"})),
        (json!({"size": "100Ti", "growTo": "200Ti"}), json!({"size": "200Gi", "growTo": "200Gi"})),
    ] {
        let mut shop = Shop::new(json!({"storage": {"size": "100Gi"}}), json!({}));
        shop.apply(json!({"storage": mistake}), json!({}));
        let error = json!({"type": "ControllerResizeError", "status": "True", "message": "the most is 64 TiB"});
        let sizes = json!({"capacity": {"storage": "100Gi"}, "allocatedResources": {"storage": "100Ti"}});
        for tablet in TABLETS {
            shop.set_claim_status(tablet, sizes.clone());
            shop.set_claim_status(tablet, json!({"conditions": [error]}));
        }
        shop.says("Stalled", &["True", "storage.size", "the most is 64 TiB", "100Gi"]);

        shop.apply(json!({"storage": {"size": "99Gi"}}), json!({}));
        shop.says("Stalled", &["True CannotShrink", "has 100Gi"]);

        shop.apply(json!({"storage": intended}), json!({}));
        // Kubernetes lowers a request only to more than the capacity.
        let expected = if intended["size"] == "100Gi" { "102401Mi" } else { "200Gi" };
        assert_eq!(TABLETS.map(|tablet| shop.requested_size(tablet)), [expected; 3]);
        TABLETS.iter().for_each(|tablet| shop.set_claim_status(tablet, json!({"conditions": null})));
        shop.says("Ready", &["True"]);
    }
}

#[test]
fn where_kubernetes_lowers_no_request_the_size_can_be_taken_back_all_the_same() {
    let mut shop = Shop::new(json!({"replicas": 1}), json!({}));
    shop.apply(json!({"replicas": 1, "storage": {"size": "1Pi"}}), json!({}));
    let resizing = json!({"type": "Resizing", "status": "True", "lastTransitionTime": shop.store.world.now});
    shop.set_claim_status("shop-db-0", json!({"capacity": {"storage": "1Gi"}, "conditions": [resizing]}));
    shop.says("Ready", &["True"]);
    shop.wait(3600);
    shop.says("Stalled", &["True", "kubectl describe pvc shop-db-0"]);
    shop.apply(json!({"replicas": 1}), json!({}));
    shop.says("Ready", &["True"]);
    assert_eq!(shop.requested_size("shop-db-0"), "1Pi");
}
