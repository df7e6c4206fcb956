//! Reads through our pooler, and through the same PgBouncer with the same files and no agent.

use crate::harness::*;

const ROUNDS: usize = 5;
const FILES: [&str; 6] = ["pgbouncer.ini", "users.txt", "hba.conf", "tls.crt", "tls.key", "ca.crt"];

#[test]
fn throughput_through_the_pooler() {
    let shard = Shard::pooled("throughput", json!({"pooler": {"replicas": 1}}));
    let (ns, ours) = (&shard.ns, shard.poolers().remove(0));
    let file = |name| {
        let content = ns.kubectl(&format!("exec {} -- cat /.shardwright/run/{name}", ours.name())) + "\n";
        (name, content.replace("unix_socket_dir = /.shardwright/run", "unix_socket_dir = /tmp"))
    };
    ns.create_secret("by-hand", FILES.into_iter().map(file).collect());
    let mut spec = script(Some("pgbouncer:1"), "exec pgbouncer /.shardwright/run/pgbouncer.ini")["spec"].take();
    spec["nodeName"] = ours.at("/spec/nodeName").clone();
    spec["volumes"] = json!([{"name": "files", "secret": {"secretName": "by-hand"}}]);
    spec["containers"][0]["volumeMounts"] = json!([{"name": "files", "mountPath": "/.shardwright/run"}]);
    let mut pod = resource(Kind::Pod, "by-hand", spec);
    planner::render::pod::restrict(&mut pod, 65532);
    ns.create(Kind::Pod, pod);
    let client = ClientPod::idle(ns);
    client.sh(r#"pgbench --initialize --quiet "$URI""#).unwrap();
    let by_hand =
        eventually("it runs", || Some(ns.get(Kind::Pod, "by-hand")).filter(|it| it.true_condition("Ready").is_some()));

    let rate = |pod: &Object| -> f64 {
        let address = pod.text("/status/podIP").unwrap();
        let output = client.sh(&format!(r#"PGHOSTADDR={address} pgbench -n -S -c 8 -T 5 "$POOLER_URI""#)).unwrap();
        output.split("tps = ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
    };
    let mut rounds: Vec<(f64, f64)> = (0..ROUNDS).map(|_| (rate(&ours), rate(&by_hand))).collect();
    rounds.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    let (ours, by_hand) = rounds[ROUNDS / 2];
    println!(
        "Reads a second through the pooler / by hand: {ours:.0} / {by_hand:.0}, {:.2} times; {rounds:.0?}",
        ours / by_hand
    );
}
