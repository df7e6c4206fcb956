//! The long polls with which a pooler or a router finds a shard's leader, and takes part in its drain.

use std::collections::BTreeMap;
use std::sync::Arc;

use protocol::pod_layout::AGENT_PORT;
use protocol::pooler::{CALL_PATH, CALL_TIMEOUT, LeaderStatus};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::state::PoolerState;
use crate::exchange::TICK;
use crate::http::Server;
use crate::tls::Tls;
use crate::{Result, Shared, pause};

pub struct Caller {
    pub state: PoolerState,
    pub tls: Option<Arc<Tls>>,
    pub token: Option<String>,
}

impl Caller {
    pub fn new(state: PoolerState) -> Self {
        Self { state, tls: None, token: None }
    }

    /// A tablet's agent, and the token to present to it.
    pub(super) fn agent_at(&self, address: &str) -> (Server, Option<String>) {
        (Server::new(address, AGENT_PORT, self.tls.clone()), self.token.clone())
    }
}

pub async fn call_tablets<S: AsMut<Caller> + Send + 'static>(shared: Arc<Shared<S>>) {
    let (mut news, mut lines) = (shared.subscribe(), BTreeMap::new());
    loop {
        let tablets = shared.with(|it, _| it.as_mut().state.tablets());
        lines.retain(|tablet, _| tablets.contains(tablet));
        for tablet in tablets {
            let spawn = || AbortOnDropHandle::new(tokio::spawn(keep_calling(shared.clone(), tablet.clone())));
            lines.entry(tablet.clone()).or_insert_with(spawn);
        }
        pause(&mut news, TICK).await;
    }
}

/// Long-polls a tablet, so the caller hears of a change at once. It calls anew when it has something new to report.
async fn keep_calling<S: AsMut<Caller>>(shared: Arc<Shared<S>>, (tablet, address): (String, String)) {
    let mut news = shared.subscribe();
    let next_call = || shared.with(|it, _| it.as_mut().state.call(&tablet));
    loop {
        let ((server, token), call) = (shared.with(|it, _| it.as_mut().agent_at(&address)), next_call());
        let body = protocol::json(&call);
        let outdated = async {
            while next_call() == call {
                pause(&mut news, TICK).await;
            }
        };
        let reply = tokio::select! {
            reply = timeout(CALL_TIMEOUT, server.request(CALL_PATH, Some(&body), token.as_deref())) => reply,
            () = outdated => continue,
        };
        let leader_status: Option<LeaderStatus> =
            reply.ok().and_then(Result::ok).and_then(|it| serde_json::from_value(it).ok());
        let is_tablets = leader_status.as_ref().is_some_and(|it| it.name == tablet);
        shared.update(|it, now| it.as_mut().state.on_leader_status(&tablet, &address, leader_status, now));
        if !is_tablets {
            tokio::time::sleep(TICK).await;
        }
    }
}
