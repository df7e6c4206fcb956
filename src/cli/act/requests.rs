//! `switchover` and `rebalance`.

use api::rebalance::BalanceStep;
use api::switchover::default_timeout;
use api::{Kind, Object, merge, text};
use serde_json::{Value, json};

use super::{Progress, Session};
use crate::cli::Result;
use crate::cli::target::Target;

#[derive(clap::Args)]
pub struct Switchover {
    /// The Shard; a tablet's name is its shard's and a number
    shard: String,
    /// The tablet that should lead [default: the best]
    #[arg(long, value_name = "TABLET", visible_alias = "candidate")]
    to: Option<String>,
}

#[derive(clap::Args)]
pub struct Rebalance {
    /// The Cluster [default: every Shard in the namespace]
    cluster: Option<Target>,
    /// Move tablets between nodes first
    #[arg(long)]
    move_replicas: bool,
    /// Only plan
    #[arg(long)]
    dry_run: bool,
}

pub async fn switchover(session: &Session, options: &Switchover) -> Result {
    let shards = session.client.list(&session.namespace, Kind::Shard, "").await?;
    let (names, wanted): (Vec<&str>, _) =
        (shards.iter().map(Object::name).collect(), options.shard.trim_start_matches("shard/"));
    if !names.contains(&wanted) {
        let choice = if names.is_empty() {
            String::new()
        } else {
            format!("; choose from {}", names[..names.len().min(16)].join(", "))
        };
        return Err(format!("there is no Shard/{wanted} in namespace {}{choice}", session.namespace).into());
    }
    let mut session = session.clone();
    session.waiting.timeout.get_or_insert(default_timeout());
    let spec = json!({"shard": wanted, "candidate": options.to, "timeout": session.waiting.timeout});
    request(&session, Kind::Switchover, wanted, spec).await.map(drop)
}

pub async fn rebalance(session: &Session, options: &Rebalance) -> Result {
    let cluster = match &options.cluster {
        Some(Target { key, .. }) if key.kind != Kind::Cluster => {
            return Err("name a Cluster, or nothing for every Shard".into());
        }
        target => target.as_ref().map(|target| target.key.name.as_str()),
    };
    let timeout = session.waiting.timeout;
    let spec = json!({"cluster": cluster, "moveReplicas": options.move_replicas, "dryRun": options.dry_run, "timeout": timeout});
    request(session, Kind::Rebalance, cluster.unwrap_or("all"), spec).await.map(drop)
}

/// Makes a request and follows it. Returns its name.
pub async fn request(session: &Session, kind: Kind, stem: &str, spec: Value) -> Result<String> {
    let metadata = json!({"generateName": format!("{stem}-"), "namespace": session.namespace});
    let mut body = json!({"apiVersion": kind.api_version(), "kind": kind.name(), "metadata": metadata});
    merge(&mut body, &json!({"spec": spec}));
    let key = session.client.create(&Object { kind, body }).await?.key();
    session.say(&format!("{key}: created"))?;
    let judge = async |request: &Object| {
        let message = request.text("/status/message").unwrap_or("waiting for the operator").to_owned();
        let phase = text(request.at("/status/phase"));
        let is_finished = matches!(phase, "Succeeded" | "Failed");
        let lists = if is_finished { &["/status/moves", "/status/switchovers"][..] } else { &[] };
        for list in lists {
            for BalanceStep { tablet, from, to, .. } in request.parse::<Vec<BalanceStep>>(list).unwrap_or_default() {
                let verb = if list.ends_with("moves") { "move" } else { "lead from" };
                session.say(&format!("{verb} {tablet}: {from} -> {to}"))?;
            }
        }
        Ok(match phase {
            "Succeeded" => Progress::Done(message),
            "Failed" => Progress::Failed(message),
            _ => Progress::Waiting(message),
        })
    };
    session.follow(&key, judge).await.map(|()| key.name)
}
