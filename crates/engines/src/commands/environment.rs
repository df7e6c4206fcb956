//! What a command finds when it starts: its variables, and the files in its working directory.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use agent::driver::Context;
use agent::inputs::Inputs;
use agent::tls::Files;
use agent::volume::{Volume, write_atomically};
use agent::{During, Error, Options, Result};
use api::engine::{self, EngineSpec, files};
use api::entries;
use protocol::pod_layout::{ENGINE_DIRECTORY, INIT_SCRIPTS_DIRECTORY};
use serde_json::{Value, json};

/// Extra environment variables for one command.
pub type Extra<'a> = &'a [(&'a str, String)];

fn values(context: &Context, engine: &EngineSpec) -> Value {
    values_of(&context.tablet, &context.volume, &context.inputs, engine)
}

/// Templates have these under the same names; commands have them in upper case, after `SHARDWRIGHT_`.
pub fn values_of(tablet: &Options, volume: &Volume, inputs: &Inputs, engine: &EngineSpec) -> Value {
    let accounts = &inputs.accounts;
    let (stage, files) = (inputs.access.stage, Files::paths());
    let while_on = |path: String| if stage.accepts_tls() { path } else { String::new() };
    json!({
        "tls_cert": while_on(files.certificate),
        "tls_key": while_on(files.key),
        "tls_ca": while_on(files.authorities),
        "tls_name": tablet.tls_name(),
        "tls_peers": stage.dials_tls(),
        "tls_required": !stage.accepts_plain_clients(),
        "pod_name": tablet.name,
        "pod_ip": tablet.address,
        "fqdn": tablet.host(&tablet.name),
        "shard": tablet.shard,
        "namespace": tablet.namespace,
        "port": engine.port(),
        "peer_port": engine.peer_port.unwrap_or(0),
        "data": volume.data(),
        "files": ENGINE_DIRECTORY,
        "init_scripts": INIT_SCRIPTS_DIRECTORY,
        "database": inputs.settings.database,
        "username": accounts.app.username,
        "password": accounts.app.password,
        "admin_username": accounts.admin.username,
        "admin_password": accounts.admin.password,
    })
}

pub fn command(context: &Context, engine: &EngineSpec, declared: &engine::Command, extra: Extra) -> Command {
    command_with(&values(context, engine), declared, extra)
}

pub fn command_with(values: &Value, declared: &engine::Command, extra: Extra) -> Command {
    let mut words = declared.run.iter();
    let mut command = Command::new(words.next().map_or("", String::as_str));
    command.args(words).current_dir(ENGINE_DIRECTORY);
    for (name, value) in entries(values) {
        let value = value.as_str().map_or_else(|| value.to_string(), Into::into);
        command.env(format!("SHARDWRIGHT_{}", name.to_uppercase()), value);
    }
    command.envs(extra.iter().map(|(name, value)| (format!("SHARDWRIGHT_{name}"), value)));
    command
}

pub fn write_files(context: &Context, engine: &EngineSpec) -> Result {
    Files::write(&context.inputs.access)?;
    write_files_to(ENGINE_DIRECTORY.as_ref(), context, engine, &context.inputs.settings.config)
}

/// Writes all of the files, or none if a template fails.
pub fn write_files_to(
    directory: &Path,
    context: &Context,
    engine: &EngineSpec,
    config: &BTreeMap<String, String>,
) -> Result {
    let mut values = values(context, engine);
    values["config"] = json!(config);
    let rendered = engine.files.iter().map(|(name, source)| Ok((name, files::render(name, source, &values)?, 0o600)));
    let scripts = engine.scripts.iter().map(|(name, script)| Ok((name, script.clone(), 0o700)));
    let all = rendered.chain(scripts).collect::<std::result::Result<Vec<_>, String>>().map_err(Error::Failed)?;
    fs::create_dir_all(directory).during("making the working directory")?;
    all.into_iter().try_for_each(|(name, content, mode)| {
        let path = directory.join(name);
        let written = write_atomically(&path, &content, false);
        written.and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(mode))).during(name)
    })
}
