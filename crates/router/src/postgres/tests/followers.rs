//! The clients of `replicas-uri`.

use super::*;
use crate::topology::Tablet;

/// A shard's follower listens this much higher than its leader.
const FOLLOWER: u16 = 50;
const WHO: &str = "SELECT pg_is_in_recovery() FROM accounts ORDER BY tenant_id";

/// Returns the followers' superusers.
async fn add_followers(group: &Group) -> Vec<Client> {
    let mut followers = Vec::new();
    for port in [SHARDS, SHARDS + 1] {
        let (leader, own) = (format!("user={ADMIN} application_name=follower"), port + FOLLOWER);
        group.run(port, "pg_basebackup", &["-NR", "-cfast", "-d", &leader, "-D", &data(own)]).await;
        followers.push(group.start_server(own).await);
        let shards = group.routers.iter().flat_map(|router| router.topology.known());
        for shard in shards.filter(|shard| shard.name == port.to_string()) {
            shard.set_followers(&[Tablet { name: "follower".into(), address: address(own) }]);
        }
    }
    followers
}

async fn is_answered_by(reader: &Client, who: &str) {
    eventually(async || (reader.query(WHO).await == who).then_some(())).await;
}

#[test]
fn followers_answer_while_they_keep_up_and_never_with_half_of_a_transfer() {
    with_group(18, 2, async |group| {
        let (writer, reader) = (Client::to(ROUTERS[0]).await, Client::to(ROUTERS[1] + FOR_FOLLOWERS).await);
        writer.query(&format!("{SCHEMA}; INSERT INTO accounts VALUES (1, 100), (2, 100)")).await;
        assert_eq!(
            (reader.query(WHO).await, reader.error("DELETE FROM accounts").await),
            ("f\nf".into(), "25006".into())
        );
        let followers = add_followers(&group).await;
        is_answered_by(&reader, "t\nt").await;
        assert_eq!(reader.error("DELETE FROM accounts").await, "25006");

        // One follower lags.
        followers[1].query("ALTER SYSTEM SET recovery_min_apply_delay = '20ms'").await;
        followers[1].query("SELECT pg_reload_conf()").await;
        let is_done = std::cell::Cell::new(false);
        let write = async {
            while !is_done.get() {
                writer.query("UPDATE accounts SET balance = balance + tenant_id * 2 - 3").await;
            }
        };
        let read = async {
            let mut seen = BTreeSet::new();
            while seen.len() < 30 {
                let answer = reader.query("SELECT sum(balance), min(balance) FROM accounts").await;
                assert!(answer.starts_with("200|"), "{answer}");
                seen.insert(answer);
            }
            is_done.set(true);
        };
        tokio::join!(write, read);

        // A statement for one shard needs no leader.
        let gate = group.routers[1].topology.known()[0].gate.clone();
        gate.pause();
        assert_eq!(reader.query("SELECT pg_is_in_recovery() FROM accounts WHERE tenant_id = 1").await, "t");
        gate.resume(address(SHARDS));

        followers[1].query("SELECT pg_wal_replay_pause()").await;
        writer.query("UPDATE accounts SET balance = 7").await;
        assert_eq!(reader.query("SELECT sum(balance) FROM accounts").await, "14");
        is_answered_by(&reader, "t\nf").await;
        followers[1].query("SELECT pg_wal_replay_resume()").await;
        is_answered_by(&reader, "t\nt").await;
    });
}
