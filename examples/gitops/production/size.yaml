apiVersion: shardwright.io/v1alpha1
kind: Cluster
metadata: {name: orders}
spec:
  update: {policy: Manual}
  tablets:
    - {name: db, replicas: 3, storage: {size: 10Gi}}
  exec:
    - name: workers
      template:
        spec:
          containers: [{name: worker, env: [{name: LOG, value: warning}]}]
