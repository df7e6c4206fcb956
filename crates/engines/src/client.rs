//! Starts the engine's own client in a tablet's pod. The password comes from the pod's files, never a command line.

use std::os::unix::process::CommandExt;
use std::process::Command;

use agent::driver::is_on_path;
use agent::inputs::{Account, Inputs};
use agent::tls::Files;
use agent::{During, Error, Result};
use api::engine::tls::VALKEY_PORT;
use protocol::pod_layout::{ENGINE_DIRECTORY, RUN_DIRECTORY};

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    user: Option<String>,
    #[arg(long, conflicts_with = "user")]
    admin: bool,
    /// Go through this pooler or router, and not the tablet's own socket
    #[arg(long)]
    pooler: Option<String>,
    #[arg(last = true)]
    arguments: Vec<String>,
}

/// Returns only on a failure.
pub fn run(options: &Options) -> Result {
    let inputs = Inputs::read()?;
    let (Account { username, password }, database) = login(options, &inputs)?;
    let mut client;
    match (inputs.settings.engine.as_str(), &inputs.settings.definition) {
        ("postgres", _) => {
            client = Command::new("psql");
            client.env("PGHOST", RUN_DIRECTORY).env("PGUSER", username).env("PGDATABASE", database);
            if let Some(pooler) = &options.pooler {
                client.env("PGHOST", pooler).env("PGPASSWORD", password);
            }
            // The image's home directory may be missing, or be the volume.
            client.env("PSQL_HISTORY", format!("{RUN_DIRECTORY}/psql-history"));
        }
        ("valkey", _) => {
            client = Command::new(if is_on_path("valkey-cli") { "valkey-cli" } else { "redis-cli" });
            let (authorities, port) = (Files::paths().authorities, VALKEY_PORT.to_string());
            match &options.pooler {
                None => client.args(["-s", &format!("{RUN_DIRECTORY}/valkey.sock")]),
                Some(router) if inputs.access.stage.accepts_plain_clients() => client.args(["-h", router]),
                Some(router) => client.args(["-h", router, "-p", &port, "--tls", "--cacert", &authorities]),
            };
            client.args(["--user", &username]).env("REDISCLI_AUTH", password);
        }
        ("etcd", _) if options.arguments.is_empty() => {
            return Err(Error::Failed(
                "etcdctl has no prompt; give it a command after --, such as: -- get --prefix /".into(),
            ));
        }
        ("etcd", _) => {
            client = Command::new("etcdctl");
            client.env("ETCDCTL_USER", username).env("ETCDCTL_PASSWORD", password).env("ETCDCTL_DIAL_TIMEOUT", "20s");
        }
        (engine, definition) => {
            let words =
                definition.as_ref().and_then(|definition| definition.commands.client.as_ref()?.run.split_first());
            let (program, arguments) =
                words.ok_or_else(|| Error::Failed(format!("Engine {engine} has no commands.client; add that")))?;
            client = Command::new(program);
            client.args(arguments).current_dir(ENGINE_DIRECTORY).env("SHARDWRIGHT_FILES", ENGINE_DIRECTORY);
            client.env("SHARDWRIGHT_USERNAME", username).env("SHARDWRIGHT_PASSWORD", password);
            client.env("SHARDWRIGHT_DATABASE", database);
        }
    }
    Err(client.args(&options.arguments).exec()).during(&format!("starting {}", client.get_program().display()))
}

/// The account, and the database that it starts in.
fn login(options: &Options, inputs: &Inputs) -> Result<(Account, String)> {
    let (accounts, database) = (&inputs.accounts, &inputs.settings.database);
    let wanted =
        options.user.as_ref().unwrap_or(if options.admin { &accounts.admin.username } else { &accounts.app.username });
    let own = [&accounts.app, &accounts.admin].map(|account| (account.clone(), database.clone()));
    let named = inputs.access.users.iter().map(|user| {
        let account = Account { username: user.name.clone(), password: user.password.clone() };
        (account, user.databases.first().unwrap_or(database).clone())
    });
    let all: Vec<(Account, String)> = own.into_iter().chain(named).collect();
    all.iter().find(|(account, _)| account.username == *wanted).cloned().ok_or_else(|| {
        let names: Vec<&str> = all.iter().map(|(account, _)| account.username.as_str()).collect();
        Error::Failed(format!("--user: there is no user {wanted}; choose from {}", names.join(", ")))
    })
}
