//! Tablets whose node is missing, leaving, or in the wrong zone.

use api::keys;
use protocol::Membership;

use super::*;

impl Shop {
    /// Tablet N is on node N, in zone N.
    fn on_nodes(group: Value) -> Self {
        let mut shop = Self::new(group, json!({}));
        for number in 0..3 {
            let labels = json!({"labels": {keys::ZONE: format!("zone-{number}")}});
            shop.store.patch(Kind::Node.key(format!("node-{number}")), &json!({"metadata": labels}));
            shop.store.patch(
                Kind::Pod.key(format!("shop-db-{number}")),
                &json!({"spec": {"nodeName": format!("node-{number}")}}),
            );
        }
        shop.settle();
        shop
    }

    fn strand(&mut self, tablet: &str) {
        let since = self.store.world.now;
        let unscheduled =
            json!({"type": "PodScheduled", "status": "False", "lastTransitionTime": since, "message": "0/2 nodes"});
        let pod = json!({"spec": {"nodeName": null}, "status": {"phase": "Pending", "conditions": [unscheduled]}});
        self.store.patch(Kind::Pod.key(tablet), &pod);
    }

    fn membership(&self, tablet: &str) -> Option<Membership> {
        Some(self.record().tablets.get(tablet)?.membership)
    }
}

#[test]
fn a_pod_that_fits_no_node_is_progress_for_five_minutes_with_its_cause_shown() {
    let mut shop = Shop::on_nodes(json!({}));
    shop.strand("shop-db-2");
    shop.wait(280);
    shop.says("Reconciling", &["True", "Unschedulable", "0/2 nodes"]);
    shop.wait(30);
    shop.says("Stalled", &["True", "Unschedulable"]);
}

#[test]
fn a_tablet_whose_node_was_deleted_is_replaced_in_time_and_one_on_a_drained_node_is_left_to_the_user() {
    let mut shop = Shop::on_nodes(json!({"failover": {"replaceAfter": "2m"}}));
    shop.store.patch(Kind::Node.key("node-2"), &json!({"spec": {"unschedulable": true}}));
    shop.strand("shop-db-2");
    shop.wait(60);
    shop.says("Ready", &["NodeDrained", "uncordon"]);
    shop.store.remove(&Kind::Node.key("node-2"));
    shop.wait(30);
    shop.says("Ready", &["NodeGone", "after 2m"]);
    assert_eq!(shop.membership("shop-db-2"), Some(Membership::Desired));
    shop.wait(60);
    shop.settle();
    assert_eq!((shop.membership("shop-db-2"), shop.membership("shop-db-3")), (None, Some(Membership::Desired)));
}

#[test]
fn a_change_of_zones_clones_the_tablets_outside_them_and_only_restarts_the_others() {
    let mut shop = Shop::on_nodes(json!({}));
    shop.apply(json!({"zones": ["zone-0", "zone-1"]}), json!({}));
    assert_eq!(shop.record().tablets.into_keys().collect::<Vec<_>>(), ["shop-db-0", "shop-db-1", "shop-db-3"]);
    shop.says("Ready", &["True"]);
}

#[test]
fn a_leader_leaves_a_node_that_an_autoscaler_has_tainted() {
    let mut shop = Shop::on_nodes(json!({}));
    let taint = json!({"key": "karpenter.sh/disrupted", "effect": "NoSchedule"});
    shop.store.patch(Kind::Node.key("node-0"), &json!({"spec": {"taints": [taint]}}));
    shop.settle();
    assert_eq!(shop.record().leader(), Some("shop-db-1"));
}

#[test]
fn under_never_a_tablet_waits_for_its_node_however_long() {
    let mut shop = Shop::on_nodes(json!({"failover": {"replaceAfter": "Never"}}));
    shop.strand("shop-db-2");
    shop.store.remove(&Kind::Node.key("node-2"));
    shop.wait(86400);
    shop.says("Ready", &["NodeGone", "bring the node back"]);
    assert_eq!(shop.membership("shop-db-2"), Some(Membership::Desired));
}
