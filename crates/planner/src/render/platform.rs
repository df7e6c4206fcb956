//! What the operator's installation says about the Kubernetes that it runs on.

use api::tablets::NetworkPolicy;
use api::{Object, items};
use serde_json::{Value, json};

use super::pod;

#[derive(Clone, Debug, Default)]
pub struct Platform {
    /// For tablet groups that state none.
    pub network_policy: NetworkPolicy,
    /// Whether admission gives each pod its user and group, as OpenShift does, and refuses others.
    pub assigns_users: bool,
    /// For pods that pull the operator's own image.
    pub pull_secrets: Vec<String>,
    /// The operator's memory limit, in bytes.
    pub memory: Option<u64>,
    /// The operator's Lease, as `namespace/name`.
    pub lease: Option<String>,
}

impl Platform {
    /// Removes the user and group ids that equal our default, `usual`, if the platform assigns its own.
    pub fn leave_users(&self, template: &mut Value, usual: i64) {
        if self.assigns_users
            && let Some(context) = template["spec"]["securityContext"].as_object_mut()
        {
            context
                .retain(|field, id| !["runAsUser", "runAsGroup", "fsGroup"].contains(&field.as_str()) || *id != usual);
        }
    }

    pub fn add_pull_secrets(&self, template: &mut Value) {
        for secret in self.pull_secrets.iter().map(|name| json!({"name": name})) {
            let list = &mut template["spec"]["imagePullSecrets"];
            if !items(list).contains(&secret) {
                pod::append(list, [secret]);
            }
        }
    }

    /// Adapts a Job or a StatefulSet to the platform.
    pub fn fit(&self, mut workload: Object) -> Object {
        self.leave_users(&mut workload.body["spec"]["template"], pod::DEFAULT_USER);
        workload
    }

    /// Like `fit`, for a workload that runs the operator's image.
    pub fn fit_own(&self, mut workload: Object) -> Object {
        self.add_pull_secrets(&mut workload.body["spec"]["template"]);
        self.fit(workload)
    }
}
