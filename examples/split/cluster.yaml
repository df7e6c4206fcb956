# One shard with a router. Raise `shards` to split it.
apiVersion: shardwright.io/v1alpha1
kind: Cluster
metadata: {name: bank}
spec:
  tablets:
    - name: db
      engine: postgres
      image: postgres:18
      replicas: 2
      storage: {size: 1Gi}
      shards: 1
      sharding: {tables: {pgbench_accounts: aid, pgbench_history: aid}} # branches and tellers stay whole
