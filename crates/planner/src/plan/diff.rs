//! Classifies every field of a spec by what it costs to change.
//!
//! Nothing here ends in `..`, so a new field does not compile until it is classified. A field that is not `Live` must
//! also enter the matching revision in `render::tablet`, which a test below checks.

use std::collections::BTreeMap;

use api::engine::{Description, Feature};
use api::parts::{PodDefaults, Process, Task};
use api::pooler::Pooler;
use api::shard::Impact::{self, Live, Recreate, Restart};
use api::shard::ShardSpec;
use api::tablets::{Pool, Tablets};
use api::template::PodTemplate;
use serde_json::Value;

use crate::render;

/// Builds the spec that has every change up to a limit, and none that costs more.
struct Diff<'a> {
    limit: Impact,
    /// The engine that runs now.
    engine: &'a Description,
}

/// `desired`, with whatever would cost more than `limit` left as it is in `running`.
pub fn up_to(limit: Impact, desired: &ShardSpec, running: &ShardSpec, engine: &Description) -> ShardSpec {
    let defined = running.engine_definition.as_ref().map(|definition| definition.describe());
    Diff { limit, engine: defined.as_ref().unwrap_or(engine) }.shard(desired, running)
}

impl Diff<'_> {
    fn pick<T: Clone>(&self, impact: Impact, new: &T, old: &T) -> T {
        if impact <= self.limit { new.clone() } else { old.clone() }
    }

    fn shard(&self, new: &ShardSpec, old: &ShardSpec) -> ShardSpec {
        ShardSpec {
            tablets: self.tablets(&new.tablets, &old.tablets),
            pod_defaults: self.pod_defaults(&new.pod_defaults, &old.pod_defaults),
            key_range: self.pick(Live, &new.key_range, &old.key_range),
            backup: self.pick(Live, &new.backup, &old.backup),
            restore_from: self.pick(Live, &new.restore_from, &old.restore_from),
            routed_by: self.pick(Live, &new.routed_by, &old.routed_by),
            paused: self.pick(Live, &new.paused, &old.paused),
            stopped: self.pick(Live, &new.stopped, &old.stopped),
            restart_token: self.pick(Restart, &new.restart_token, &old.restart_token),
            resize_restart: self.pick(Restart, &new.resize_restart, &old.resize_restart),
            engine_definition: self.pick(Recreate, &new.engine_definition, &old.engine_definition),
        }
    }

    fn tablets(&self, new: &Tablets, old: &Tablets) -> Tablets {
        // More tablets have to wait for the Engine that can replicate.
        let growth = if self.engine.has(Feature::Replication) { Live } else { Recreate };
        let pools = new.pools.iter().map(|pool| match old.pools.iter().find(|old| old.name == pool.name) {
            Some(old) => self.pool(pool, old),
            None => pool.clone(),
        });
        let tls = if self.engine.restarts_for_tls() && new.stated_tls() != old.stated_tls() { Restart } else { Live };
        Tablets {
            tls: self.pick(tls, &new.tls, &old.tls),
            config: self.config(&new.config, &old.config),
            template: self.template(new.template.as_ref(), old.template.as_ref()),
            pooler: self.pooler(new, old),
            replicas: self.pick(growth, &new.replicas, &old.replicas),
            pools: self.pick(growth, &pools.collect(), &old.pools),

            image: self.pick(Recreate, &new.image, &old.image),
            // It describes the image, so it changes together with the image.
            major_version: self.pick(
                if new.image == old.image { Live } else { Recreate },
                &new.major_version,
                &old.major_version,
            ),
            resources: self.pick(Recreate, &new.resources, &old.resources),
            zones: self.pick(Recreate, &new.zones, &old.zones),
            zone_spread: self.pick(Recreate, &new.zone_spread, &old.zone_spread),

            storage: self.pick(Live, &new.storage, &old.storage),
            credentials: self.pick(Live, &new.credentials, &old.credentials),
            users: self.pick(Live, &new.users, &old.users),
            databases: self.pick(Live, &new.databases, &old.databases),
            hba: self.pick(Live, &new.hba, &old.hba),
            service: self.pick(Live, &new.service, &old.service),
            durability: self.pick(Live, &new.durability, &old.durability),
            failover: self.pick(Live, &new.failover, &old.failover),
            switchover: self.pick(Live, &new.switchover, &old.switchover),
            preferred_leader_zones: self.pick(Live, &new.preferred_leader_zones, &old.preferred_leader_zones),
            min_ready_seconds: self.pick(Live, &new.min_ready_seconds, &old.min_ready_seconds),
            network_policy: self.pick(Live, &new.network_policy, &old.network_policy),
            retire: self.pick(Live, &new.retire, &old.retire),
            // A Cluster turns the content of these into `restartToken`.
            restart_on: self.pick(Live, &new.restart_on, &old.restart_on),
            // Immutable, or read only at the first start.
            engine: self.pick(Live, &new.engine, &old.engine),
            database: self.pick(Live, &new.database, &old.database),
            locale: self.pick(Live, &new.locale, &old.locale),
            init_script_secret: self.pick(Live, &new.init_script_secret, &old.init_script_secret),
            import_from: self.pick(Live, &new.import_from, &old.import_from),
        }
    }

    /// A pooler's new pods end its clients' connections. Adding or removing it is like scaling.
    fn pooler(&self, new: &Tablets, old: &Tablets) -> Option<Box<Pooler>> {
        let (Some(new), Some(old)) = (&new.pooler, &old.pooler) else {
            return self.pick(Live, &new.pooler, &old.pooler);
        };
        Some(Box::new(Pooler {
            image: self.pick(Recreate, &new.image, &old.image),
            template: self.pick(Recreate, &new.template, &old.template),
            replicas: self.pick(Live, &new.replicas, &old.replicas),
            mode: self.pick(Live, &new.mode, &old.mode),
            drain_timeout: self.pick(Live, &new.drain_timeout, &old.drain_timeout),
            config: self.pick(Live, &new.config, &old.config),
            service: self.pick(Live, &new.service, &old.service),
        }))
    }

    fn pool(&self, new: &Pool, old: &Pool) -> Pool {
        Pool {
            config: self.config(&new.config, &old.config),
            template: self.template(new.template.as_ref(), old.template.as_ref()),
            resources: self.pick(Recreate, &new.resources, &old.resources),
            zones: self.pick(Recreate, &new.zones, &old.zones),
            name: self.pick(Live, &new.name, &old.name),
            r#type: self.pick(Live, &new.r#type, &old.r#type),
            replicas: self.pick(Live, &new.replicas, &old.replicas),
            storage: self.pick(Live, &new.storage, &old.storage),
        }
    }

    fn pod_defaults(&self, new: &PodDefaults, old: &PodDefaults) -> PodDefaults {
        PodDefaults {
            image_pull_secrets: self.pick(Recreate, &new.image_pull_secrets, &old.image_pull_secrets),
            tolerations: self.pick(Recreate, &new.tolerations, &old.tolerations),
            node_selector: self.pick(Recreate, &new.node_selector, &old.node_selector),
            labels: self.pick(Live, &new.labels, &old.labels),
            annotations: self.pick(Live, &new.annotations, &old.annotations),
        }
    }

    /// The engine says which settings take a restart.
    fn config(&self, new: &BTreeMap<String, String>, old: &BTreeMap<String, String>) -> BTreeMap<String, String> {
        let setting = |name: &String| {
            let impact = if self.engine.needs_restart(name) { Restart } else { Live };
            Some((name.clone(), self.pick(impact, &new.get(name), &old.get(name))?.clone()))
        };
        new.keys().chain(old.keys()).filter_map(setting).collect()
    }

    /// A template's metadata changes live, and its spec takes a new pod.
    fn template(&self, new: Option<&PodTemplate>, old: Option<&PodTemplate>) -> Option<PodTemplate> {
        if self.limit >= Recreate { new.cloned() } else { render::pod::with_spec_of(new, old) }
    }
}

/// The fields of an exec pool or a scheduler whose change restarts its pods. `restartOn` is tracked separately.
pub fn disruptive_in_process(process: &Process, defaults: &PodDefaults) -> Value {
    let Process { template, replicas: _, service: _, storage: _, update_strategy: _, restart_on: _ } = process;
    protocol::json(&(template, defaults))
}

/// The fields of a job whose change makes it run again.
pub fn disruptive_in_task(task: &Task, defaults: &PodDefaults) -> Value {
    let Task { template, version, depends_on: _, timeout: _, retries: _ } = task;
    protocol::json(&(template, version, defaults))
}

#[cfg(test)]
mod tests {
    use api::merge;
    use serde_json::json;

    use super::*;
    use crate::render::tablet::Blueprint;

    fn spec(change: &Value) -> ShardSpec {
        let pools = json!([{"name": "side", "replicas": 1}]);
        let mut spec =
            json!({"engine": "postgres", "image": "a", "replicas": 3, "storage": {"size": "1Gi"}, "pools": pools});
        merge(&mut spec, change);
        serde_json::from_value(spec).unwrap()
    }

    /// What a Shard's rollout would do, which it finds out from revisions.
    fn impact_on_pods(new: &ShardSpec, old: &ShardSpec, engine: &Description) -> Impact {
        let revisions = |spec: &ShardSpec| -> (Vec<String>, Vec<String>) {
            let (tablets, defaults, restart) = (&spec.tablets, &spec.pod_defaults, &spec.restart_token);
            let blueprints =
                tablets.all_pools().into_iter().map(|pool| Blueprint { tablets, pool, defaults, engine, restart });
            blueprints.map(|blueprint| (blueprint.revision(), blueprint.restart_revision())).unzip()
        };
        match (revisions(new), revisions(old)) {
            (new, old) if new.0 != old.0 => Recreate,
            (new, old) if new.1 != old.1 => Restart,
            _ => Live,
        }
    }

    #[test]
    fn a_change_is_classified_as_what_it_does_to_the_pods() {
        let in_pool = |field: &str, value: Value| json!({"pools": [{"name": "side", "replicas": 1, field: value}]});
        let (old, limits) = (spec(&json!({})), json!({"limits": {"cpu": 1}}));
        let engine = old.engine().unwrap();
        for (expected, change) in [
            (Live, json!({"replicas": 5, "storage": {"size": "2Gi"}, "durability": "Async", "retire": ["a"]})),
            (Live, json!({"config": {"work_mem": "8MB"}, "podDefaults": {"labels": {"a": "b"}}})),
            (Live, json!({"template": {"metadata": {"labels": {"a": "b"}}}, "preferredLeaderZones": ["a"]})),
            (Live, json!({"tls": {"mode": "Required"}, "users": [{"name": "a"}], "hba": ["host all all all reject"]})),
            (Restart, json!({"config": {"shared_buffers": "1GB"}})),
            (Restart, json!({"restartToken": "again"})),
            (Restart, in_pool("config", json!({"shared_buffers": "1GB"}))),
            (Recreate, json!({"image": "b"})),
            (Recreate, json!({"resources": limits})),
            (Recreate, json!({"zones": ["a"]})),
            (Recreate, json!({"zoneSpread": "Required"})),
            (Recreate, json!({"template": {"spec": {"priorityClassName": "high"}}})),
            (Recreate, json!({"podDefaults": {"nodeSelector": {"a": "b"}}})),
            (Recreate, json!({"podDefaults": {"tolerations": [{"key": "a"}]}})),
            (Recreate, json!({"podDefaults": {"imagePullSecrets": [{"name": "a"}]}})),
            (Recreate, in_pool("resources", limits.clone())),
            (Recreate, in_pool("zones", json!(["a"]))),
        ] {
            let new = spec(&change);
            let classified =
                [Live, Restart, Recreate].into_iter().find(|limit| up_to(*limit, &new, &old, &engine) == new);
            assert_eq!((classified, impact_on_pods(&new, &old, &engine)), (Some(expected), expected), "{change}");
            assert_eq!(impact_on_pods(&up_to(Live, &new, &old, &engine), &old, &engine), Live, "{change}");
        }
    }
}
