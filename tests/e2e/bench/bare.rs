//! The same PostgreSQL with nothing around it, and the least that a switchover can be: stop, promote, move the Service.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::harness::*;

const SERVERS: [&str; 3] = ["db-0", "db-1", "db-2"];
/// A server that has been stopped comes back as a follower, once the switchover is over.
const RUN: &str = r#"
    export PGPASSWORD=bench PGDATA=/data/pg
    if [ "$HOSTNAME" = db-0 ]; then
      echo bench | initdb --username=postgres --auth=scram-sha-256 --pwfile=/dev/stdin --data-checksums --locale=C.UTF-8
      printf '%s\n' 'host all all all scram-sha-256' 'host replication all all scram-sha-256' >>$PGDATA/pg_hba.conf
      printf '%s\n' "listen_addresses = '*'" "unix_socket_directories = '/tmp'" 'wal_log_hints = on' \
        "wal_keep_size = '1GB'" "synchronous_standby_names = 'ANY 1 (*)'" >>$PGDATA/postgresql.conf
    else
      until pg_basebackup -h db -U postgres -D $PGDATA --checkpoint=fast --write-recovery-conf; do sleep 1; done
    fi
    while postgres; do sleep 2; touch $PGDATA/standby.signal; done"#;

pub struct Bare {
    pub ns: Namespace,
}

struct Session(Client);

impl Session {
    /// The first value of the answer.
    fn ask(&self, sql: &str) -> Option<String> {
        api(async |_| self.0.simple_query(sql).await).ok()?.into_iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.get(0).map(Into::into),
            _ => None,
        })
    }
}

impl Bare {
    pub fn start() -> Self {
        let bare = Self { ns: Namespace::new("bare") };
        let service =
            json!({"selector": {"server": SERVERS[0]}, "ports": [{"port": 5432}], "publishNotReadyAddresses": true});
        bare.ns.apply(&resource(Kind::Service, "db", service));
        for (index, name) in SERVERS.into_iter().enumerate() {
            let mut spec = script(Some("postgres:18"), RUN)["spec"].take();
            spec["nodeName"] = format!("node{}", index + 1).into();
            spec["volumes"] = json!([{"name": "data", "emptyDir": {}}]);
            spec["containers"][0]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
            let mut pod = resource(Kind::Pod, name, spec);
            pod["metadata"]["labels"] = json!({"server": name});
            planner::render::pod::restrict(&mut pod, 999);
            bare.ns.create(Kind::Pod, pod);
        }
        let leader = bare.session(&eventually("it is up", || bare.healthy_leader())).unwrap();
        leader.ask("CREATE ROLE app LOGIN PASSWORD 'bench'");
        leader.ask("CREATE DATABASE app OWNER app");
        super::patroni::create_login(&bare.ns);
        bare
    }

    fn address(&self, server: &str) -> Option<String> {
        self.ns.get(Kind::Pod, server).text("/status/podIP").map(Into::into)
    }

    fn session(&self, server: &str) -> Option<Session> {
        let login = format!("host={} user=postgres password=bench", self.address(server)?);
        api(async |_| {
            let (client, connection) = tokio_postgres::connect(&login, NoTls).await.ok()?;
            tokio::spawn(connection);
            Some(Session(client))
        })
    }

    pub fn healthy_leader(&self) -> Option<String> {
        let followers = "SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'quorum' AND state = 'streaming'";
        SERVERS
            .into_iter()
            .find(|server| self.session(server).and_then(|it| it.ask(followers)).as_deref() == Some("2"))
            .map(Into::into)
    }

    /// Whatever can be done ahead is: the sessions are open, and the Service moves while the candidate is promoted.
    pub fn switch(&self, leader: &str, candidate: &str) {
        let other = SERVERS.into_iter().find(|server| ![leader, candidate].contains(server)).unwrap();
        let [old, new, other] = [leader, candidate, other].map(|server| self.session(server).unwrap());
        let follow =
            format!("ALTER SYSTEM SET primary_conninfo = 'host={} user=postgres'", self.address(candidate).unwrap());
        let mut all = processes(&self.ns.get(Kind::Pod, leader)).into_iter();
        let postmaster = all.find(|process| process.command.trim() == "postgres").unwrap();
        old.ask(&follow);
        other.ask(&follow);
        old.ask("CHECKPOINT");

        postmaster.signal(Signal::INT);
        while Path::new(&format!("/proc/{}", postmaster.pid.as_raw_nonzero())).exists() {
            sleep(Duration::from_millis(2));
        }
        new.ask("SELECT pg_promote(false)");
        self.ns.patch(Kind::Service, "db", json!({"spec": {"selector": {"server": candidate}}}));
        while new.ask("SELECT pg_is_in_recovery()").unwrap() == "t" {
            sleep(Duration::from_millis(2));
        }
        other.ask("SELECT pg_reload_conf()");
    }
}
