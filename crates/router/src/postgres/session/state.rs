//! Makes a session's settings follow it from one connection to the next, and finds what ties it to one.
//!
//! The servers are asked after each transaction that may have changed either, so a rollback is never mistaken.

use std::sync::Arc;

use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::Session;
use super::connections::Held;
use crate::postgres::error::{Error, Result};
use crate::postgres::plan::KEY_SETTING;
use crate::postgres::server::{Audience, Server, Settings};
use crate::postgres::wire::{Arguments, reply};

/// Setting these may take away the right to set others.
const SET_LAST: [&str; 2] = ["session_authorization", "role"];

/// `before`, with the present values of `names`.
pub async fn read_settings(server: &mut Server, before: &Settings, names: Vec<&str>) -> Result<Settings> {
    let mut settings = before.clone();
    // Unlike a query, `SHOW` takes no snapshot. It fails for a setting of the user's own that has never been set.
    let (built_in, own): (Vec<&str>, Vec<&str>) =
        names.into_iter().partition(|name| !name.contains('.') || *name == KEY_SETTING);
    let show = built_in.iter().map(|name| format!("SHOW {}", escape_identifier(name)));
    for sql in
        show.chain(own.iter().map(|name| format!("SELECT pg_catalog.current_setting({}, true)", escape_literal(name))))
    {
        server.open(sql.as_bytes(), &[], &Arguments::default());
        server.start(Audience::Router);
    }
    server.end();
    for (name, value) in built_in.into_iter().chain(own).zip(server.outcome().await?.column()?) {
        Arc::make_mut(&mut settings).extend(value.map(|value| (name.into(), String::from_utf8_lossy(value).into())));
    }
    Ok(settings)
}

impl Held {
    /// Returns whether its settings have changed.
    async fn read_back(&mut self) -> Result<bool> {
        let (before, changed) = (self.lease.settings.clone(), std::mem::take(&mut self.changed_settings));
        let names: Vec<&str> = before.keys().chain(&changed).map(String::as_str).collect();
        if !names.is_empty() {
            self.lease.settings = read_settings(&mut self.lease, &before, names).await?;
        }
        if std::mem::take(&mut self.may_pin) {
            let pins = self.lease.query(include_str!("../sql/pins.sql"), &[]).await?;
            (self.pin.has_temporary_objects, self.pin.has_other_objects) = pins.json()?;
        }
        Ok(self.lease.settings != before)
    }
}

impl Session {
    pub(super) async fn read_state_back(&mut self) -> Result {
        for held in self.held.iter_mut().filter(|held| held.may_pin || !held.changed_settings.is_empty()) {
            match held.read_back().await {
                Ok(true) => self.settings = held.lease.settings.clone(),
                Ok(false) => {}
                // The session's role may not read a setting, or its timeout was too short.
                Err(Error::Statement(_)) => held.pin.is_for_good = true,
                Err(error) => return Err(error),
            }
        }
        self.planning.reset();
        Ok(())
    }

    pub(super) async fn apply_settings(&mut self, place: usize) -> Result {
        let Held { lease, pin, .. } = &mut self.held[place];
        let mut settings = Vec::from_iter(self.settings.iter());
        settings.sort_by_key(|(name, _)| SET_LAST.iter().position(|last| last == name));
        let set = |(name, value): (&String, &String)| {
            format!("SELECT pg_catalog.set_config({}, {}, false);", escape_literal(name), escape_literal(value))
        };
        // A connection that is the session's for good may have settings that the router does not know.
        let reset = if pin.is_for_good && lease.settings.keys().all(|it| self.settings.contains_key(it)) {
            ""
        } else {
            "RESET SESSION AUTHORIZATION; RESET ROLE; RESET ALL;"
        };
        match lease.script(&settings.into_iter().map(set).fold(reset.to_owned(), |all, next| all + &next)).await {
            // No statement can run as the session any more, as when its role has been dropped.
            Err(Error::Statement(error)) => return Err(Error::Fatal(error)),
            applied => applied?,
        };
        lease.settings = self.settings.clone();
        // The client knows its own settings.
        lease.asides.retain(|message| message.tag() != reply::PARAMETER_STATUS);
        Ok(())
    }
}
