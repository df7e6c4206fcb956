//! Keeps the ConfigMaps in which agents report. The right to patch one is also the right to spoil it.

use api::object::Object;

use crate::{
    observe::{ConfigMap, View},
    plan::shard::Planner,
    render::patch,
};

impl Planner<'_, '_> {
    /// Leaves only the reports of `pods` in it. `is_ours` vouches for a ConfigMap that names another owner.
    pub fn ensure_reports(&mut self, desired: Object, pods: &[String], is_ours: bool) {
        if let Some(map) = self.pass.get::<ConfigMap>(desired.name()) {
            let is_owned = map.owner().as_ref() == Some(&self.owner.key);
            let is_spoilt = if is_owned { !map.is_plain() } else { is_ours || map.is_dependent_of(self.subject) };
            if is_spoilt {
                // Agents report again to the one that takes its place.
                if map.has_finalizers() {
                    self.pass.patch(&map, patch::finalizers(&[]));
                } else {
                    self.pass.delete(&map);
                }
                return;
            }
        }
        if let Some(map) = self.pass.create_or_patch(desired).map(ConfigMap::of) {
            let gone = map.keys().filter(|name| !pods.contains(name));
            self.pass.patch(&map, patch::without_data(&gone.map(String::as_str).collect::<Vec<_>>()));
        }
    }
}
