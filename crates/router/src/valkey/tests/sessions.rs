//! Logins, refusals, and clients that misbehave.

use agent::loopback::eventually;

use super::{Client, PLAIN, ROUTER, SHARDS, with_group};

#[test]
fn clients_log_in_as_themselves() {
    with_group(2, async |_| {
        Client::app(ROUTER)
            .await
            .expect("SET r:a 1 => OK\nSET secret 2 => OK\nCONFIG SET maxmemory 1 => -ERR the router")
            .await;
        let lines = "GET r:a => -NOAUTH
            AUTH app wrong => -WRONGPASS
            AUTH wrong => -WRONGPASS
            HELLO 3 => -NOAUTH
            GET r:a => -NOAUTH
            HELLO 3 AUTH reader other SETNAME me => [server
            CLIENT GETNAME => me
            CLIENT INFO => id=
            MULTI => -NOPERM
            GET r:a => 1
            GET secret => -NOPERM
            MGET r:a r:b r:c secret => -NOPERM
            SET r:a 2 => -NOPERM
            AUTH app wrong => -WRONGPASS
            SELECT 99 => -ERR DB index
            GET r:a => 1
            RESET => RESET
            GET r:a => -NOAUTH";
        Client::connect(ROUTER).await.expect(lines).await;
    });
}

#[test]
fn what_is_atomic_runs_on_one_shard_or_not_at_all() {
    with_group(2, async |_| {
        let lines = "MSET {1}a 1 {2}a 1 => -CROSSSLOT
            MULTI => OK
            SET {1}a 1 => QUEUED
            SET {2}a 1 => QUEUED
            EXEC => -CROSSSLOT
            WATCH {1}a {2}a => -CROSSSLOT
            MULTI => OK
            SET {1}a 1 => QUEUED
            EXEC => -EXECABORT
            EVAL \"redis.call('SET', 'a', 1)\" 0 => -ERR the router does not run 'eval'
            DBSIZE => 0
            MSET {1}a 1 {1}b 2 => OK
            SET {2}a 3 => OK
            AUTH first other => OK
            DEL {1}a {2}a => -NOPERM
            DBSIZE => 3
            CLUSTER SLOTS => [[0 16383 [
            FLUSHALL => OK
            RANDOMKEY => nil";
        Client::app(ROUTER).await.expect(lines).await;
    });
}

#[test]
fn a_malformed_or_oversized_request_ends_only_its_own_connection() {
    with_group(2, async |_| {
        let mut other = Client::app(ROUTER).await;
        for request in ["*1\r\n+PING\r\n", "*2\r\n$3\r\nGET\r\n$999999999999\r\n", "*99999999\r\n", "GET 'a\r\n"] {
            let mut client = Client::app(ROUTER).await;
            client.0.output.extend(format!("INCR n\r\n{request}").bytes());
            client.read().await;
            assert!(client.read().await.starts_with("-ERR Protocol error"));
            assert!(client.next().await.is_none());
        }
        // A server would close the connection at these.
        other.expect("POST / => -ERR unknown\nHost: a => -ERR unknown\nGET n => 4").await;
        let value = "x".repeat(3 << 20);
        assert_eq!(other.ask(&format!("SET big a\nAPPEND big {value}\nGET big")).await.len(), value.len() + 1);
    });
}

#[test]
fn a_client_that_has_gone_takes_nothing_from_a_queue() {
    with_group(1, async |_| {
        let has_blocked = async |count: u8| {
            let clients = Client::admin(SHARDS).await.ask("INFO clients").await;
            clients.contains(&format!("\nblocked_clients:{count}")).then_some(())
        };
        let mut worker = Client::app(ROUTER).await;
        worker.send("BLPOP jobs 0").await;
        eventually(async || has_blocked(1).await).await;
        drop(worker);
        eventually(async || has_blocked(0).await).await;
        Client::app(ROUTER).await.expect("RPUSH jobs a => 1\nLLEN jobs => 1").await;
    });
}

#[test]
fn a_request_on_one_line_has_the_words_that_a_server_would_read() {
    with_group(1, async |_| {
        let words = r#"a\n #b "c\n\x41\xZ\"'\q" 'd\n\'"' "" e"f g""#;
        let mut lists = Vec::new();
        for port in [ROUTER, PLAIN] {
            let mut client = Client::app(port).await;
            client.0.output.extend(format!("\r\n RPUSH list {words}\n").bytes());
            lists.push((client.read().await, client.ask("LRANGE list 0 -1").await));
        }
        assert_eq!((&lists[0], &lists[0].0[..]), (&lists[1], "6"));
    });
}

#[test]
fn a_subscriber_gets_messages_while_it_blocks() {
    with_group(2, async |_| {
        let mut subscriber = Client::app(ROUTER).await;
        subscriber.ask("HELLO 3\nSUBSCRIBE news").await;
        subscriber.send("BLPOP jobs 0").await;
        Client::app(ROUTER).await.expect("PUBLISH news first => 1").await;
        assert_eq!(subscriber.read().await, "[message news first]");
    });
}
