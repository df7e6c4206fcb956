//! Keeps versions that are not supported, or that would harm the data, from starting.

use std::process::Command;

use api::engine::release::Release;

use super::Context;
use crate::{Error, Result};

/// On the volume: the engine version whose format the data has.
pub const FILE: &str = "engine-version";

/// Major and minor.
pub type Version = [u32; 2];

pub struct Rules {
    pub program: &'static str,
    pub oldest: Version,
    /// Whether data of the first version may be opened by the second.
    pub can_open: fn(Version, Version) -> bool,
}

impl Rules {
    fn admit(&self, own: Version, written: Option<Version>) -> Result {
        let (program, spell) = (self.program, |[major, minor]: Version| format!("{major}.{minor}"));
        match written {
            Some(written) if written != own && !(self.can_open)(written, own) => Err(Error::Failed(format!(
                "{program} {} cannot open data written by {}; set the image back",
                spell(own),
                spell(written)
            ))),
            _ if own < self.oldest => Err(Error::Failed(format!(
                "{program} {} is not supported; set the image to {} or later",
                spell(own),
                spell(self.oldest)
            ))),
            _ => Ok(()),
        }
    }
}

impl Context {
    pub async fn guard_version(&mut self, rules: &Rules) -> Result<Version> {
        // The image cannot change under a running agent.
        if let Some(own) = self.version {
            return Ok(own);
        }
        let own = self.own_version(rules).await?;
        let noted = if self.volume.has_data() { self.volume.read(FILE)?.unwrap_or_default() } else { String::new() };
        if let Some((old, new)) = Release::parse(&noted).zip(self.release.as_ref())
            && let Some(why) = old.refusal_of(new, &self.inputs.settings.config)
        {
            return Err(Error::Failed(why));
        }
        let written = parse(&noted);
        rules.admit(own, written)?;
        if written.is_none() {
            self.note_version(own).await?;
        }
        Ok(*self.version.insert(own))
    }

    pub async fn own_version(&mut self, rules: &Rules) -> Result<Version> {
        let output = self.processes.run(Command::new(rules.program).arg("--version"), false).await?;
        self.release = Release::parse(&output);
        parse(&output).ok_or_else(|| Error::Failed(format!("{} --version printed no version", rules.program)))
    }

    /// Call this only once the data has that version: noting a version that fails to start would block a rollback.
    pub async fn note_version(&self, [major, minor]: Version) -> Result {
        let text = self.release.as_ref().map_or_else(|| format!("{major}.{minor}"), Release::to_string);
        self.volume.note(FILE, text).await
    }
}

/// The first `major.minor` in a text.
pub fn parse(text: &str) -> Option<Version> {
    text.split(|c: char| !c.is_ascii_digit() && c != '.').find_map(|word| {
        let mut numbers = word.split('.').map(str::parse);
        Some([numbers.next()?.ok()?, numbers.next()?.ok()?])
    })
}
