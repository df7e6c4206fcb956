//! TLS and host rules, which every tablet applies, and the sessions that they no longer admit.

use agent::driver::access::{ConvergeTask, Progress};
use agent::driver::write_run_file;
use agent::volume::Volume;
use agent::{Error, Result};
use postgres_protocol::escape::escape_literal;

use super::Postgres;
use super::config::ServerRole;
use super::hba::{self, Hba};
use super::users::{REMOVED, Users};

/// The user's host rules as the server last accepted them, used at a start while the spec has a bad one. The file is in
/// the data directory, so that a clone has it too.
pub const ACCEPTED_RULES: &str = "data/shardwright.host-rules";

pub fn accepted_rules(volume: &Volume) -> Option<Vec<String>> {
    serde_json::from_str(&volume.read(ACCEPTED_RULES).ok()??).ok()
}

impl Postgres {
    pub(super) fn hba(&self) -> Hba<'_> {
        let inputs = &self.context.inputs;
        let rules = if inputs.access.hba.is_empty() { Some(&[][..]) } else { self.rules.as_deref() };
        let rules = rules.filter(|_| !self.is_unguarded && !self.context.driver_inputs.follows_parent);
        Hba { access: &inputs.access, rules, database: &inputs.settings.database, databases: &self.databases }
    }

    pub(super) async fn bring_access_in_line(&mut self, leading: bool) -> Result<Progress> {
        let access = self.context.inputs.access.clone();
        if self.access.as_ref().is_none_or(|(revision, _)| *revision != access.revision) {
            self.reload_and_wait().await?;
            if access.stage.accepts_tls() && self.upkeep().await?.row("SHOW ssl").await? != ["on"] {
                return Err(Error::Failed("the server does not turn ssl on; check that the image has it".into()));
            }
            self.access = Some((access.revision.clone(), self.try_rules(&access.hba).await?));
        }
        self.end_unwanted_sessions().await?;
        let bad_rule = self.access.as_ref().and_then(|(_, bad_rule)| bad_rule.clone());
        if !leading || !matches!(self.role, ServerRole::Leading { .. }) {
            self.users = None;
            return Ok(Progress::InForce(bad_rule.into_iter().collect()));
        }
        let inputs = &self.context.inputs;
        let users = self
            .users
            .get_or_insert_with(|| ConvergeTask::new(Users::new(&inputs.accounts, &inputs.settings.database)));
        Ok(match users.poll(&access).await? {
            Progress::InForce(failures) => Progress::InForce(bad_rule.into_iter().chain(failures).collect()),
            other => other,
        })
    }

    /// Loads the rules, or returns the server's first objection. `pg_hba_file_rules` parses the file without a reload.
    async fn try_rules(&mut self, rules: &[String]) -> Result<Option<String>> {
        let draft = Hba { rules: Some(rules), ..self.hba() };
        let ours = draft.head().lines().count();
        write_run_file("pg_hba.conf", &draft.render())?;
        let first_fault = format!(
            "SELECT line_number - {ours} - 1, fault FROM pg_hba_file_rules, coalesce(error, CASE
                WHEN type IS NULL THEN 'it cannot be read'
                WHEN current_setting('server_version_num')::int < 160000 AND '/' IN (SELECT left(unnest(database || user_name), 1))
                    THEN 'regular expressions need PostgreSQL 16; list the names' END) fault
             WHERE line_number > {ours} AND fault IS NOT NULL ORDER BY 1"
        );
        let meanwhile =
            if self.rules.is_some() { "the rules from before stay in force" } else { "no client is admitted" };
        let fault = match &self.upkeep().await?.row(&first_fault).await?[..] {
            [index, error] => Some(format!("hba[{index}]: {error}; {meanwhile}")),
            _ => None,
        };
        if fault.is_none() {
            self.context.volume.note(ACCEPTED_RULES, protocol::json(&rules).to_string()).await?;
        }
        self.reload_and_wait().await.map(|()| fault)
    }

    /// A reload leaves sessions alone: plain ones, a removed user's, and those in a database that was taken away.
    async fn end_unwanted_sessions(&mut self) -> Result {
        let inputs = &self.context.inputs;
        let mut unwanted = vec![format!("(NOT rolcanlogin AND shobj_description(usesysid, 'pg_authid') = {REMOVED})")];
        if !inputs.access.stage.accepts_plain_clients() {
            unwanted.push("NOT ssl".into());
        }
        for user in &inputs.access.users {
            let own: Vec<String> =
                hba::databases_of(user, &inputs.settings.database).into_iter().map(escape_literal).collect();
            unwanted.push(format!(
                "(usename = {} AND datname NOT IN ({}))",
                escape_literal(&user.name),
                own.join(", ")
            ));
        }
        let sql = format!(
            "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity JOIN pg_stat_ssl USING (pid) JOIN pg_roles r ON r.oid = usesysid
             WHERE client_addr IS NOT NULL AND ({})",
            unwanted.join(" OR ")
        );
        self.upkeep().await?.row(&sql).await.map(drop)
    }
}
