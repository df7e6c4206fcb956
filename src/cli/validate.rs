//! `shardwright validate`.

use std::{io::Write, path::PathBuf};

use serde_json::Value;

use super::{Result, manifests, schema};
use crate::{
    api::{
        self,
        cluster::ClusterSpec,
        crds,
        engine::find_built_in,
        keys,
        object::{Kind, text},
        scheduler::SchedulerSpec,
        shard::ShardSpec,
        validate::{Invalid, Path, parse},
    },
    plan,
};

#[derive(clap::Args)]
pub struct Options {
    /// A YAML or JSON file, or - for standard input; other kinds in it are passed over
    #[arg(short = 'f', long = "filename", required = true)]
    files: Vec<PathBuf>,
}

pub fn run(options: &Options) -> Result {
    let (mut checked, mut invalid) = (0, 0);
    for file in &options.files {
        let ours = |document: &Value| text(&document["apiVersion"]).starts_with(keys::PREFIX);
        for mut document in manifests::read(file)?.into_iter().filter(ours) {
            let name = format!("{}/{}", text(&document["kind"]), text(&document["metadata"]["name"]));
            checked += 1;
            match check(&mut document) {
                Ok(note) => writeln!(std::io::stdout(), "{name} is valid{note}")?,
                Err(error) => {
                    invalid += 1;
                    eprintln!("{}: {name}: {error}", file.display());
                }
            }
        }
    }
    match (checked, invalid) {
        (0, _) => Err("found nothing with apiVersion shardwright.io/v1alpha1".into()),
        (_, 0) => Ok(()),
        _ => Err(format!("{invalid} of {checked} resources are invalid").into()),
    }
}

/// Returns what else there is to say of a valid resource.
fn check(document: &mut Value) -> std::result::Result<String, Invalid> {
    let all = crds::all();
    let crd = all.iter().find(|crd| crd["spec"]["names"]["kind"] == document["kind"]);
    let kinds: Vec<&str> = all.iter().map(|crd| text(&crd["spec"]["names"]["kind"])).collect();
    let (crd, kind) = crd
        .zip(Kind::named(text(&document["kind"])))
        .ok_or_else(|| Path::root("kind").invalid(format!("choose from {}", kinds.join(", "))))?;
    Path::root("apiVersion")
        .require(document["apiVersion"] == kind.api_version(), format!("use {}", kind.api_version()))?;
    let (path, schema) = (Path::spec(), &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]);
    for (field, _) in api::object::entries(document) {
        Path::root(field).require(
            ["apiVersion", "kind", "metadata", "spec", "status"].contains(&field.as_str()),
            "unknown field; check its indentation",
        )?;
    }
    if schema.get("x-kubernetes-validations").is_some() {
        let name = serde_json::json!({"type": "string", "pattern": crds::NAME_PATTERN});
        schema::check(&mut document["metadata"]["name"].clone(), &name, &Path::root("metadata.name"))?;
    }
    let spec = &mut document["spec"];
    schema::check(spec, &schema["properties"]["spec"], &path)?;
    match kind {
        Kind::Cluster => {
            let spec: ClusterSpec = parse(spec, &path)?;
            let parts = spec.validate(&mut find_built_in)?;
            return Ok(format!(", revision {}", plan::cluster::revision(&spec, &parts)));
        }
        Kind::Shard => {
            let spec: ShardSpec = parse(spec, &path)?;
            spec.validate(&find_built_in(&spec.tablets.engine, &path.field("engine"))?)?;
        }
        Kind::Scheduler => drop(parse::<SchedulerSpec>(spec, &path)?.validate()?),
        _ => {}
    }
    Ok(String::new())
}
