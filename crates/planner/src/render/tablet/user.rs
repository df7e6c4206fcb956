//! What can be added to a tablet's pod only once the user's templates are in: the engine's user needs a name in
//! `/etc/passwd`, and the agent needs to know the grace period.

use api::names::ENGINE_CONTAINER;
use k8s_openapi::api::core::v1::{Container, PodSpec, VolumeMount};

use super::{AGENT_CONTAINER, Blueprint, RUN_VOLUME};
use crate::render::sources;

const PASSWD: &str = "/etc/passwd";

impl Blueprint<'_> {
    pub(super) fn fit_to_user(&self, spec: &mut PodSpec) {
        let Some(engine) = spec.containers.iter_mut().find(|container| container.name == ENGINE_CONTAINER) else {
            return;
        };
        let security = engine.security_context.clone().unwrap_or_default();
        let user = security.run_as_user.or(spec.security_context.as_ref().and_then(|pod| pod.run_as_user));
        let has_passwd = engine.volume_mounts.iter().flatten().any(|mount| mount.mount_path == PASSWD);
        let built_in_name = if has_passwd { None } else { self.engine.user_name };
        // Only the image knows what an Engine's user is called, so a second init container runs in that image.
        let is_renumbered = self.engine.definition.is_some() && user != Some(self.engine.user) && !has_passwd;

        let init_containers = spec.init_containers.get_or_insert_default();
        if let Some(index) = init_containers.iter().position(|container| container.name == AGENT_CONTAINER) {
            let installer = &mut init_containers[index];
            let own = installer.security_context.get_or_insert_default();
            own.run_as_user = security.run_as_user.or(own.run_as_user);
            own.run_as_group = security.run_as_group.or(own.run_as_group);
            own.run_as_non_root = security.run_as_non_root.or(own.run_as_non_root);
            installer.args.get_or_insert_default().extend(built_in_name.map(|name| format!("--user-name={name}")));
            if is_renumbered {
                let renumbering = self.renumbering(installer.clone(), engine);
                init_containers.insert(index + 1, renumbering);
            }
        }

        if let Some(seconds) = spec.termination_grace_period_seconds {
            engine.env.get_or_insert_default().push(sources::literal("SHARDWRIGHT_GRACE_PERIOD", seconds));
        }
        if built_in_name.is_some() || is_renumbered {
            engine.volume_mounts.get_or_insert_default().push(VolumeMount {
                sub_path: Some("passwd".into()),
                read_only: Some(true),
                ..sources::mount(RUN_VOLUME, PASSWD)
            });
        }
    }

    /// Copies the image's `/etc/passwd`, giving the engine's user the number that the pod runs as.
    fn renumbering(&self, installer: Container, engine: &Container) -> Container {
        let agent = engine.command.iter().flatten().take(1).cloned();
        let arguments = ["set-up-pod".into(), format!("--in-place-of={}", self.engine.user)];
        Container {
            name: "shardwright-user".into(),
            image: engine.image.clone(),
            image_pull_policy: engine.image_pull_policy.clone(),
            command: Some(agent.chain(arguments).collect()),
            args: None,
            ..installer
        }
    }
}
