//! TLS. A member takes new listeners and authorities only in a restart; the leader moves the members' URLs live.

use std::collections::BTreeSet;

use agent::driver::access::{ConvergeTask, Progress};
use agent::{Result, tls};
use api::{items, text};
use protocol::access::Access;
use serde_json::json;

use super::users::Users;
use super::{Etcd, network};

impl Etcd {
    pub(super) async fn bring_access_in_line(&mut self, leading: bool) -> Result<Progress> {
        let access = self.context.inputs.access.clone();
        if self.fixed_at_start(&access) != self.fixed_at_start(&self.access) {
            return Ok(Progress::NeedsRestart);
        }
        if access.certificates != self.access.certificates {
            tls::Files::write(&access)?;
        }
        self.access = access.clone();
        if !leading {
            self.users = None;
            return Ok(Progress::InForce(Vec::new()));
        }
        if !self.move_members().await? {
            return Ok(Progress::Underway);
        }
        let superusers = self.superusers()?;
        self.users.get_or_insert_with(|| ConvergeTask::new(Users::new(superusers))).poll(&access).await
    }

    fn fixed_at_start(&self, access: &Access) -> impl PartialEq + use<> {
        let authorities: BTreeSet<String> = access.certificates.iter().flat_map(|it| it.authorities.clone()).collect();
        (network::listening(&self.context.tablet, access.stage, self.context.version), authorities)
    }

    /// Updates the members' peer URLs, and returns whether all are done. A learner's must wait for its promotion:
    /// after the update, etcd would list it as a voter and not let it vote.
    async fn move_members(&mut self) -> Result<bool> {
        let mut all_moved = true;
        for member in items(&self.call("cluster/member/list", json!({})).await?["members"]) {
            let url = text(&member["peerURLs"][0]);
            let wanted = network::peer_url(&self.host(network::tablet_of(url)), self.access.stage);
            if url != wanted && member["isLearner"] == true {
                all_moved = false;
            } else if url != wanted {
                self.call("cluster/member/update", json!({"ID": member["ID"], "peerURLs": [wanted]})).await?;
            }
        }
        Ok(all_moved)
    }
}
