//! `shardwright validate`.

use std::sync::LazyLock;

use api::backup::requests::{BackupSpec, RestoreSpec};
use api::cluster::ClusterSpec;
use api::engine::{self, EngineSpec};
use api::scheduler::SchedulerSpec;
use api::shard::ShardSpec;
use api::workload::{MAX_DATA, WorkloadSpec};
use api::{Invalid, Kind, Path, crds, entries, keys, parse, text};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use planner::plan;
use serde::Serialize;
use serde_json::{Value, json};

use super::output::{Format, print};
use super::{Result, manifests, schema};

const ANY_NAME: &str = "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    files: manifests::Files,
    /// Print data instead
    #[arg(short, long)]
    output: Option<Format>,
}

#[derive(Serialize)]
struct Verdict {
    file: String,
    resource: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    revision: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    warnings: Vec<String>,
}

pub fn run(options: &Options) -> Result {
    let (mut documents, mut verdicts) = (Vec::new(), Vec::new());
    for file in options.files.expand()? {
        for mut document in manifests::read(&file)?.into_iter().filter(is_ours) {
            let kind = check_schema(&mut document);
            documents.push((file.display().to_string(), document, kind));
        }
    }
    for (file, document, kind) in &documents {
        let engine = |name: &str| {
            let is_it = |other: &&Value| other["kind"] == Kind::Engine.name() && other["metadata"]["name"] == name;
            let named = documents.iter().map(|(_, other, _)| other).filter(is_it);
            Some(
                &named.max_by_key(|other| other["metadata"]["namespace"] == document["metadata"]["namespace"])?["spec"],
            )
        };
        let result = kind.clone().and_then(|kind| check_spec(kind, document, engine));
        let resource = format!("{}/{}", text(&document["kind"]), text(&document["metadata"]["name"]));
        let error = result.as_ref().err().map(ToString::to_string);
        let warnings = doubts(document).iter().map(ToString::to_string).collect();
        verdicts.push(Verdict { file: file.clone(), resource, revision: result.unwrap_or_default(), error, warnings });
    }
    match options.output {
        Some(format) => print(&format.render(&json!({"items": verdicts}))?)?,
        None => verdicts.iter().try_for_each(show)?,
    }
    match (verdicts.len(), verdicts.iter().filter(|verdict| verdict.error.is_some()).count()) {
        (0, _) => Err("found nothing with apiVersion shardwright.io/v1alpha1".into()),
        (_, 0) => Ok(()),
        (checked, invalid) => Err(format!("{invalid} of {checked} resources are invalid").into()),
    }
}

fn doubts(document: &Value) -> Vec<Invalid> {
    let (spec, path) = (&document["spec"], Path::spec());
    let doubts = match Kind::named(text(&document["kind"])) {
        Some(Kind::Cluster) => parse(spec, &path).map(|spec: ClusterSpec| spec.doubts()),
        Some(Kind::Shard) => parse(spec, &path).map(|spec: ShardSpec| spec.tablets.doubts(&path)),
        _ => Ok(Vec::new()),
    };
    doubts.unwrap_or_default()
}

fn show(Verdict { file, resource, revision, error, warnings }: &Verdict) -> Result {
    for warning in warnings {
        eprintln!("warning: {file}: {resource}: {warning}");
    }
    if let Some(error) = error {
        eprintln!("{file}: {resource}: {error}");
        return Ok(());
    }
    print(&format!(
        "{resource} is valid{}\n",
        revision.as_ref().map(|revision| format!(", revision {revision}")).unwrap_or_default()
    ))
}

/// One of our kinds that lacks an `apiVersion` counts, so that a misspelling does not hide it.
pub fn is_ours(document: &Value) -> bool {
    match document["apiVersion"].as_str() {
        Some(version) => version.starts_with(keys::PREFIX),
        None => Kind::named(text(&document["kind"])).is_some_and(Kind::is_ours),
    }
}

/// What the API server would check of one of our resources.
pub fn check_schema(document: &mut Value) -> std::result::Result<Kind, Invalid> {
    static CRDS: LazyLock<Vec<Value>> = LazyLock::new(crds::all);
    let all = &*CRDS;
    let crd = all.iter().find(|crd| crd["spec"]["names"]["kind"] == document["kind"]);
    let kinds: Vec<&str> = all.iter().map(|crd| text(&crd["spec"]["names"]["kind"])).collect();
    let (crd, kind) = crd
        .zip(Kind::named(text(&document["kind"])))
        .ok_or_else(|| Path::root("kind").invalid(format!("choose from {}", kinds.join(", "))))?;
    Path::root("apiVersion")
        .require(document["apiVersion"] == kind.api_version(), format!("use {}", kind.api_version()))?;
    let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    for (field, _) in entries(document) {
        let known = ["apiVersion", "kind", "metadata", "spec", "status"].contains(&field.as_str());
        Path::root(field).require(known, "unknown field; check its indentation")?;
    }
    let (name, path) = (&document["metadata"]["name"], Path::root("metadata.name"));
    path.require(name.is_string() || document["metadata"]["generateName"].is_string(), "is required, as text; add it")?;
    let names_services = matches!(kind, Kind::Cluster | Kind::Shard | Kind::Scheduler);
    let pattern = if names_services { crds::NAME_PATTERN } else { ANY_NAME };
    if !name.is_null() {
        schema::check(&mut name.clone(), &json!({"type": "string", "pattern": pattern, "maxLength": 253}), &path)?;
    }
    parse::<ObjectMeta>(&document["metadata"], &Path::root("metadata"))?;
    path.require(kind != Kind::Engine || engine::find_built_in(text(name), &path).is_err(), crds::BUILT_IN)?;
    schema::check(&mut document["spec"], &schema["properties"]["spec"], &Path::spec()).map(|()| kind)
}

/// What the operator would check. Returns a Cluster's revision.
fn check_spec<'a>(
    kind: Kind,
    document: &Value,
    engines: impl Fn(&str) -> Option<&'a Value>,
) -> std::result::Result<Option<String>, Invalid> {
    let (spec, path) = (&document["spec"], Path::spec());
    let mut find = |name: &str, path: &Path| engine::find(name, path, || engines(name));
    match kind {
        Kind::Cluster => {
            let spec: ClusterSpec = parse(spec, &path)?;
            return Ok(Some(plan::cluster::revision(&spec, &spec.validate(&mut find)?)));
        }
        Kind::Shard => {
            let spec: ShardSpec = parse(spec, &path)?;
            let defined = spec.engine_definition.is_some();
            spec.validate(&if defined { spec.engine() } else { find(&spec.tablets.engine, &path.field("engine")) }?)?;
        }
        Kind::Scheduler => drop(parse::<SchedulerSpec>(spec, &path)?.validate()?),
        Kind::Workload => parse::<WorkloadSpec>(spec, &path)?.check_data(MAX_DATA)?,
        Kind::Engine => parse::<EngineSpec>(spec, &path)?.validate()?,
        Kind::Backup => parse::<BackupSpec>(spec, &path)?.validate()?,
        Kind::Restore => parse::<RestoreSpec>(spec, &path)?.validate()?,
        _ => {}
    }
    Ok(None)
}
