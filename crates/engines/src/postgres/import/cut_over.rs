//! Makes a copy of another server the shard's own. Both methods end with this.

use agent::{During, Result};
use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::obstacles;
use super::receipt::Receipt;
use super::settings::{self, Assignment};
use crate::postgres::setup::APPLICATION;
use crate::postgres::sql::{self, Session};
use crate::postgres::{Postgres, split};

/// The new account's name until it has all of its rights, so that an interrupted attempt can be resumed.
const SUCCESSOR: &str = "shardwright_successor";

/// Clears another shard's role comments, or this shard would lock out each marked role that its spec (`$1`) lacks.
const UNMARK: &str = "SELECT format('COMMENT ON ROLE %I IS NULL', rolname) FROM pg_roles
    WHERE shobj_description(oid, 'pg_authid') LIKE '%, managed by Shardwright' AND rolname <> ALL ($1::text[])";

impl Postgres {
    /// Can be repeated until it has written the receipt.
    pub(super) async fn make_copy_our_own(&mut self, receipt: &Receipt) -> Result {
        let inputs = self.context.inputs.clone();
        let (admin, account, database) =
            (&inputs.accounts.admin, &inputs.accounts.app.username, &inputs.settings.database);
        let server = Session::open(admin).await.map_err(sql::explain)?;
        settings::drop_unwanted(&server, account, database).await.during("dropping settings")?;
        if !has_role(&server, account).await? {
            if !has_role(&server, SUCCESSOR).await? {
                server.row(&format!("CREATE ROLE {SUCCESSOR}")).await?;
            }
            let exists = format!("SELECT 1 FROM pg_database WHERE datname = {}", escape_literal(database));
            if !server.row(&exists).await?.is_empty() {
                let session = Session::open_database(admin, database).await.map_err(sql::explain)?;
                succeed_owner(&session, account, database).await.during("handing the database over")?;
            }
            server.row(&format!("ALTER ROLE {SUCCESSOR} RENAME TO {}", escape_identifier(account))).await?;
        }
        let users: Vec<&str> = inputs.access.users.iter().map(|user| user.name.as_str()).collect();
        server.run_generated(UNMARK, &[&users]).await?;
        // `set_accounts` grants nothing more to an account that has this comment.
        server.row(&format!("COMMENT ON ROLE {} IS {APPLICATION}", escape_identifier(account))).await?;
        split::take_every_key(admin).await.during("dropping the range constraints of a split")?;
        self.set_accounts().await?;
        receipt.write(&server).await
    }
}

async fn has_role(session: &Session, name: &str) -> Result<bool> {
    let role = format!("SELECT 1 FROM pg_roles WHERE rolname = {}", escape_literal(name));
    Ok(!session.row(&role).await?.is_empty())
}

/// Lets the successor do what the database's owner could, short of being a superuser.
async fn succeed_owner(session: &Session, account: &str, database: &str) -> Result {
    // Only a forced cut-over gets here with an obstacle.
    if let Some(obstacle) = obstacles::of_account(session, account).await? {
        tracing::warn!("{account} gets no rights, since {obstacle}");
        return Ok(());
    }
    let owner = "SELECT pg_get_userbyid(datdba) FROM pg_database WHERE datname = current_database()";
    let owner = session.row(&format!("SET lock_timeout = 0; {owner}")).await?.concat();
    if owner == SUCCESSOR {
        return Ok(());
    }
    session.run_generated(include_str!("succession.sql"), &[&SUCCESSOR]).await?;
    for mut assignment in Assignment::read_here(session).await? {
        if assignment.role.replace(SUCCESSOR.into()).is_some_and(|role| role == owner) {
            assignment.apply(session, database).await;
        }
    }
    let last = "SELECT format('ALTER DATABASE %I OWNER TO %I', current_database(), $2::text) FROM pg_roles WHERE rolname = $1 AND rolsuper";
    session.run_generated(last, &[&owner, &SUCCESSOR]).await
}
