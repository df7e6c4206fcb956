# Kustomize finds the images of containers by itself.
images:
  - {group: shardwright.io, kind: Cluster, path: spec/master/image}
  - {group: shardwright.io, kind: Cluster, path: spec/tablets/image}
  - {group: shardwright.io, kind: Shard, path: spec/image}
