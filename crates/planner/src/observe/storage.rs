//! Volume claims.

use api::{Object, keys};
use jiff::Timestamp;

use super::{condition_named, view};

#[derive(Clone, Copy)]
pub struct PersistentVolumeClaim<'w> {
    pub object: &'w Object,
    pub size: Option<&'w str>,
    /// The size that we asked for, before admission or a user raised it.
    pub requested_size: Option<&'w str>,
    /// The size that its volume has.
    pub capacity: Option<&'w str>,
    pub class: Option<&'w str>,
    pub is_bound: bool,
    /// Whether its class exists, and has been asked for a volume.
    pub has_provisioner: bool,
    /// Whether it names a volume or a source to fill one from, so that it may have data even while it is unbound.
    pub names_data: bool,
    /// Since when its file system has waited for a new pod in order to grow.
    pub resize_pending: Option<Timestamp>,
    /// Since when its driver has been asked to grow it.
    pub resizing: Option<Timestamp>,
    /// Why the driver has failed to grow the volume.
    pub resize_error: Option<&'w str>,
    /// Whether Kubernetes would take a lower request, as it does from 1.32 on.
    pub may_request_less: bool,
    /// Whether it is kept although its tablet is gone.
    pub is_retired: bool,
    /// Whether it outlasts its Shard.
    pub is_retained: bool,
    /// Whether the claim has the `adopt` annotation, which asks the shard to start from its data.
    pub is_offered: bool,
}

view!(PersistentVolumeClaim);

impl<'w> PersistentVolumeClaim<'w> {
    fn read(object: &'w Object) -> Self {
        let sources = ["volumeName", "dataSource", "dataSourceRef", "selector"];
        let holds = |name| condition_named(object, name).filter(|condition| condition.is_true);
        let size = object.text("/spec/resources/requests/storage");
        Self {
            object,
            size,
            requested_size: object.annotation(keys::REQUESTED_SIZE).or(size),
            capacity: object.text("/status/capacity/storage"),
            class: object.text("/spec/storageClassName"),
            has_provisioner: object.annotation("volume.kubernetes.io/storage-provisioner").is_some(),
            is_bound: object.text("/status/phase") == Some("Bound"),
            names_data: sources.iter().any(|field| !object.at("/spec")[field].is_null()),
            resize_pending: holds("FileSystemResizePending").and_then(|pending| pending.since),
            resizing: holds("Resizing").and_then(|resizing| resizing.since),
            resize_error: holds("ControllerResizeError").or(holds("NodeResizeError")).map(|error| error.message),
            may_request_less: object.text("/status/allocatedResources/storage").is_some(),
            is_retired: object.annotation(keys::RETIRED).is_some(),
            is_retained: object.list("/metadata/ownerReferences").is_empty(),
            is_offered: object.annotation(keys::ADOPT).is_some(),
        }
    }
}
