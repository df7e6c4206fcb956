# Load through the router, until the pod is deleted. It exits at its first error.
apiVersion: v1
kind: Pod
metadata: {name: pgbench}
spec:
  restartPolicy: Never
  securityContext: {runAsUser: 999}
  containers:
    - name: pgbench
      image: postgres:18
      env: [{name: URI, valueFrom: {secretKeyRef: {name: bank-db-credentials, key: router-uri}}}]
      command: [sh, -ec]
      args:
        - |
          pgbench --initialize --quiet "$URI"
          exec pgbench --exit-on-abort --client=4 --rate=20 --time=900 --progress=2 "$URI"
