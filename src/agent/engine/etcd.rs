//! etcd, through its JSON gateway.

use std::process::Command;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{Context, Driver};
use crate::{
    agent::{During, Error, Result, http, process::Signal},
    api::{
        engine::Coordination,
        names,
        object::{items, text},
        protocol::Settings,
    },
    plan::tablet::{EngineMember, Observation, Outcome},
};

const CLIENT_PORT: u16 = 2379;
const PEER_PORT: u16 = 2380;
/// Changing root's password takes the old one, so the last that worked is kept beside the data that it guards.
const LAST_PASSWORD: &str = "root-password";
const APP_ROLE: &str = "shardwright-app";

pub struct Etcd {
    context: Context,
    token: Option<String>,
}

/// The gateway writes 64-bit numbers as strings and leaves zeros out.
fn number(value: &Value) -> u64 {
    text(value).parse().unwrap_or(0)
}

/// Member ids are hex everywhere but in the gateway.
fn member_id(value: &Value) -> String {
    format!("{:x}", number(value))
}

fn gateway_id(id: &str) -> Result<String> {
    u64::from_str_radix(id, 16).map(|id| id.to_string()).during("reading a member id")
}

fn url(host: &str, port: u16) -> String {
    if host.contains(':') { format!("http://[{host}]:{port}") } else { format!("http://{host}:{port}") }
}

async fn post(path: &str, body: &Value, token: Option<&str>) -> Result<Value> {
    http::request("127.0.0.1", CLIENT_PORT, &format!("/v3/{path}"), Some(body), token).await
}

fn unless_exists(result: Result<Value>) -> Result<bool> {
    match result {
        Err(error) if error.0.contains("already exists") => Ok(false),
        result => result.map(|_| true),
    }
}

impl Etcd {
    fn host(&self, tablet: &str) -> String {
        names::tablet_host(tablet, &self.context.tablet.shard, &self.context.tablet.namespace)
    }

    async fn log_in(&mut self) -> Result<String> {
        let admin = &self.context.inputs.accounts.admin;
        let attempt = async |password: &str| {
            post("auth/authenticate", &json!({"name": admin.username, "password": password}), None).await
        };
        let answer = match (attempt(&admin.password).await, self.context.volume.read(LAST_PASSWORD)?) {
            (Err(_), Some(last)) if last != admin.password => attempt(&last).await,
            (answer, _) => answer,
        };
        Ok(self.token.insert(text(&answer?["token"]).to_owned()).clone())
    }

    /// Logs in only when the engine asks for it, since that takes a quorum and a learner cannot.
    async fn call(&mut self, path: &str, body: Value) -> Result<Value> {
        match post(path, &body, self.token.as_deref()).await {
            Err(error)
                if ["auth token", "user name is empty", "permission denied", "auth store", "user name not found"]
                    .iter()
                    .any(|sign| error.0.contains(sign)) =>
            {
                self.token = None;
                post(path, &body, Some(&self.log_in().await?)).await
            }
            result => result,
        }
    }

    /// `cluster` and `state` matter only to a member without data.
    async fn launch(&mut self, cluster: &[&str], state: &str) -> Result {
        // etcd upgrades one minor version at a time, and does not go back.
        self.context.guard_version("etcd", |[major, minor], own| own == [major, minor + 1]).await?;
        let tablet = &self.context.tablet;
        let any = if tablet.address.contains(':') { "::" } else { "0.0.0.0" };
        let peers: Vec<String> =
            cluster.iter().map(|member| format!("{member}={}", url(&self.host(member), PEER_PORT))).collect();
        let defaults = [
            ("election-timeout", "1500"),
            ("auto-compaction-retention", "1h"),
            ("logger", "zap"),
            ("log-level", "warn"),
        ];
        let ours = [
            ("name", tablet.name.clone()),
            ("data-dir", self.context.volume.data().to_string_lossy().into_owned()),
            ("listen-client-urls", url(any, CLIENT_PORT)),
            ("listen-peer-urls", url(any, PEER_PORT)),
            ("advertise-client-urls", url(&self.host(&tablet.name), CLIENT_PORT)),
            ("initial-advertise-peer-urls", url(&self.host(&tablet.name), PEER_PORT)),
            ("initial-cluster", peers.join(",")),
            ("initial-cluster-state", state.into()),
            ("initial-cluster-token", tablet.pod_uid.clone()),
            // A member that returns from a partition must not unseat the leader.
            ("pre-vote", "true".into()),
            // Learners cost no quorum and the operator gates removals; this check would only refuse repairs.
            ("strict-reconfig-check", "false".into()),
        ];
        let users = self.context.inputs.settings.config.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let flags = defaults.into_iter().chain(users).chain(ours.iter().map(|(name, value)| (*name, value.as_str())));
        let mut command = Command::new("etcd");
        command.args(flags.map(|(name, value)| format!("--{name}={value}")));
        self.token = None;
        self.context.spawn(&mut command)
    }

    async fn wait_until(&mut self, condition: impl Fn(&Observation) -> bool) -> Result {
        while !self.observe().await.is_ok_and(|seen| condition(&seen)) {
            self.context.while_alive().await?;
        }
        Ok(())
    }

    async fn set_accounts(&mut self) -> Result {
        let accounts = self.context.inputs.accounts.clone();
        // The application's first: changing root's password ends the agent's own session.
        for (account, role) in [(&accounts.app, APP_ROLE), (&accounts.admin, "root")] {
            let login = json!({"name": account.username, "password": account.password});
            // Any write to the accounts logs every client out, so one that works is left alone.
            if post("auth/authenticate", &login, None).await.is_ok() {
                continue;
            }
            if unless_exists(self.call("auth/role/add", json!({"name": role})).await)? && role == APP_ROLE {
                let everything =
                    json!({"permType": "READWRITE", "key": STANDARD.encode([0]), "range_end": STANDARD.encode([0])});
                self.call("auth/role/grant", json!({"name": role, "perm": everything})).await?;
            }
            if unless_exists(self.call("auth/user/add", login.clone()).await)? {
                self.call("auth/user/grant", json!({"user": account.username, "role": role})).await?;
            } else {
                self.call("auth/user/changepw", login).await?;
            }
        }
        Ok(())
    }
}

impl Driver for Etcd {
    fn new(context: Context) -> Self {
        Self { context, token: None }
    }

    fn context(&mut self) -> &mut Context {
        &mut self.context
    }

    fn coordination(&self) -> Coordination {
        Coordination::Consensus
    }

    fn is_durable(&self) -> bool {
        true
    }

    async fn initialize(&mut self) -> Result {
        self.launch(&[&self.context.tablet.name.clone()], "new").await?;
        self.wait_until(|seen| seen.writable).await?;
        self.set_accounts().await?;
        self.call("auth/enable", json!({})).await?;
        self.context.volume.write(LAST_PASSWORD, self.context.inputs.accounts.admin.password.clone()).await
    }

    async fn start(&mut self, _: bool) -> Result<Outcome> {
        // With "new", a member that had lost its log would found a second cluster.
        self.launch(&[&self.context.tablet.name.clone()], "existing").await.map(|()| Outcome::Done)
    }

    async fn stop(&mut self) -> Result {
        // A leader passes its role on by itself.
        self.context.signal_and_wait(Signal::TERM).await;
        Ok(())
    }

    async fn observe(&mut self) -> Result<Observation> {
        let status = self.call("maintenance/status", json!({})).await?;
        let (own, leader) = (&status["header"]["member_id"], &status["leader"]);
        let writable = number(leader) != 0 && own == leader;
        let listed = if writable { self.call("cluster/member/list", json!({})).await? } else { Value::Null };
        let members = items(&listed["members"]).iter().map(|member| EngineMember {
            id: member_id(&member["ID"]),
            // A member has a name only once it has started, but its URL from the first.
            tablet: text(&member["peerURLs"][0])
                .trim_start_matches("http://")
                .split('.')
                .next()
                .unwrap_or_default()
                .into(),
            learner: member["isLearner"] == true,
            started: !text(&member["name"]).is_empty(),
        });
        Ok(Observation {
            writable,
            streaming: !writable && number(leader) != 0 && status["isLearner"] != true,
            flushed: number(&status["raftIndex"]),
            applied: number(&status["raftAppliedIndex"]),
            term: number(&status["raftTerm"]),
            member_id: Some(member_id(own)),
            members: members.collect(),
        })
    }

    async fn reload(&mut self, _: &Settings) -> Result {
        Err(Error("etcd takes new settings only in a restart".into()))
    }

    async fn apply_accounts(&mut self, leading: bool) -> Result {
        let admin = self.context.inputs.accounts.admin.clone();
        if leading {
            self.set_accounts().await?;
        }
        let last = self.context.volume.read(LAST_PASSWORD)?;
        let login = json!({"name": admin.username, "password": admin.password});
        // A follower may one day have to make the next change.
        if last.is_none()
            || (last.as_ref() != Some(&admin.password)
                && post("auth/authenticate", &login, None).await.map(|_| true)?)
        {
            self.context.volume.write(LAST_PASSWORD, admin.password).await?;
        }
        Ok(())
    }

    async fn join(&mut self, members: &[EngineMember]) -> Result {
        self.launch(&members.iter().map(|member| member.tablet.as_str()).collect::<Vec<_>>(), "existing").await?;
        self.wait_until(|_| true).await
    }

    async fn add_member(&mut self, tablet: &str) -> Result {
        self.call("cluster/member/add", json!({"peerURLs": [url(&self.host(tablet), PEER_PORT)], "isLearner": true}))
            .await
            .map(drop)
    }

    async fn promote_member(&mut self, id: &str) -> Result {
        self.call("cluster/member/promote", json!({"ID": gateway_id(id)?})).await.map(drop)
    }

    async fn remove_member(&mut self, id: &str) -> Result {
        self.call("cluster/member/remove", json!({"ID": gateway_id(id)?})).await.map(drop)
    }

    async fn move_leader(&mut self, id: &str) -> Result {
        self.call("maintenance/transfer-leadership", json!({"targetID": gateway_id(id)?})).await.map(drop)
    }
}
