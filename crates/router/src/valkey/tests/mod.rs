//! A router in front of plain servers, in [a pod on loopback](in_pod).

mod changes;
mod comparison;
mod sessions;

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::sync::Arc;

use agent::loopback::{PASSWORD, Pod, eventually, in_pod};
use bytes::Bytes;
use protocol::KeyRange;
use protocol::pod_layout::AGENT_DIRECTORY;
use protocol::router::{Protocol, RouterConfig, ShardAccess};
use tokio::net::{TcpListener, TcpStream};

use super::resp::{Decoder, Request, is_error, is_null, items, split_line, text};
use super::{Router, Shard};
use crate::Routing;
use crate::socket::Socket;

const ROUTER: u16 = 7000;
/// A server with no router, which has the right answers.
const PLAIN: u16 = 7400;
/// The shards listen on the ports from this one on. With two, hash tags `{1}` and `{2}` are on the first and the second.
const SHARDS: u16 = 7401;

fn address(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

struct Group {
    pod: Pod,
    router: Arc<Router>,
    config: RouterConfig,
}

fn with_group(shards: u32, test: impl AsyncFnOnce(Group)) {
    in_pod(&["valkey-server=9"], async |pod| test(Group::start(pod, shards).await).await);
}

/// A shard's name is the port of its first leader.
fn access(range: KeyRange, port: u16, parent: Option<&Shard>) -> ShardAccess {
    let (name, parent) = (port.to_string(), parent.map(|parent| parent.name.clone()));
    ShardAccess { name, range, parent, admin_password: PASSWORD.into(), ..ShardAccess::default() }
}

impl Group {
    async fn start(pod: Pod, shards: u32) -> Self {
        let shards = KeyRange::equal_parts(shards).into_iter().zip(SHARDS..);
        let config = RouterConfig {
            protocol: Protocol::Valkey,
            shards: shards.map(|(range, port)| access(range, port, None)).collect(),
            passwords: [("app".into(), PASSWORD.into())].into(),
            max_clients: 100,
            waits_for_followers: true,
            ..RouterConfig::default()
        };
        let group = Self { pod, router: Arc::default(), config };
        group.router.configure(group.config.clone(), &BTreeSet::new()).unwrap();
        group.start_server(PLAIN).await;
        for (shard, port) in group.shards().iter().zip(SHARDS..) {
            group.start_server(port).await;
            shard.gate.resume(address(port));
            shard.set_trimming(false);
        }
        let listen = async |port| TcpListener::bind(address(port)).await.unwrap();
        tokio::spawn(group.router.clone().serve([listen(ROUTER).await, listen(0).await]));
        group
    }

    fn shards(&self) -> Vec<Arc<Shard>> {
        self.router.topology.layout().unwrap().shards.clone()
    }

    /// Returns its admin's client.
    async fn start_server(&self, port: u16) -> Client {
        let settings = format!(
            "--port {port} --dir {AGENT_DIRECTORY} --dbfilename {port}.rdb --requirepass {PASSWORD} --masterauth {PASSWORD}
             --repl-diskless-sync-delay 0 --loglevel warning
             --user app on >{PASSWORD} ~* &* +@all -@admin --user reader on >other %R~r:* +@read +@connection
             --user first on >other ~{{1}}* +@all"
        );
        self.pod.processes.spawn(Command::new("valkey-server").args(settings.split_whitespace()), false).unwrap();
        eventually(async || TcpStream::connect(address(port)).await.ok()).await;
        Client::admin(port).await
    }

    async fn start_follower(&self, port: u16, leader: u16) -> Client {
        let mut follower = self.start_server(port).await;
        follower.ask(&format!("REPLICAOF 127.0.0.1 {leader}")).await;
        while !follower.ask("ROLE").await.contains("connected") {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        follower
    }

    /// Stops a leader as its agent would, once the router has drained it and `followers` have caught up.
    async fn stop_leader(&self, shard: &Shard, port: u16, followers: usize) {
        shard.gate.pause();
        eventually(async || shard.gate.busy().is_empty().then_some(())).await;
        let mut leader = Client::admin(port).await;
        leader.ask("PUBLISH last ''").await;
        assert_eq!(leader.ask(&format!("WAIT {followers} 0")).await, followers.to_string());
        leader.send("SHUTDOWN NOSAVE NOW").await;
        assert!(leader.next().await.is_none());
    }

    /// Splits a shard whose first leader still leads into two, on these ports. They keep their siblings' keys.
    async fn split(&mut self, parent: &Shard, children: [(&str, u16); 2]) {
        let (port, mut followers) = (parent.name.parse().unwrap(), Vec::new());
        for (range, child) in children {
            followers.push(self.start_follower(child, port).await);
            self.config.shards.push(access(range.parse().unwrap(), child, Some(parent)));
        }
        self.stop_leader(parent, port, 2).await;
        self.router.configure(self.config.clone(), &[parent.name.clone()].into()).unwrap();
        for (mut follower, (_, port)) in followers.into_iter().zip(children) {
            follower.ask("REPLICAOF NO ONE").await;
            self.shards().iter().find(|it| it.name == port.to_string()).unwrap().gate.resume(address(port));
        }
    }
}

struct Client(Socket, Decoder);

/// Much as `valkey-cli` shows it, on one line.
fn show(reply: &[u8]) -> String {
    match reply[0] {
        _ if is_null(reply) => "nil".into(),
        b'*' | b'%' | b'~' | b'>' => format!("[{}]", Vec::from_iter(items(reply).into_iter().map(show)).join(" ")),
        _ => format!("{}{}", if is_error(reply) { "-" } else { "" }, String::from_utf8_lossy(text(reply))),
    }
}

impl Client {
    async fn connect(port: u16) -> Self {
        Self(Socket::new(crate::socket::connect(address(port)).await.unwrap().0), Decoder::default())
    }

    async fn log_in(port: u16, user: &str) -> Self {
        let mut client = Self::connect(port).await;
        assert_eq!(client.ask(&format!("AUTH {user} {PASSWORD}")).await, "OK");
        client
    }

    async fn app(port: u16) -> Self {
        Self::log_in(port, "app").await
    }

    async fn admin(port: u16) -> Self {
        Self::log_in(port, "default").await
    }

    /// Commands, each on a line.
    async fn send(&mut self, commands: &str) {
        self.0
            .output
            .extend(commands.lines().flat_map(|line| Request::of(&split_line(line.as_bytes()).unwrap()).bytes));
        self.0.flush().await.unwrap();
    }

    /// `None` once the connection has ended.
    async fn next(&mut self) -> Option<Bytes> {
        loop {
            match self.1.reply(&mut self.0.input) {
                Some(reply) => return Some(reply),
                None => self.0.exchange().await.ok()?,
            }
        }
    }

    async fn read(&mut self) -> String {
        show(&self.next().await.expect("the connection has ended"))
    }

    /// The reply to the last of the commands.
    async fn ask(&mut self, commands: &str) -> String {
        self.send(commands).await;
        for _ in 1..commands.lines().count() {
            self.read().await;
        }
        self.read().await
    }

    /// Each line has a command, ` => `, and how its reply begins.
    async fn expect(&mut self, lines: &str) {
        for (command, expected) in lines.lines().map(|line| line.trim().split_once(" => ").unwrap()) {
            let reply = self.ask(command).await;
            assert!(reply.starts_with(expected), "{command}: {reply}, and not {expected}");
        }
    }
}
