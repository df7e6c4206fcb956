//! The ServiceAccounts under which our own programs run in users' namespaces.

use std::collections::{BTreeMap, BTreeSet};

use api::backup::{BackupPolicy, RestoreFrom, workload_identity};
use api::{Kind, Object};
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{PolicyRule, Role, RoleBinding, RoleRef, Subject};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use protocol::backup::Origin;

use super::Owner;

/// What an account needs in order to reach some stores.
#[derive(Default)]
pub struct StoreAccess {
    secrets: BTreeSet<String>,
    /// The Secrets with the keys of encrypted backups.
    keys: BTreeSet<String>,
    annotations: BTreeMap<String, String>,
    /// A Cluster's account, under which the same programs run.
    pub shared_account: Option<String>,
}

impl StoreAccess {
    pub fn new(policy: Option<&BackupPolicy>, source: Option<&RestoreFrom>, origin: Option<&Origin>) -> Self {
        let sources = origin.into_iter().flat_map(Origin::sources).map(|source| &source.location);
        let locations: Vec<_> = policy.map(|policy| &policy.location).into_iter().chain(sources).collect();
        Self {
            secrets: locations
                .iter()
                .flat_map(|it| [&it.credentials_secret, &it.ca_secret])
                .flatten()
                .cloned()
                .collect(),
            keys: locations.iter().filter_map(|location| location.encryption_secret.clone()).collect(),
            annotations: workload_identity(policy, source).unwrap_or_default(),
            shared_account: None,
        }
    }

    pub fn without_keys(self) -> Self {
        Self { keys: BTreeSet::new(), ..self }
    }
}

pub fn service_account(owner: &Owner, name: &str, annotations: BTreeMap<String, String>) -> Object {
    let metadata = ObjectMeta { annotations: Some(annotations), ..ObjectMeta::default() };
    owner.own(Kind::ServiceAccount, name, &ServiceAccount { metadata, ..ServiceAccount::default() })
}

/// Moves a pod from its shard's own account to `account`. One that the user's template names stays.
pub fn share(pod: &mut Object, own: &str, account: &str) {
    if pod.text("/spec/serviceAccountName") == Some(own) {
        pod.body["spec"]["serviceAccountName"] = account.into();
    }
}

/// `names` must not be empty, which would mean every object of the kind.
pub fn rule(kind: Kind, names: impl IntoIterator<Item = String>, verbs: &[&str]) -> PolicyRule {
    PolicyRule {
        api_groups: Some(vec![String::new()]),
        resources: Some(vec![kind.plural().into()]),
        resource_names: Some(names.into_iter().collect()),
        verbs: verbs.iter().map(ToString::to_string).collect(),
        non_resource_urls: None,
    }
}

/// A ServiceAccount, a Role and their binding, all with one name. The accounts in `others` get the Role too.
pub fn with_role<'a>(
    owner: &Owner,
    name: &'a str,
    mut others: BTreeSet<&'a str>,
    mut rules: Vec<PolicyRule>,
    store: &'a StoreAccess,
) -> [Object; 3] {
    let secrets = &store.secrets | &store.keys;
    if !secrets.is_empty() {
        rules.push(rule(Kind::Secret, secrets, &["get"]));
    }
    others.insert(name);
    others.extend(store.shared_account.as_deref());
    let subjects = others.into_iter().map(|account| Subject {
        kind: Kind::ServiceAccount.name().into(),
        name: account.into(),
        namespace: Some(owner.namespace.clone()),
        api_group: None,
    });
    let binding = RoleBinding {
        role_ref: RoleRef { api_group: "rbac.authorization.k8s.io".into(), kind: "Role".into(), name: name.into() },
        subjects: Some(subjects.collect()),
        ..RoleBinding::default()
    };
    [
        service_account(owner, name, store.annotations.clone()),
        owner.own(Kind::Role, name, &Role { rules: Some(rules), ..Role::default() }),
        owner.own(Kind::RoleBinding, name, &binding),
    ]
}
