//! Patroni as its documentation sets it up on Kubernetes: the leader lock and the Service's address in one Endpoints.

use crate::harness::*;

pub struct Patroni {
    pub ns: Namespace,
}

impl Patroni {
    /// `timings` go into its dynamic configuration.
    pub fn start(purpose: &str, timings: Value) -> Self {
        let ns = Namespace::new(purpose);
        let mut dcs = json!({"synchronous_mode": "quorum", "synchronous_mode_strict": true, "postgresql": {"use_pg_rewind": true}});
        api::merge(&mut dcs, &timings);
        let config = json!({
            "scope": "db",
            "kubernetes": {"namespace": ns.name, "labels": {"app": "patroni"}, "use_endpoints": true, "ports": [{"name": "client", "port": 5432}]},
            "restapi": {"listen": "0.0.0.0:8008"},
            "bootstrap": {"dcs": dcs, "initdb": ["data-checksums", {"encoding": "UTF8"}, {"locale": "C.UTF-8"}]},
            "postgresql": {
                "listen": "0.0.0.0:5432",
                "data_dir": "/data/pg",
                "pgpass": "/tmp/pgpass",
                "basebackup": {"checkpoint": "fast"},
                "parameters": {"unix_socket_directories": "/tmp"},
                "pg_hba": ["local all all trust", "host all all all scram-sha-256", "host replication all all scram-sha-256"],
                "authentication": {"superuser": {"username": "postgres", "password": "bench"}, "replication": {"username": "standby", "password": "bench"}},
            },
        });
        let field = |name: &str, path: &str| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let container = json!({
            "name": "patroni",
            "image": "localhost/patroni:sandbox",
            "command": ["sh", "-c", r#"echo "$CONFIG" >/tmp/patroni.yml; chmod 700 /data/pg; exec patroni /tmp/patroni.yml"#],
            "env": [
                {"name": "CONFIG", "value": config.to_string()},
                field("PATRONI_NAME", "metadata.name"),
                field("PATRONI_KUBERNETES_POD_IP", "status.podIP"),
                {"name": "PATRONI_POSTGRESQL_CONNECT_ADDRESS", "value": "$(PATRONI_KUBERNETES_POD_IP):5432"},
                {"name": "PATRONI_RESTAPI_CONNECT_ADDRESS", "value": "$(PATRONI_KUBERNETES_POD_IP):8008"},
            ],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        });
        let selector = json!({"matchLabels": {"app": "patroni"}});
        let apart = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"labelSelector": selector, "topologyKey": keys::HOSTNAME}]}});
        let mut template = json!({"metadata": {"labels": {"app": "patroni", "cluster-name": "db"}}, "spec": {"containers": [container], "affinity": apart}});
        planner::render::pod::restrict(&mut template, 999);
        let claim = json!({"metadata": {"name": "data"}, "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}});

        ns.kubectl(
            "create role patroni --verb=get,list,watch,create,patch,update,delete --resource=pods,endpoints,services",
        );
        ns.kubectl(&format!("create rolebinding patroni --role=patroni --serviceaccount={}:default", ns.name));
        ns.apply(&resource(Kind::Service, "db", json!({"ports": [{"name": "client", "port": 5432}]})));
        let set = json!({"replicas": 3, "podManagementPolicy": "Parallel", "selector": selector, "template": template, "volumeClaimTemplates": [claim]});
        ns.apply(&resource(Kind::StatefulSet, "db", set));
        create_login(&ns);
        let patroni = Self { ns };
        let leader = eventually("Patroni is up", || patroni.healthy_leader());
        for sql in ["CREATE ROLE app LOGIN PASSWORD 'bench'", "CREATE DATABASE app OWNER app"] {
            patroni.ns.psql(&leader, "host=/tmp user=postgres", sql).unwrap();
        }
        patroni
    }

    /// The leader, once both followers stream and count toward its quorum.
    pub fn healthy_leader(&self) -> Option<String> {
        let pods = self.ns.list(Kind::Pod, "app=patroni");
        let pod = pods.iter().find(|pod| pod.label("role") == Some("primary") && !pod.terminating())?;
        let cluster = http(pod.text("/status/podIP")?, 8008, "/cluster", None)?;
        let members = cluster["members"].as_array()?;
        let streaming = members
            .iter()
            .filter(|member| member["state"] == "streaming" && member["role"] == "quorum_standby")
            .count();
        let answering = pods.iter().all(|pod| {
            pod.text("/status/podIP")
                .and_then(|address| http(address, 8008, "/patroni", None))
                .is_some_and(|own| own["state"] == "running")
        });
        (streaming == 2
            && answering
            && members.iter().any(|member| member["name"] == pod.name() && member["role"] == "leader"))
        .then(|| pod.name().into())
    }

    /// For when a follower does not come back by itself, so that the benchmark can go on.
    pub fn rebuild_followers(&self) {
        for pod in self.ns.list(Kind::Pod, "app=patroni,role!=primary") {
            println!("rebuilding {} in {}", pod.name(), self.ns.name);
            let address = pod.text("/status/podIP").unwrap_or_default();
            if http(address, 8008, "/patroni", None).is_none_or(|own| own["replication_state"] != "streaming") {
                http(address, 8008, "/reinitialize", Some(json!({"force": true})));
            }
        }
    }

    pub fn switch(&self, leader: &str, candidate: &str) {
        let address = self.ns.get(Kind::Pod, leader).text("/status/podIP").unwrap().to_owned();
        http(&address, 8008, "/switchover", Some(json!({"leader": leader, "candidate": candidate})));
    }
}

/// The Secret that clients expect, for Service `db`.
pub fn create_login(ns: &Namespace) {
    let host = format!("db.{}.svc", ns.name);
    let uri = format!("postgresql://app:bench@{host}/app");
    ns.create_secret(
        "db-credentials",
        json!({"host": host, "database": "app", "username": "app", "password": "bench", "uri": uri}),
    );
}
