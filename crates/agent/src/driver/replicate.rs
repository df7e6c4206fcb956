//! The capability of engines that copy a leader's log, and whose leader the operator elects.

use protocol::Quorum;

use super::Driver;
use crate::catalog::{self, Catalog};
use crate::tablet::{Action, Outcome};
use crate::{Error, Result};

#[expect(async_fn_in_trait, reason = "as for Driver")]
pub trait Replicate: Driver {
    async fn clone_from(&mut self, address: &str, term: u64) -> Result;
    async fn rewind(&mut self, address: &str, term: u64) -> Result;
    async fn follow(&mut self, address: &str, term: u64) -> Result;
    async fn read_final_position(&mut self) -> Result<Option<u64>>;
    async fn promote(&mut self, term: u64, quorum: &Quorum, resume: bool) -> Result;
    async fn set_quorum(&mut self, term: u64, quorum: &Quorum) -> Result;
    async fn demote(&mut self) -> Result;
    async fn suspend(&mut self) -> Result;

    async fn start_following(&mut self, address: &str, term: u64) -> Result<Outcome> {
        self.start(false).await?;
        self.follow(address, term).await.map(|()| Outcome::Done)
    }

    async fn can_catch_up(&mut self, _address: &str) -> Result<bool> {
        Ok(true)
    }

    /// Must call [`catalog::OldFiles::publish`]. Returns notes on the conversion for users.
    async fn convert(&mut self, _major: u32) -> Result<String> {
        Err(Error::Unsupported)
    }

    async fn link(&mut self, _: Catalog) -> Result {
        Err(Error::Unsupported)
    }

    async fn prepare(&mut self) -> Result {
        Ok(())
    }
}

pub async fn perform(driver: &mut impl Replicate, action: &Action) -> Result<Outcome> {
    match action {
        Action::StartFollowing { address, term } => return driver.start_following(address, *term).await,
        Action::ReadFinalPosition => return driver.read_final_position().await.map(Outcome::EndOfLog),
        Action::CheckUpstream { address } => {
            return Ok(if driver.can_catch_up(address).await? { Outcome::Done } else { Outcome::NeedsReclone });
        }
        Action::Convert { major } => return driver.convert(*major).await.map(Outcome::Converted),
        Action::Link { address, term } => {
            let context = driver.context();
            let catalog = catalog::fetch(address, *term, &context.inputs.accounts, &context.tls).await?;
            driver.link(catalog).await?
        }
        Action::Clone { address, term, .. } => driver.clone_from(address, *term).await?,
        Action::Rewind { address, term, .. } => driver.rewind(address, *term).await?,
        Action::Follow { address, term } => driver.follow(address, *term).await?,
        Action::Promote { term, quorum, resume } => driver.promote(*term, quorum, *resume).await?,
        Action::SetQuorum { term, quorum } => driver.set_quorum(*term, quorum).await?,
        Action::Prepare => driver.prepare().await?,
        Action::Demote => driver.demote().await?,
        Action::Suspend => driver.suspend().await?,
        _ => return Err(Error::Unsupported),
    }
    Ok(Outcome::Done)
}
