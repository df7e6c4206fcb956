//! Where a container's variables, files and resources come from.

use std::collections::BTreeMap;

use api::parts::{Resources, Storage, Variable};
use k8s_openapi::api::core::v1::{
    DownwardAPIVolumeFile, DownwardAPIVolumeSource, EmptyDirVolumeSource, EnvVar, EnvVarSource, KeyToPath,
    ObjectFieldSelector, ProjectedVolumeSource, ResourceRequirements, SecretKeySelector, SecretProjection, Volume,
    VolumeMount, VolumeProjection,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

pub fn resources(resources: &Resources) -> ResourceRequirements {
    let quantities = |amounts: &BTreeMap<String, api::quantity::Quantity>| {
        let converted = amounts.iter().map(|(name, amount)| (name.clone(), Quantity(amount.as_str().into())));
        (!amounts.is_empty()).then(|| converted.collect())
    };
    ResourceRequirements {
        requests: quantities(&resources.requests),
        limits: quantities(&resources.limits),
        claims: None,
    }
}

/// A variable with exactly this value; Kubernetes would otherwise expand `$(...)` in it.
pub fn literal(name: &str, value: impl ToString) -> EnvVar {
    EnvVar { name: name.into(), value: Some(value.to_string().replace('$', "$$")), value_from: None }
}

/// A user's variable, in which Kubernetes expands `$(...)`.
pub fn expanding(variable: &Variable) -> EnvVar {
    EnvVar { name: variable.name.clone(), value: Some(variable.value.clone()), value_from: None }
}

pub fn secret_key(secret: &str, key: &str) -> SecretKeySelector {
    SecretKeySelector { name: secret.into(), key: key.into(), optional: None }
}

pub fn from_secret(name: &str, key: SecretKeySelector) -> EnvVar {
    let source = EnvVarSource { secret_key_ref: Some(key), ..EnvVarSource::default() };
    EnvVar { name: name.into(), value: None, value_from: Some(source) }
}

pub fn from_field(name: &str, path: &str) -> EnvVar {
    let source = EnvVarSource { field_ref: Some(field(path)), ..EnvVarSource::default() };
    EnvVar { name: name.into(), value: None, value_from: Some(source) }
}

fn field(path: &str) -> ObjectFieldSelector {
    ObjectFieldSelector { field_path: path.into(), api_version: None }
}

pub fn mount(volume: &str, path: &str) -> VolumeMount {
    VolumeMount { name: volume.into(), mount_path: path.into(), ..VolumeMount::default() }
}

pub fn key_file(key: &str, path: String) -> KeyToPath {
    KeyToPath { key: key.into(), path, mode: None }
}

pub fn secret_files(secret: String, files: impl IntoIterator<Item = KeyToPath>) -> VolumeProjection {
    let secret = SecretProjection { name: secret, items: Some(files.into_iter().collect()), optional: None };
    VolumeProjection { secret: Some(secret), ..VolumeProjection::default() }
}

/// A file with the value of one of the pod's annotations.
pub fn annotation_file(annotation: &str, path: &str) -> DownwardAPIVolumeFile {
    let field_ref = Some(field(&format!("metadata.annotations['{annotation}']")));
    DownwardAPIVolumeFile { path: path.into(), field_ref, ..DownwardAPIVolumeFile::default() }
}

// The volumes below are named by whoever mounts them.

pub fn projected(sources: Vec<VolumeProjection>) -> Volume {
    let projected = ProjectedVolumeSource { sources: Some(sources), default_mode: None };
    Volume { projected: Some(projected), ..Volume::default() }
}

pub fn downward(files: Vec<DownwardAPIVolumeFile>, mode: Option<i32>) -> Volume {
    let source = DownwardAPIVolumeSource { items: Some(files), default_mode: mode };
    Volume { downward_api: Some(source), ..Volume::default() }
}

pub fn empty_dir(source: EmptyDirVolumeSource) -> Volume {
    Volume { empty_dir: Some(source), ..Volume::default() }
}

pub fn ephemeral(storage: &Storage) -> Volume {
    let size_limit = storage.size.as_ref().map(|size| Quantity(size.as_str().into()));
    empty_dir(EmptyDirVolumeSource { size_limit, medium: None })
}
