//! Which of a Cluster's groups are backed up and restored.

use protocol::KeyRange;

use super::{ClusterSpec, Part, Parts};
use crate::backup::{self, BackupPolicy, RestoreFrom};
use crate::names;
use crate::validate::{Invalid, Path};

impl ClusterSpec {
    pub fn backs_up(&self, group: &str) -> bool {
        self.backup.as_ref().is_some_and(|policy| policy.exclude.iter().all(|other| other != group))
    }

    fn restores(&self, group: &str) -> bool {
        let is_excluded = |exclude: &[String]| exclude.iter().any(|other| other == group);
        self.restore_from.as_ref().is_some_and(|source| !is_excluded(&source.exclude))
            && self.backup.as_ref().is_none_or(|policy| !is_excluded(&policy.exclude))
    }

    /// `backup`, as a group's Shards have it.
    pub fn backup_of(&self, group: &str) -> Option<Box<BackupPolicy>> {
        let policy = self.backup.clone().filter(|_| self.backs_up(group))?;
        Some(Box::new(BackupPolicy { exclude: Vec::new(), ..*policy }))
    }

    /// `restoreFrom`, as one Shard has it.
    pub fn restore_from_of(&self, group: &str, range: &KeyRange) -> Option<Box<RestoreFrom>> {
        let source = self.restore_from.clone().filter(|_| self.restores(group))?;
        let shard = Some(names::shard(source.cluster.as_ref()?, group, range));
        Some(Box::new(RestoreFrom { cluster: None, shard, exclude: Vec::new(), ..*source }))
    }

    pub(super) fn validate_backups(&self, parts: &Parts) -> Result<(), Invalid> {
        let groups = parts.iter().filter(|(_, part)| matches!(part, Part::Shards { .. }));
        let names: Vec<&str> = groups.map(|(name, _)| name).collect();
        self.backup.iter().try_for_each(|policy| policy.validate(&names))?;
        self.restore_from.iter().try_for_each(|source| source.validate(self.backup.as_deref(), Some(&names)))?;
        for (name, part) in parts.iter() {
            let Part::Shards { engine, .. } = part else { continue };
            let Some(command) = backup::missing_command(engine) else { continue };
            let fix = format!("the Engine of {name} has no {command}; add that, or list {name} here");
            Path::spec().field("backup.exclude").require(!self.backs_up(name), &fix)?;
            Path::spec().field("restoreFrom.exclude").require(!self.restores(name), fix)?;
        }
        Ok(())
    }
}
