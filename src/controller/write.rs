//! Sends one step to the API server.

use std::time::Duration;

use api::{Kind, Object};
use planner::plan::Step;
use planner::plan::execute::Failure;
use runtime::client::{self, Error, retry_after};

use super::{Address, Context, events};

impl Context {
    pub(super) async fn write(&self, subject: &Address, step: &Step) -> Result<Option<Object>, Failure> {
        let (namespace, key) = (&subject.namespace, step.key());
        let (result, mut retry_after) = retry_after::around(self.send(namespace, step)).await;
        self.metrics.wrote(step, &result);
        let error = match result {
            Ok(written) => {
                if key.kind != Kind::Event && !matches!(step, Step::SetStatus(_)) {
                    tracing::info!(namespace, subject = %subject.key, object = %key, "{}", step.verb());
                }
                return Ok(written);
            }
            Err(error) => error,
        };
        if error.is_overtaken() {
            tracing::debug!(namespace, object = %key, %error, "step overtaken");
        } else {
            tracing::warn!(namespace, subject = %subject.key, object = %key, %error, "cannot {}", step.verb());
        }
        // An eviction just after a PodDisruptionBudget was edited is told to wait 10 s. Its watch triggers us sooner.
        if matches!(step, Step::Evict { .. }) && error.code() == Some(429) {
            retry_after = None;
        }
        Err(classify(error, retry_after))
    }

    async fn send(&self, namespace: &str, step: &Step) -> client::Result<Option<Object>> {
        let client = &self.client;
        match step {
            Step::Create(event) if event.kind == Kind::Event => {
                events::publish(client, &self.options.identity, event).await.map(|()| None)
            }
            Step::Create(object) => client.create(object).await.map(Some),
            Step::Apply(object) => client.apply(object).await.map(Some),
            Step::Patch { key, patch } => client.patch(namespace, key, patch).await.map(Some),
            Step::SetStatus(object) => client.set_status(object).await.map(Some),
            Step::Delete { key, uid, version, force } => {
                client.delete(namespace, key, uid, version.as_deref(), *force).await.map(|()| None)
            }
            Step::Evict { pod, uid, successor } => {
                if let Some(successor) = successor {
                    client.dry_run_create(successor).await?;
                }
                client.evict(namespace, pod, uid).await.map(|()| None)
            }
        }
    }
}

pub fn classify(error: Error, retry_after: Option<Duration>) -> Failure {
    match error {
        Error::Refused { code: 404 | 409, .. } => Failure::Overtaken,
        Error::Refused { code: 429 | 500.., message } => Failure::Delayed { message, retry_after },
        Error::Refused { message, .. } => Failure::Refused(message),
        Error::Timeout(_) | Error::Transport(_) => Failure::NoAnswer(error.to_string()),
    }
}
