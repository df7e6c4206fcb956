//! Services, their endpoints, and network policies.

use std::collections::BTreeMap;

use api::{Object, keys, text};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};

use super::view;

pub struct Service<'w> {
    pub object: &'w Object,
    pub r#type: &'w str,
    pub is_headless: bool,
    /// The one tablet that the Service selects.
    pub tablet: Option<&'w str>,
}

view!(Service);

impl<'w> Service<'w> {
    fn read(object: &'w Object) -> Self {
        Self {
            object,
            tablet: object.at("/spec/selector")[keys::TABLET].as_str(),
            r#type: object.text("/spec/type").unwrap_or("ClusterIP"),
            is_headless: object.text("/spec/clusterIP") == Some("None"),
        }
    }
}

pub struct EndpointSlice<'w> {
    pub object: &'w Object,
    pub pods: Vec<&'w str>,
}

view!(EndpointSlice);

impl<'w> EndpointSlice<'w> {
    fn read(object: &'w Object) -> Self {
        let pods = object.list("/endpoints").iter().map(|endpoint| text(&endpoint["targetRef"]["name"]));
        Self { object, pods: pods.collect() }
    }
}

pub struct NetworkPolicy<'w> {
    pub object: &'w Object,
}

view!(NetworkPolicy);

impl<'w> NetworkPolicy<'w> {
    fn read(object: &'w Object) -> Self {
        Self { object }
    }

    pub fn admits_everybody(&self) -> bool {
        self.list("/spec/ingress").iter().any(|rule| rule["from"].is_null())
    }

    /// Whether a pod with these labels takes only the connections that some policy admits.
    pub fn isolates(&self, labels: &BTreeMap<String, String>) -> bool {
        let types = self.list("/spec/policyTypes");
        let selector = Selector::try_from(self.parse::<LabelSelector>("/spec/podSelector").unwrap_or_default());
        let selects = selector.ok().is_none_or(|selector| selector.matches(labels));
        selects && (types.is_empty() || types.iter().any(|kind| kind == "Ingress"))
    }
}

impl super::Pod<'_> {
    pub fn labels(&self) -> BTreeMap<String, String> {
        self.parse("/metadata/labels").unwrap_or_default()
    }
}
