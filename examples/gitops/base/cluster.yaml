apiVersion: shardwright.io/v1alpha1
kind: Cluster
metadata: {name: orders}
spec:
  tablets:
    - {name: db, engine: postgres, image: postgres, replicas: 1, storage: {size: 1Gi}}
    - {name: cache, engine: valkey, image: valkey/valkey, replicas: 1, storage: {size: 1Gi}}
  exec:
    - name: workers
      replicas: 1
      dependsOn: [db, cache]
      template:
        spec:
          containers:
            - name: worker
              image: busybox
              command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
              env: [{name: QUEUE, value: orders}, {name: LOG, value: debug}]
