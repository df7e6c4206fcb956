//! Whether the old server has taken writes that the import does not have.

use std::time::Duration;

use agent::inputs::Account;
use agent::{During, Result};
use jiff::Timestamp;
use protocol::{Cause, Problem};

use super::receipt::{Mark, Receipt};
use super::source::OldServer;
use crate::postgres::Postgres;
use crate::postgres::sql::{self, Session};

const INTERVAL: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(60);

impl Postgres {
    /// Runs on the leader for as long as the spec has `importFrom`.
    pub(in crate::postgres) async fn import_warning(&mut self) -> Option<Problem> {
        let (source, inputs) = (OldServer::of(&self.context).ok()?, self.context.inputs.clone());
        let question = async move {
            let answer = tokio::time::timeout(TIMEOUT, look(&source, &inputs.accounts.admin)).await;
            answer.during("asking it").flatten().unwrap_or_else(|error| {
                let error = inputs.redact(&error.to_string());
                Some(Cause::ImportUnchecked.because(format!(
                    "cannot tell whether the old server takes writes ({error}); once it is retired, remove importFrom"
                )))
            })
        };
        self.import.warning.poll(INTERVAL, question).await?.clone()
    }
}

async fn look(source: &OldServer, admin: &Account) -> Result<Option<Problem>> {
    let session = Session::open(admin).await.map_err(sql::explain)?;
    let Some(mut receipt) = Receipt::read(&session).await? else { return Ok(None) };
    if receipt.outdated_at.is_none() {
        let mark = if receipt.streamed_by.is_some() {
            Mark::of_server(source).await?
        } else {
            Mark::of_database(source).await?
        };
        if receipt.note(mark, Timestamp::now()) {
            receipt.write(&session).await?;
        }
    }
    Ok(receipt.outdated_at.map(|seen| {
        Cause::ImportOutdated.because(format!(
            "the old server has writes that are not here: it has taken them since {:.0}, and the first were seen at {seen:.0}; \
             stop its writers, then bring those rows over or import anew, and remove importFrom",
            receipt.at
        ))
    }))
}
