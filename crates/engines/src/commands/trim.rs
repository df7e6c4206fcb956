//! An Engine's `trim`. Before a split it runs on the parent, with nothing to delete, so that it can refuse.

use agent::driver::work::Work;
use agent::{During, Error};
use protocol::{MaintenanceTask, Trim};
use tokio::time::timeout;

use super::backup::{missing, patience};
use super::{Commands, environment};

const NAME: &str = "commands.trim";

impl Commands {
    pub(super) fn trim(&self, maintenance: MaintenanceTask) -> Work {
        let Trim { sharding, keep, within } = match maintenance {
            MaintenanceTask::Check { sharding, range, .. } => Trim { sharding, keep: range.clone(), within: range },
            MaintenanceTask::Trim(trim) => trim,
            MaintenanceTask::Shrink(_) | MaintenanceTask::Analyze => {
                return Box::pin(async { Err(Error::Unsupported) });
            }
        };
        let Some(declared) = &self.engine.commands.trim else { return Box::pin(async { Err(missing(NAME)) }) };
        let extra = [
            ("KEY_RANGE", keep.to_string()),
            ("PARENT_RANGE", within.to_string()),
            ("SHARDING_COLUMN", sharding.column.unwrap_or_default()),
            ("SHARDING_TABLES", sharding.tables.iter().map(|(table, column)| format!("{table}\t{column}\n")).collect()),
        ];
        let mut command = environment::command(&self.context, &self.engine, declared, &extra);
        let (processes, patience) = (self.context.processes.clone(), patience(declared));
        Box::pin(async move {
            let ran = timeout(patience, processes.run_guarded(&mut command, false)).await;
            ran.during(NAME)?.flatten().during(NAME).map(drop)
        })
    }
}
