//! Publishes a plan's Events.

use api::Object;
use k8s_openapi::api::core::v1 as core;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use runtime::client::{self, Client};
use serde::Deserialize;

/// The API server refuses a longer note.
const NOTE_LIMIT: usize = 1024;

pub async fn publish(client: &Client, instance: &str, planned: &Object) -> client::Result<()> {
    let planned = core::Event::deserialize(&planned.body).unwrap_or_default();
    let note = planned.message.map(|message| message[..message.floor_char_boundary(NOTE_LIMIT)].to_owned());
    let event = Event {
        type_: if planned.type_.as_deref() == Some("Warning") { EventType::Warning } else { EventType::Normal },
        reason: planned.reason.unwrap_or_default(),
        note,
        action: "Reconcile".into(),
        secondary: None,
    };
    // A new Recorder each time: a reused one counts an Event with an earlier reason as a repeat, and drops its note.
    let recorder =
        Recorder::new(client.kube(), Reporter { controller: "shardwright".into(), instance: Some(instance.into()) });
    client.call(recorder.publish(&event, &planned.involved_object)).await
}
