//! A shard in a cluster that refuses and changes writes.

use api::{Kind, Object, text};
use serde_json::json;

use super::Shard;
use crate::admission::{refusal, server_error};

impl Shard {
    /// Whether it is stalled, and the reason and message of `Ready`.
    fn readiness(&self) -> (bool, &str, &str) {
        let ready = self.object().condition("Ready").unwrap();
        (self.object().true_condition("Stalled").is_some(), text(&ready["reason"]), text(&ready["message"]))
    }

    fn pod_uids(&self) -> Vec<String> {
        self.control.store.of_kind(Kind::Pod).map(|pod| pod.uid().into()).collect()
    }
}

#[test]
fn a_rewritten_image_survives_kubectl_debug_and_an_edited_one_is_put_back() {
    let mut shard = Shard::ready(3, "Sync");
    shard.control.admission.mutates = true;
    shard.change(json!({"image": "b"}));
    shard.settle();
    let (before, tablet) = (shard.pod_uids(), shard.names().remove(0));
    shard.debug_pod(&tablet);
    shard.settle();
    assert_eq!(shard.pod_uids(), before);

    shard.control.store.edit(Kind::Pod.key(&tablet), |pod| pod["spec"]["containers"][0]["image"] = "edited".into());
    shard.settle();
    assert_eq!(shard.control.store.get(Kind::Pod, &tablet).unwrap().text("/spec/containers/0/image"), Some("mirror/b"));
}

#[test]
fn a_volume_that_admission_enlarged_is_kept_and_still_cannot_shrink() {
    let mut shard = Shard::ready(3, "Sync");
    shard.control.admission.mutates = true;
    shard.change(json!({"replicas": 4}));
    shard.settle();
    let claim = shard.control.store.get(Kind::PersistentVolumeClaim, "db-3").unwrap();
    assert_eq!(claim.text("/spec/resources/requests/storage"), Some("5Gi"));
    shard.change(json!({"storage": {"size": "500Mi"}}));
    shard.pass(1);
    assert_eq!(shard.readiness().1, "CannotShrink");
}

#[test]
fn a_webhook_that_is_down_is_named_and_waited_out() {
    let mut shard = Shard::ready(3, "Sync");
    shard.control.admission.outage = Some((Kind::Pod, server_error()));
    shard.change(json!({"replicas": 4}));
    shard.pass(2);
    assert_eq!(shard.readiness(), (false, "WriteDelayed", "cannot create Pod/db-3 yet: failed calling webhook"));
    shard.settle();
}

#[test]
fn a_refused_switchover_is_named_and_causes_no_further_writes() {
    let mut shard = Shard::ready(3, "Sync");
    shard.control.admission.outage = Some((Kind::Switchover, refusal()));
    shard.change(json!({"image": "b"}));
    shard.pass(30);
    assert_eq!(shard.readiness(), (true, "Refused", "cannot create Switchover/db-rollout-1: denied by a policy"));
    let version = shard.control.store.version;
    shard.pass(10);
    assert_eq!(shard.control.store.version, version);
    shard.settle();
}

#[test]
fn no_pod_is_made_for_a_claim_that_was_refused() {
    let mut shard = Shard::ready(3, "Sync");
    shard.control.admission.outage = Some((Kind::PersistentVolumeClaim, refusal()));
    shard.change(json!({"replicas": 4}));
    shard.pass(2);
    assert_eq!(shard.control.store.get(Kind::Pod, "db-3").map(Object::name), None);
    shard.settle();
}

#[test]
fn a_users_switchover_with_the_next_name_does_not_hold_a_rollout_up() {
    let mut shard = Shard::ready(3, "Sync");
    shard.control.store.patch(Kind::Switchover.key("db-rollout-1"), &json!({"spec": {"shard": "db"}}));
    shard.settle();
    shard.change(json!({"image": "b"}));
    shard.settle();
}

#[test]
fn status_shows_nothing_that_the_record_would_not_take() {
    let mut shard = Shard::ready(3, "Sync");
    shard.control.admission.outage = Some((Kind::ConfigMap, server_error()));
    shard.change(json!({"replicas": 4}));
    shard.pass(2);
    assert_eq!((shard.readiness().1, shard.object().list("/status/tablets").len()), ("WriteDelayed", 3));
    assert!(shard.object().true_condition("Writable").is_some());
}
