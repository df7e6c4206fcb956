//! The pod in which a shard's data is converted to a new major version.

use api::{Object, merge};
use protocol::pod_layout::{OLD_PROGRAMS, RUN_DIRECTORY};
use serde_json::json;

use super::AGENT_CONTAINER;
use crate::render::pod;

/// PostgreSQL finds its libraries and files by where they are from its programs, so the copy keeps their paths.
const COPY: &str = r#"for directory in $(pg_config --bindir --pkglibdir --sharedir); do
  mkdir -p "$1$directory" && cp -RL "$directory/." "$1$directory"
done
major=$(postgres --version | tr -c '0-9\n' ' ' | { read -r major _; echo "$major"; })
ln -sfn "$1$(pg_config --bindir)" "$2$major""#;

/// Adds an init container that copies PostgreSQL out of `old_image`.
pub fn with_old_programs(mut pod: Object, old_image: &str) -> Object {
    let containers = &mut pod.body["spec"]["initContainers"];
    let installer = containers.as_array().into_iter().flatten().find(|container| container["name"] == AGENT_CONTAINER);
    let mut copier = installer.cloned().unwrap_or_default();
    // Kubernetes would expand `$(…)` itself.
    let command = json!(["sh", "-ec", COPY.replace('$', "$$"), "copy", format!("{RUN_DIRECTORY}/old"), OLD_PROGRAMS]);
    merge(
        &mut copier,
        &json!({"name": "shardwright-old-version", "image": old_image, "command": command, "args": null}),
    );
    pod::append(containers, [copier]);
    pod
}
