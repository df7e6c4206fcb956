//! The configuration that is in force, and the router's own account on the shards.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use protocol::router::{ADMIN, RouterConfig, ShardAccess};

use super::Shard;
use super::dial::Login;
use super::error::{Error, Result};
use super::pool::{self, Lease, Request};
use super::scram::Verifier;
use super::server::{Outcome, Settings};
use crate::gate::Priority;
use crate::lock;
use crate::tls::Tls;

/// What the router's own sessions start with, whatever a database's settings say.
const ADMIN_SETTINGS: [(&str, &str); 12] = [
    ("application_name", "shardwright router"),
    ("client_encoding", "UTF8"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    ("idle_session_timeout", "0"),
    ("jit", "off"),
    ("lock_timeout", "2s"),
    ("role", "none"),
    ("search_path", "pg_catalog, pg_temp"),
    // No trigger of a user's runs as a superuser.
    ("session_replication_role", "replica"),
    ("statement_timeout", "0"),
    ("synchronous_commit", "on"),
];

#[derive(Default)]
pub struct Config(Mutex<Arc<Revision>>);

#[derive(Default)]
pub struct Revision {
    pub given: RouterConfig,
    pub tls: Option<Tls>,
    /// For the users whose passwords the operator knows.
    pub verifiers: BTreeMap<String, Verifier>,
    /// `sharding`, for the queries that take it.
    pub sharding: String,
}

impl Config {
    pub fn current(&self) -> Arc<Revision> {
        lock(&self.0).clone()
    }

    pub fn replace(&self, given: RouterConfig) -> std::result::Result<(), String> {
        let before = self.current();
        let verifier = |(user, password): (&String, &String)| {
            let kept = before.verifiers.get(user).filter(|_| before.given.passwords.get(user) == Some(password));
            Some((user.clone(), kept.cloned().or_else(|| Verifier::of_password(password))?))
        };
        let revision = Revision {
            tls: Tls::of(&given)?,
            verifiers: given.passwords.iter().filter_map(verifier).collect(),
            sharding: protocol::json(&given.sharding).to_string(),
            given,
        };
        *lock(&self.0) = revision.into();
        Ok(())
    }

    pub fn access(&self, shard: &str) -> Result<ShardAccess> {
        self.current().given.shards.iter().find(|it| it.name == shard).cloned().ok_or(Error::Moved)
    }

    pub async fn admin(&self, shard: &Arc<Shard>, database: &str, priority: Priority) -> Result<Lease> {
        let parameters = ADMIN_SETTINGS.map(|(name, value)| (name.into(), value.into())).into();
        let login = Arc::new(Login { user: ADMIN.into(), database: database.into(), parameters });
        let request =
            Request { login: &login, credential: None, settings: &Settings::default(), priority, same_as: None };
        pool::lease(self, shard, &request).await
    }

    /// Runs one statement as the router's own account.
    pub async fn query(&self, shard: &Arc<Shard>, database: &str, sql: &str, values: &[&str]) -> Result<Outcome> {
        self.query_at(Priority::Underway, shard, database, sql, values).await
    }

    pub async fn query_at(
        &self,
        priority: Priority,
        shard: &Arc<Shard>,
        database: &str,
        sql: &str,
        values: &[&str],
    ) -> Result<Outcome> {
        let mut lease = self.admin(shard, database, priority).await?;
        let outcome = lease.query(sql, values).await;
        lease.release();
        outcome
    }
}
