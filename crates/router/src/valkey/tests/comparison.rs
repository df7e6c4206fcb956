//! Random commands give the replies of one server, or a refusal that changes nothing.

use bytes::Bytes;
use fastrand::Rng;

use super::super::resp::{aggregate, items, text};
use super::{Client, PLAIN, ROUTER, show, with_group};

const COMMANDS: &str = include_str!("commands.txt");
const LIBRARY: &str =
    "#!lua name=own\nredis.register_function('length', function(k) return redis.call('STRLEN', k[1]) end)";

fn fill_in(word: &str, tag: u8, random: &mut Rng) -> String {
    let kind = match word {
        "N" | "N-*" | "N-0" => return word.replace('N', &random.u8(..6).to_string()),
        "I" => return random.i8(-3..4).to_string(),
        "V" => return random.choice(["a", "b", "''", "'two words'", "é", "streams"]).unwrap().into(),
        "S" | "L" | "H" | "T" | "Z" | "X" | "G" | "P" if random.u8(..20) > 0 => word.to_lowercase(),
        "S" | "L" | "H" | "T" | "Z" | "X" | "G" | "P" | "K" => {
            random.choice(["s", "l", "h", "t", "z", "x", "g", "p"]).unwrap().into()
        }
        _ => return word.into(),
    };
    match random.u8(..10) {
        0 => format!("{kind}{}", random.u8(..4)),
        1 => format!("{{{}}}{kind}0", random.u8(1..7)),
        _ => format!("{{{tag}}}{kind}{}", random.u8(..2)),
    }
}

/// Commands, each on a line.
fn pipeline(random: &mut Rng) -> String {
    let choices = Vec::from_iter(COMMANDS.lines().filter(|line| !line.starts_with('#')));
    let (line, tag) = (random.choice(choices).unwrap(), random.u8(1..7));
    let command = |it: &str| Vec::from_iter(it.split(' ').map(|word| fill_in(word, tag, random))).join(" ");
    Vec::from_iter(line.split("; ").map(command)).join("\n")
}

/// `KEYS` has no order.
async fn replies(client: &mut Client, commands: &str) -> Vec<Bytes> {
    let mut replies = Vec::new();
    for command in commands.lines() {
        let reply = client.next().await.unwrap();
        let mut keys = items(&reply);
        keys.sort();
        replies.push(if command.starts_with("KEYS") { aggregate('*', &keys) } else { reply.clone() });
    }
    replies
}

/// Returns how many of `count` pipelines were refused.
async fn compare(seed: u64, count: usize) -> usize {
    let (mut random, mut refused) = (Rng::with_seed(seed), 0);
    let (mut routed, mut plain) = (Client::app(ROUTER).await, Client::app(PLAIN).await);
    for client in [&mut routed, &mut plain] {
        client.ask(&format!("HELLO {}", 2 + seed % 2)).await;
        client.0.output.extend(super::Request::of(&["FUNCTION", "LOAD", "REPLACE", LIBRARY]).bytes);
        assert_eq!(client.read().await, "own");
    }
    for _ in 0..count / 10 {
        // The router gets them at once, and the server only those that the router has run.
        let pipelines = Vec::from_iter((0..10).map(|_| pipeline(&mut random)));
        routed.send(&pipelines.join("\n")).await;
        for commands in pipelines {
            let answers = replies(&mut routed, &commands).await;
            let is_refusal = |reply: &Bytes| reply.starts_with(b"-CROSSSLOT") || reply.starts_with(b"-ERR the router");
            refused += usize::from(answers.iter().any(is_refusal));
            if answers.last().is_some_and(is_refusal) {
                continue;
            }
            plain.send(&commands).await;
            let expected = replies(&mut plain, &commands).await;
            for (command, (answer, expected)) in commands.lines().zip(answers.iter().zip(expected)) {
                let is_put_off = command == "DBSIZE" && answer.starts_with(b"-TRYAGAIN a shard is being split");
                assert!(is_put_off || *answer == expected, "seed {seed}: {commands}\n{answer:?}, and not {expected:?}");
            }
        }
    }
    let (mut scanned, mut cursor) = (Vec::new(), "0".to_owned());
    while scanned.is_empty() || cursor != "0" {
        routed.send(&format!("SCAN {cursor} COUNT 7")).await;
        let reply = routed.next().await.unwrap();
        cursor = show(items(&reply)[0]);
        scanned.extend(items(items(&reply)[1]).into_iter().map(|key| text(key).to_vec()));
    }
    plain.send("KEYS *").await;
    let all = plain.next().await.unwrap();
    let mut expected = Vec::from_iter(items(&all).into_iter().map(text));
    (_, _) = (scanned.sort(), expected.sort());
    assert_eq!(scanned, expected);
    refused
}

#[test]
fn one_shard_answers_as_a_server_does_and_so_do_its_children_before_they_are_trimmed() {
    with_group(1, async |mut group| {
        assert_eq!(compare(1, 2000).await + compare(2, 2000).await, 0);
        let parent = group.shards()[0].clone();
        let (refused, ()) = tokio::join!(compare(3, 3000), group.split(&parent, [("-80", 7411), ("80-", 7412)]));
        assert!((1..1000).contains(&(refused + compare(4, 2000).await)));
    });
}

#[test]
fn four_shards_answer_as_a_server_does() {
    with_group(4, async |_| assert!((1..1000).contains(&(compare(5, 2000).await + compare(6, 2000).await))));
}
