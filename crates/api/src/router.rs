//! A group's router.

use protocol::router::USUAL_GATHER_LIMIT;
use protocol::{Duration, is_default};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::access::Exposure;
use crate::cluster::{ClusterSpec, Group};
use crate::engine::Feature;
use crate::names::ROUTER;
use crate::parts::Resources;
use crate::pooler::USUAL_DRAIN;
use crate::quantity::Quantity;
use crate::tablets::pooler::validate_proxy;
use crate::template::PodTemplate;
use crate::validate::{Invalid, Path};

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Router {
    /// How many pods; 2 if unset, and 0 for no router.
    #[schemars(range(min = 0, max = 16))]
    pub replicas: Option<u32>,
    /// How many clients each pod takes; 10000 if unset.
    #[schemars(range(min = 1, max = 1000000))]
    pub max_clients: Option<u32>,
    /// How much of the shards' rows one PostgreSQL statement may bring together; `64Mi` if unset, and at most `1Gi`.
    pub gather_limit: Option<Quantity>,
    /// How long a planned change of leader, or a split, waits for open transactions; `2s` if unset, and at most `10s`.
    pub drain_timeout: Option<Duration>,
    /// Requests and limits of the router's container.
    pub resources: Resources,
    /// A pod template, strategic-merged over the generated pod, whose main container is `router`.
    pub template: Option<PodTemplate>,
    /// How the router's Service is exposed.
    pub service: Exposure,
}

/// What a shard has to know of its group's router.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RoutedBy {
    /// The router's Service. Its pods have this name in the label `shardwright.io/router`.
    #[schemars(length(max = 63))]
    pub name: String,
    /// How long the leader waits for the router's open transactions before it stops.
    pub drain_timeout: Duration,
}

impl Router {
    pub fn replicas(&self) -> u32 {
        self.replicas.unwrap_or(2)
    }

    pub fn max_clients(&self) -> u32 {
        self.max_clients.unwrap_or(10_000)
    }

    /// In bytes.
    pub fn gather_limit(&self) -> u64 {
        self.gather_limit.as_ref().map_or(USUAL_GATHER_LIMIT, |limit| limit.amount() as u64)
    }

    pub fn drain_timeout(&self) -> Duration {
        self.drain_timeout.unwrap_or(USUAL_DRAIN)
    }
}

impl ClusterSpec {
    /// A group with `sharding` has a router unless it says otherwise, or has something that a router would refuse.
    pub fn router(&self, group: &str) -> Option<Router> {
        let group = self.tablets.iter().find(|other| other.name == group)?;
        let is_usual =
            || group.sharding.is_some() && self.check_router(group, &Router::default(), &Path::spec()).is_ok();
        group.router.as_deref().cloned().or_else(|| is_usual().then(Router::default)).filter(|it| it.replicas() > 0)
    }

    /// `path` is the group's.
    pub(crate) fn check_router(&self, group: &Group, router: &Router, path: &Path) -> Result<(), Invalid> {
        let (tablets, own) = (&group.tablets, path.field(ROUTER));
        if router.replicas() == 0 {
            return Ok(());
        }
        let fix = format!("only postgres and valkey have a router, and this is {}; remove it", tablets.engine);
        own.require(tablets.engine_has(Feature::Router), fix)?;
        let fix = "a router has to know how keys are divided; add sharding, or remove the router";
        own.require(group.sharding.is_some() || group.ranges().len() == 1, fix)?;
        own.field("maxClients").require(router.max_clients() > 0, "allow at least 1")?;
        // PostgreSQL takes no longer message.
        own.field("gatherLimit").require((1 << 20..=1 << 30).contains(&router.gather_limit()), "give 1Mi to 1Gi")?;
        let taken = format!("{}-{ROUTER}", group.name);
        let mut parts = self.tablets.iter().map(|it| &it.name).chain(self.exec.iter().map(|it| &it.name));
        own.require(
            parts.all(|name| *name != taken),
            format!("{taken} has the name of its Service; rename that part"),
        )?;
        let Router { drain_timeout, template, service, .. } = router;
        validate_proxy(tablets, path, ROUTER, router.replicas(), *drain_timeout, service, template.as_ref())
    }

    /// Why a group with `sharding` has no router, although it does not say so.
    pub(crate) fn missing_routers(&self) -> impl Iterator<Item = Invalid> {
        let groups = self.tablets.iter().enumerate();
        let silent = groups
            .filter(|(_, it)| it.router.is_none() && it.sharding.is_some() && it.tablets.engine_has(Feature::Router));
        silent.filter_map(|(index, group)| {
            let path = Path::spec().field("tablets").index(index);
            let why = self.check_router(group, &Router::default(), &path).err()?;
            Some(
                path.field(ROUTER)
                    .invalid(format!("the group has none, because of {why}. To do without, set replicas to 0 here")),
            )
        })
    }
}
