apiVersion: shardwright.io/v1alpha1
kind: Cluster
metadata: {name: orders}
spec:
  tablets:
    - {name: db, engine: postgres, image: "postgres:18", replicas: 3, storage: {size: 10Gi}}
