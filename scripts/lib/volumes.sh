# shellcheck shell=bash
# Volumes on demand: a directory per claim, on the node that the scheduler chose. Sizes are not enforced.

storage_class() {
  cat <<'CONF'
{"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "provisioner": "shardwright.io/sandbox",
 "metadata": {"name": "local", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
 "volumeBindingMode": "WaitForFirstConsumer", "allowVolumeExpansion": true}
CONF
}

create_volume() {
  local namespace=$1 claim=$2 uid=$3 node=$4 size=$5
  mkdir "$DIR/$node/volumes/$uid" 2>/dev/null || return 0
  kubectl create --validate=false -f - <<CONF || rmdir "$DIR/$node/volumes/$uid"
{"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "pvc-$uid"}, "spec": {
 "capacity": {"storage": "$size"}, "accessModes": ["ReadWriteOnce"], "storageClassName": "local",
 "claimRef": {"namespace": "$namespace", "name": "$claim", "uid": "$uid"},
 "local": {"path": "$DIR/$node/volumes/$uid"}, "nodeAffinity": {"required": {"nodeSelectorTerms": [
  {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["$node"]}]}]}}}}
CONF
}

# What a storage driver's resizer does; the kubelet finishes the job and clears the condition.
grow_volume() {
  local namespace=$1 claim=$2 uid=$3 size=$5
  kubectl -n "$namespace" patch pvc "$claim" --subresource status --type merge -p "{\"status\": {
    \"allocatedResources\": {\"storage\": \"$size\"}, \"allocatedResourceStatuses\": {\"storage\": \"NodeResizePending\"},
    \"conditions\": [{\"type\": \"FileSystemResizePending\", \"status\": \"True\", \"lastTransitionTime\": \"$(date -u +%FT%TZ)\"}]}}"
  kubectl patch pv "pvc-$uid" -p "{\"spec\": {\"capacity\": {\"storage\": \"$size\"}}}"
}

provision() {
  local action fields
  while sleep 1; do
    kubectl get pvc --all-namespaces --watch -o json | jq --unbuffered -r '
      select(.spec.storageClassName == "local" and .metadata.deletionTimestamp == null)
      | .metadata.annotations["volume.kubernetes.io/selected-node"] as $node
      | .spec.resources.requests.storage as $size
      | (if $node == null then empty
         elif .spec.volumeName == null then "create_volume"
         elif .status.phase == "Bound" and (.status.allocatedResources // .status.capacity).storage != $size then "grow_volume"
         else empty end) as $action
      | [$action, .metadata.namespace, .metadata.name, .metadata.uid, $node, $size] | join(" ")' |
      while read -r action fields; do
        read -ra fields <<<"$fields"
        "$action" "${fields[@]}" </dev/null &
      done || true
  done
}
