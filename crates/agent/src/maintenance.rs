//! Runs a leader's [`MaintenanceTask`] beside the supervisor.

use std::sync::Arc;

use protocol::MaintenanceTask;
use tokio_util::task::AbortOnDropHandle;

use crate::Shared;
use crate::driver::Driver;
use crate::driver::work::Percent;

struct Running {
    maintenance: MaintenanceTask,
    percent: Percent,
    task: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub struct Runner(Option<Running>);

impl Runner {
    /// Starts the task that is due, and cancels one that no longer is. Returns the progress of a trim.
    pub fn poll(&mut self, driver: &mut impl Driver, shared: &Arc<Shared>) -> Option<String> {
        self.0.take_if(|running| running.task.is_finished());
        let due = shared.with(|state, now| state.maintenance(now));
        if self.0.as_ref().map(|running| &running.maintenance) != due.as_ref() {
            self.0 = due.map(|it| start(it, driver, shared.clone()));
        }
        let running = self.0.as_ref().filter(|running| matches!(running.maintenance, MaintenanceTask::Trim(_)))?;
        let percent = running.percent.get();
        (percent > 0).then(|| format!("deleting the rows of other shards: {percent}%"))
    }

    /// Nothing may go on writing once the tablet has stopped leading.
    pub async fn stop(&mut self) {
        if let Some(Running { task, .. }) = self.0.take() {
            task.abort();
            drop(task.await);
        }
    }
}

fn start(maintenance: MaintenanceTask, driver: &mut impl Driver, shared: Arc<Shared>) -> Running {
    let (percent, began) = (Percent::default(), shared.now());
    let work = driver.work_on(maintenance.clone(), percent.clone());
    let (volume, inputs) = (driver.context().volume.clone(), driver.context().inputs.clone());
    let own = maintenance.clone();
    let task = tokio::spawn(async move {
        let result = match work.await {
            Ok(()) => Ok(volume.size_of("data").await),
            Err(error) => Err(inputs.redact(&error.to_string())),
        };
        shared.update(|state, now| state.on_maintenance(own, result, began, now));
    });
    Running { maintenance, percent, task: AbortOnDropHandle::new(task) }
}
