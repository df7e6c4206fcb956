# Tests the commands driver under Consensus.
engine: raft-engine.yaml
shard: {image: "localhost/etcd-with-shell:sandbox"}
write: |
  etcdctl --endpoints="$host:2379" put "$writer/$key" "" --write-out=fields | grep MemberID
read: |
  keys=$(etcdctl --endpoints="$host:2379" get --prefix --keys-only "$writer/")
  echo "$keys" | cut -d/ -f2
