//! Keeps the operator and what its chart installs at one version.

use std::collections::BTreeMap;

use api::{Kind, crds, text};
use futures::StreamExt;
use futures::future::join_all;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{PartialObjectMeta, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use runtime::client::Client;
use serde_json::{Value, json};

use super::{Error, Options};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const VERSION_LABEL: &str = "app.kubernetes.io/version";

/// With another version's chart, the operator would lack rights, and the API server would drop fields that it reads.
pub async fn check_version(client: &Client, options: &Options) -> Result<(), Error> {
    let chart = match &options.chart_version {
        Some(version) => Some(version.clone()),
        // The chart of 0.1.0 has its version only in a label.
        None => {
            let pod = client.get(client.own_namespace(), &Kind::Pod.key(&options.identity)).await.ok().flatten();
            let pod = pod.filter(|pod| pod.label("app.kubernetes.io/managed-by") == Some("Helm"));
            pod.and_then(|pod| pod.label(VERSION_LABEL).map(Into::into))
        }
    };
    chart.filter(|chart| chart != VERSION).map_or(Ok(()), |chart| Err(Error::OtherChart { chart, own: VERSION }))
}

/// A rollback installs older CRDs, under which the next write to a resource would prune its newer fields. This operator
/// runs until the older one is ready, and puts its own CRDs back meanwhile.
pub async fn keep_crds(client: Client) {
    join_all(crds::all().into_iter().map(|crd| keep_crd(&client, crd))).await;
}

async fn keep_crd(client: &Client, own: Value) {
    let name = text(&own["metadata"]["name"]);
    let api = Api::<PartialObjectMeta<CustomResourceDefinition>>::all(client.kube());
    let config = watcher::Config::default().fields(&format!("metadata.name={name}"));
    let mut changes = watcher(api.clone(), config).default_backoff().applied_objects().boxed();
    while let Some(change) = changes.next().await {
        let Some(live) = change.ok().filter(|live| is_older(live.labels())) else { continue };
        let mut crd = own.clone();
        crd["metadata"] =
            json!({"name": name, "uid": live.uid(), "labels": live.labels(), "annotations": live.annotations()});
        crd["metadata"]["labels"][VERSION_LABEL] = VERSION.into();
        // Under any other manager's name, Helm's next upgrade would end in a conflict.
        match client.call(api.patch(name, &PatchParams::apply("helm").force(), &Patch::Apply(crd))).await {
            Ok(_) => tracing::info!(crd = name, "put back in place of an older version"),
            Err(error) => tracing::warn!(crd = name, %error, "is of an older version, and cannot be put back"),
        }
    }
}

fn is_older(labels: &BTreeMap<String, String>) -> bool {
    let numbers = |version: &str| -> Vec<u32> { version.split(['.', '-']).map_while(|it| it.parse().ok()).collect() };
    labels.get(VERSION_LABEL).is_none_or(|version| numbers(version) < numbers(VERSION))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_crds_of_an_earlier_version_are_replaced() {
        let versions = [None, Some("0.1.9"), Some(VERSION), Some("0.100.0"), Some("100.0.0-rc.1")];
        let labels = versions.map(|version| version.iter().map(|it| (VERSION_LABEL.into(), (*it).into())).collect());
        assert_eq!(labels.map(|labels| is_older(&labels)), [true, true, false, false, false]);
    }
}
