# Ten seconds of load through one shard's pooler. It exits at its first error.
apiVersion: v1
kind: Pod
metadata: {name: pgbench}
spec:
  restartPolicy: Never
  securityContext: {runAsUser: 999}
  containers:
    - name: pgbench
      image: postgres:18
      env: [{name: URI, valueFrom: {secretKeyRef: {name: shop-db-x-80-credentials, key: pooler-uri}}}]
      command: [sh, -ec]
      args:
        - |
          pgbench --initialize --quiet "$URI"
          pgbench --exit-on-abort --client=4 --rate=100 --time=10 --progress=1 "$URI"
