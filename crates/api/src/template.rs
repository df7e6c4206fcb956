//! Pod templates. The full pod schema would push a CRD past 256 KiB, so they are checked here instead.

use std::borrow::Cow;

use k8s_openapi::api::core::v1::{Container, PodTemplateSpec};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::keys;
use crate::validate::{Invalid, Path, parse};

/// Volume names with this prefix belong to Shardwright.
pub const VOLUME_PREFIX: &str = "shardwright-";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PodTemplate(pub Value);

impl PodTemplate {
    /// The template of a spec that has passed validation.
    pub fn typed(&self) -> PodTemplateSpec {
        PodTemplateSpec::deserialize(&self.0).unwrap_or_default()
    }

    pub fn image(&self) -> Option<&str> {
        self.0["spec"]["containers"][0]["image"].as_str()
    }

    /// Refuses unknown fields, wrong types, and names that Shardwright keeps for itself.
    pub fn validate(&self, path: &Path) -> Result<PodTemplateSpec, Invalid> {
        let template: PodTemplateSpec = parse(&self.0, path)?;
        if let Some(metadata) = &template.metadata {
            for (field, map) in [("labels", &metadata.labels), ("annotations", &metadata.annotations)] {
                check_keys(map.iter().flatten().map(|(key, _)| key), &path.field("metadata").field(field))?;
            }
        }
        let Some(spec) = &template.spec else { return Ok(template) };
        let path = path.field("spec");
        for (field, containers) in
            [("containers", &spec.containers[..]), ("initContainers", init_containers(&template))]
        {
            for (index, container) in containers.iter().enumerate() {
                path.field(field)
                    .index(index)
                    .field("name")
                    .require(!container.name.is_empty(), "name the container")?;
            }
        }
        for (index, volume) in spec.volumes.iter().flatten().enumerate() {
            let fix = format!("names that start with {VOLUME_PREFIX} are reserved; rename the volume");
            path.field("volumes").index(index).field("name").require(!volume.name.starts_with(VOLUME_PREFIX), fix)?;
        }
        Ok(template)
    }

    /// Checks a template that is a whole pod rather than an overlay.
    pub fn validate_whole(&self, path: &Path, inherits_image: bool) -> Result<(), Invalid> {
        let containers = self.validate(path)?.spec.unwrap_or_default().containers;
        let path = path.field("spec").field("containers");
        path.require(!containers.is_empty(), "add at least one container")?;
        containers.iter().enumerate().try_for_each(|(index, container)| {
            let has_image = inherits_image || container.image.as_ref().is_some_and(|image| !image.is_empty());
            path.index(index).field("image").require(has_image, "set an image; there is none to inherit")
        })
    }
}

pub fn init_containers(template: &PodTemplateSpec) -> &[Container] {
    template.spec.as_ref().and_then(|spec| spec.init_containers.as_deref()).unwrap_or_default()
}

pub(super) fn check_keys<'a>(mut names: impl Iterator<Item = &'a String>, path: &Path) -> Result<(), Invalid> {
    match names.find(|key| key.starts_with(keys::PREFIX)) {
        Some(key) => Err(path.invalid(format!("{key} is set by Shardwright; remove it"))),
        None => Ok(()),
    }
}

impl JsonSchema for PodTemplate {
    fn schema_name() -> Cow<'static, str> {
        "PodTemplate".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
}
