# shellcheck shell=bash
# Volumes on demand, on the node that the scheduler chose. Class `local` gives a directory, whose size is not enforced.
# Class `sized` gives an XFS file system of the claim's size (300 MiB or more), which fills, grows and can be frozen.

storage_classes() {
  local name
  for name in local=true sized=false; do
    cat <<CONF
{"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "provisioner": "shardwright.io/sandbox",
 "metadata": {"name": "${name%=*}", "annotations": {"storageclass.kubernetes.io/is-default-class": "${name#*=}"}},
 "volumeBindingMode": "WaitForFirstConsumer", "allowVolumeExpansion": true}
CONF
  done
}

create_volume() {
  local namespace=$1 claim=$2 uid=$3 node=$4 size=$5 class=$6 directory=$DIR/$4/volumes/$3
  local source="\"path\": \"$directory\""
  mkdir "$directory" 2>/dev/null || return 0
  if [[ $class == sized ]]; then
    truncate -s "$(numfmt --from=auto "$size")" "$directory.img"
    mkfs.xfs -qf "$directory.img"
    mount -o loop "$directory.img" "$directory"
    # The node sees no mount that was made after it started, so its kubelet mounts the device a second time.
    source="\"path\": \"$(findmnt -no SOURCE "$directory")\", \"fsType\": \"xfs\""
  fi
  kubectl create --validate=false -f - <<CONF || rmdir "$directory"
{"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "pvc-$uid",
 "annotations": {"pv.kubernetes.io/provisioned-by": "shardwright.io/sandbox"}}, "spec": {
 "capacity": {"storage": "$size"}, "accessModes": ["ReadWriteOnce"], "storageClassName": "$class",
 "claimRef": {"namespace": "$namespace", "name": "$claim", "uid": "$uid"},
 "local": {$source}, "nodeAffinity": {"required": {"nodeSelectorTerms": [
  {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["$node"]}]}]}}}}
CONF
}

# The mount points of the sized volumes below a directory.
sized_volumes() { findmnt -rn -t xfs -o TARGET | grep -F "$1/" || true; }

# A process that waits on a frozen file system cannot be killed, so this comes before stopping a node for good.
release_volumes() {
  local directory
  for directory in $(sized_volumes "$1"); do
    fsfreeze --unfreeze "$directory" 2>/dev/null || true
    umount --lazy "$directory"
  done
}

# What a storage driver's resizer does; the kubelet finishes the job and clears the condition.
grow_volume() {
  local namespace=$1 claim=$2 uid=$3 directory=$DIR/$4/volumes/$3 size=$5
  if [[ $6 == sized ]]; then
    truncate -s "$(numfmt --from=auto "$size")" "$directory.img"
    losetup --set-capacity "$(findmnt -no SOURCE "$directory")"
    xfs_growfs "$directory"
  fi
  kubectl -n "$namespace" patch pvc "$claim" --subresource status --type merge -p "{\"status\": {
    \"allocatedResources\": {\"storage\": \"$size\"}, \"allocatedResourceStatuses\": {\"storage\": \"NodeResizePending\"},
    \"conditions\": [{\"type\": \"FileSystemResizePending\", \"status\": \"True\", \"lastTransitionTime\": \"$(date -u +%FT%TZ)\"}]}}"
  kubectl patch pv "pvc-$uid" -p "{\"spec\": {\"capacity\": {\"storage\": \"$size\"}}}"
}

# Removes each released volume whose reclaim policy has been changed to Delete, as tests do when they end.
reclaim() {
  local name directory
  while sleep 10; do
    for name in $(kubectl get pv -o json | jq -r '.items[]
      | select(.status.phase == "Released" and .spec.persistentVolumeReclaimPolicy == "Delete").metadata.name'); do
      for directory in "$DIR"/node*/volumes/"${name#pvc-}"; do
        umount --lazy "$directory" 2>/dev/null || true
        rm -rf "$directory" "$directory.img" || true
      done
      kubectl delete pv "$name" --wait=false || true
    done
  done
}

provision() {
  local action fields
  reclaim &
  while sleep 1; do
    kubectl get pvc --all-namespaces --watch -o json | jq --unbuffered -r '
      select((.spec.storageClassName | IN("local", "sized")) and .metadata.deletionTimestamp == null)
      | .metadata.annotations["volume.kubernetes.io/selected-node"] as $node
      | .spec.resources.requests.storage as $size
      | (if $node == null then empty
         elif .spec.volumeName == null then "create_volume"
         elif .status.phase == "Bound" and (.status.allocatedResources // .status.capacity).storage != $size then "grow_volume"
         else empty end) as $action
      | [$action, .metadata.namespace, .metadata.name, .metadata.uid, $node, $size, .spec.storageClassName] | join(" ")' |
      while read -r action fields; do
        read -ra fields <<<"$fields"
        "$action" "${fields[@]}" </dev/null &
      done || true
  done
}
