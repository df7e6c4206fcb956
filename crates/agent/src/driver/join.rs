//! The capability of consensus engines, which elect by themselves and keep a list of members.

use super::Driver;
use crate::tablet::{Action, EngineMember, Outcome};
use crate::{Error, Result};

#[expect(async_fn_in_trait, reason = "as for Driver")]
pub trait Join: Driver {
    async fn join(&mut self, members: &[EngineMember]) -> Result;
    async fn add_member(&mut self, tablet: &str) -> Result;
    async fn promote_member(&mut self, id: &str) -> Result;
    async fn remove_member(&mut self, id: &str) -> Result;
    async fn move_leader(&mut self, id: &str) -> Result;
    async fn rebuild_alone(&mut self) -> Result;
}

pub async fn perform(driver: &mut impl Join, action: &Action) -> Result<Outcome> {
    match action {
        Action::Join { members, .. } => driver.join(members).await?,
        Action::AddMember { tablet } => driver.add_member(tablet).await?,
        Action::PromoteMember { id } => driver.promote_member(id).await?,
        Action::RemoveMember { id } => driver.remove_member(id).await?,
        Action::MoveLeader { id } => driver.move_leader(id).await?,
        Action::Rebuild => driver.rebuild_alone().await?,
        _ => return Err(Error::Unsupported),
    }
    Ok(Outcome::Done)
}
