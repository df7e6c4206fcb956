//! TLS and named users. Neither is replicated, so every tablet applies them.

use agent::driver::access::{Failures, Progress, note};
use agent::{Result, tls};
use protocol::access::{Access, Login};

use super::{PORT, Valkey, config};

impl Valkey {
    pub(super) async fn bring_access_in_line(&mut self) -> Result<Progress> {
        let access = self.context.inputs.access.clone();
        if (self.access.stage, &self.access.certificates) != (access.stage, &access.certificates) {
            self.set_tls(&access).await?;
        }
        self.access = access.clone();

        let removed = self.users.keys().filter(|name| access.users.iter().all(|user| user.name != **name));
        for name in removed.cloned().collect::<Vec<_>>() {
            // This ends its sessions too. The name may have become the application's.
            if name != self.accounts.app.username {
                self.command(&["ACL", "DELUSER", &name]).await?;
            }
            self.users.remove(&name);
        }
        let mut failures = Failures::new();
        let listed = if access.users.is_empty() { Vec::new() } else { self.listed_users().await? };
        for user in &access.users {
            let is_as_set = self.users.get(&user.name).is_some_and(|(set, line)| set == user && listed.contains(line));
            if !is_as_set {
                note(&mut failures, "user", &user.name, self.set_user(user).await);
            }
        }
        Ok(Progress::InForce(failures))
    }

    async fn listed_users(&mut self) -> Result<Vec<String>> {
        self.query(&["ACL", "LIST"]).await
    }

    async fn set_user(&mut self, user: &Login) -> Result {
        let rules = config::rules(user);
        let words = ["ACL", "SETUSER", &user.name, "reset"].into_iter().chain(rules.iter().map(String::as_str));
        self.command(&words.collect::<Vec<_>>()).await?;
        let start = format!("user {} ", user.name);
        let line = self.listed_users().await?.into_iter().find(|line| line.starts_with(&start));
        self.users.insert(user.name.clone(), (user.clone(), line.unwrap_or_default()));
        Ok(())
    }

    async fn set_tls(&mut self, access: &Access) -> Result {
        tls::Files::write(access)?;
        let mut settings = config::listening(access.stage);
        if !access.stage.accepts_tls() {
            settings.push(("tls-port", "0".into()));
        }
        // Setting the file names reloads the files, and one command applies all settings or none.
        let pairs = settings.iter().flat_map(|(name, value)| [*name, value.as_str()]);
        self.command(&["CONFIG", "SET"].into_iter().chain(pairs).collect::<Vec<_>>()).await?;
        if let Some(leader) = self.leader.clone() {
            self.command(&["REPLICAOF", &leader, &config::peer_port(access.stage)]).await?;
        }
        if !access.stage.accepts_plain_clients() {
            let own = &self.context.tablet.address;
            let plain = if own.contains(':') { format!("[{own}]:{PORT}") } else { format!("{own}:{PORT}") };
            self.command(&["CLIENT", "KILL", "LADDR", &plain]).await?;
        }
        Ok(())
    }
}
