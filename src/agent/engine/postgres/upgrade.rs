//! Converts a tablet's copy of the data to the image's major version, with `pg_upgrade`.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tokio::{io::AsyncReadExt, time::Instant};

use super::{
    Postgres, RULES,
    access::ACCEPTED_RULES,
    config::{self, ServerRole},
    sql::Session,
};
use crate::{
    agent::{
        During, Error, Result,
        engine::{Driver, write_run_file},
        inputs::Account,
        volume::{Volume, remove},
    },
    api::pod_layout::{OLD_PROGRAMS, RUN_DIRECTORY},
};

/// On the volume: the new data, until it is whole.
const DRAFT: &str = "upgraded";
/// Those of the user's settings without which a schema may not load. The others may suit only one of the versions.
const NEEDED_SETTINGS: [&str; 4] =
    ["shared_preload_libraries", "dynamic_library_path", "max_locks_per_transaction", "max_prepared_transactions"];

/// What the new data has to have in common with the old, as flags of `initdb`.
const LAYOUT: &str =
    "SELECT json_build_array('--encoding=' || pg_encoding_to_char(encoding), '--lc-collate=' || datcollate,
    '--lc-ctype=' || datctype, '--wal-segsize=' || pg_size_bytes(current_setting('wal_segment_size')) / 1048576)
    FROM pg_database WHERE datname = 'template0'";
const OUTDATED: &str =
    "SELECT coalesce(json_agg(name), '[]') FROM pg_available_extensions WHERE installed_version <> default_version";

fn old_programs(volume: &Volume) -> Option<PathBuf> {
    let major = volume.read("data/PG_VERSION").ok()??;
    Some(PathBuf::from(format!("{OLD_PROGRAMS}{}", major.trim()))).filter(|directory| directory.exists())
}

/// A program of the version that the data belongs to.
pub fn program(volume: &Volume, name: &str) -> Command {
    Command::new(old_programs(volume).unwrap_or_default().join(name))
}

pub async fn analyze(admin: &Account) -> Result {
    for (name, session) in Session::open_each_database(admin).await? {
        session.row("SET lock_timeout = 0; ANALYZE").await.during(&name)?;
    }
    Ok(())
}

impl Postgres {
    pub(super) async fn convert(&mut self, major: u32) -> Result {
        let (began, version) = (Instant::now(), self.context.own_version(&RULES).await?);
        if version[0] != major {
            return Err(Error(format!(
                "majorVersion is {major}, and the image has PostgreSQL {}; correct one",
                version[0]
            )));
        }
        let old = old_programs(&self.context.volume)
            .ok_or_else(|| Error("the old image has other programs than the data's".into()))?;
        let draft = self.context.volume.root().join(DRAFT);
        remove(&draft).during("removing an earlier attempt")?;

        // `pg_upgrade` wants data that was last shut down as a leader's.
        self.stop().await?;
        self.launch(ServerRole::Private).await?;
        let mut layout: Vec<String> = self.session().await?.json(LAYOUT).await?;
        if self.session().await?.row("SHOW data_checksums").await? == ["on"] {
            layout.push("--data-checksums".into());
        } else if major >= 18 {
            layout.push("--no-data-checksums".into());
        }
        self.stop().await?;

        let mut initdb = Command::new("initdb");
        initdb.args(["--auth=reject", "--no-instructions", "--no-sync", "--locale=C.UTF-8"]).args(layout);
        initdb.arg("--username").arg(&self.context.inputs.accounts.admin.username).arg("--pgdata").arg(&draft);
        self.context.processes.run(&mut initdb, false).await?;
        self.run_pg_upgrade(&old, &draft).await?;
        self.replace_data_with(&draft).await?;
        self.context.note_version(version).await?;
        self.configured.clear();

        self.launch(ServerRole::Private).await.during("the new version does not start")?;
        let mut outdated = BTreeSet::new();
        for (_, session) in Session::open_each_database(&self.context.inputs.accounts.admin).await? {
            outdated.extend(session.json::<Vec<String>>(OUTDATED).await?);
        }
        self.stop().await?;
        self.context.findings = format!("converting took {:.0} s", began.elapsed().as_secs_f64().ceil());
        if !outdated.is_empty() {
            let names = Vec::from_iter(outdated).join(", ");
            self.context.findings += &format!(", and ALTER EXTENSION ... UPDATE has newer versions of {names}");
        }
        Ok(())
    }

    async fn run_pg_upgrade(&self, old: &Path, draft: &Path) -> Result {
        let mut settings = format!("hba_file = '{RUN_DIRECTORY}/pg_hba.conf'\nmax_logical_replication_workers = 0\n");
        for (name, value) in &self.context.inputs.settings.config {
            if NEEDED_SETTINGS.contains(&name.to_lowercase().as_str()) {
                settings += &format!("{name} = {}\n", config::quote(value));
            }
        }
        let options = format!("-c config_file={}", write_run_file("upgrade.conf", &settings)?.display());
        let mut upgrade = Command::new("pg_upgrade");
        upgrade.args(["--link", "--jobs=2", "--old-options", &options, "--new-options", &options]);
        // A hard link cannot lead from one mount of the volume to another.
        upgrade.arg("--old-datadir").arg(self.context.volume.root().join("data")).arg("--new-datadir").arg(draft);
        upgrade.arg("--old-bindir").arg(old).arg("--username").arg(&self.context.inputs.accounts.admin.username);

        let (upgrade, mut output) = self.context.processes.spawn_source(upgrade.current_dir(RUN_DIRECTORY))?;
        let (_guard, mut printed) = (upgrade.kill_on_drop(), Vec::new());
        output.read_to_end(&mut printed).await.during("reading what pg_upgrade says")?;
        let Err(failure) = upgrade.success().await else { return Ok(()) };
        let printed = String::from_utf8_lossy(&printed);
        tracing::warn!("pg_upgrade says: {printed}");
        Err(explain(&printed, |path| fs::read_to_string(path).ok())
            .map_or(failure, |why| Error(format!("pg_upgrade: {why}"))))
    }

    async fn replace_data_with(&self, draft: &Path) -> Result {
        let volume = &self.context.volume;
        let rules = volume.read(ACCEPTED_RULES)?;
        volume.replace_data_with(draft.into()).await?;
        match rules {
            Some(rules) => volume.write(ACCEPTED_RULES, rules).await,
            None => Ok(()),
        }
    }
}

/// What `pg_upgrade` printed after its last success, with the gist of the file that it refers to, since that goes with
/// the pod.
fn explain(printed: &str, read: impl Fn(&str) -> Option<String>) -> Option<String> {
    let lines: Vec<&str> =
        printed.lines().map(str::trim).filter(|line| !line.is_empty() && *line != "Failure, exiting").collect();
    let last_success = lines.iter().rposition(|line| line.ends_with(" ok")).map_or(0, |index| index + 1);
    let gist = |word: &str| {
        let path = word.trim_matches('"');
        let text = read(Some(path).filter(|path| path.contains("pg_upgrade_output.d"))?)?;
        let is_log = path.ends_with(".log");
        let telling = text.lines().filter(|line| !is_log || line.contains("ERROR") || line.contains("FATAL"));
        Some(format!("[{}]", telling.map(str::trim).take(6).collect::<Vec<_>>().join("; ")))
    };
    let words = lines.get(last_success..)?.iter().flat_map(|line| line.split_whitespace());
    let words: Vec<String> = words.map(|word| gist(word).unwrap_or_else(|| word.into())).collect();
    Some(words.join(" ").chars().take(900).collect()).filter(|text: &String| !text.is_empty())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_failure_is_told_with_the_file_that_it_points_to() {
        let printed = "Checking cluster versions   ok\nChecking for reg* types   fatal\n\nDrop these columns:\n    \
                       /v/pg_upgrade_output.d/1/reg.txt\nFailure, exiting\n";
        let why = super::explain(printed, |_| Some("In database: app\n  public.t.c\n".into()));
        assert_eq!(why.unwrap(), "Checking for reg* types fatal Drop these columns: [In database: app; public.t.c]");
    }
}
