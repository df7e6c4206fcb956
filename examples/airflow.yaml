# Apache Airflow 3 with the Celery executor. To upgrade, change the image in the one place where it is named: every
# Airflow pod stops, `airflow db migrate` runs once, and they start again.
#
#   kubectl port-forward service/airflow-api 8080    # log in as admin, with the password from:
#   kubectl get secret airflow-keys -o jsonpath='{.data.admin-password}' | base64 -d
apiVersion: shardwright.io/v1alpha1
kind: Cluster
metadata: {name: airflow}
spec:
  secrets:
    - name: keys
      keys:
        - {name: fernet, encoding: Base64UrlPadded}
        - {name: jwt, bytes: 64}
        - {name: session}
        - {name: admin-password, bytes: 16, encoding: Hex}

  tablets:
    - {name: db, engine: postgres, image: "postgres:18", replicas: 3, storage: {size: 10Gi}}
    - {name: broker, engine: valkey, image: "valkey/valkey:9", replicas: 1, storage: {size: 1Gi}, router: {}}

  scheduler:
    dependsOn: [archive]
    restartOn: &dags [{kind: ConfigMap, name: airflow-dags}]
    updateStrategy: Recreate
    template:
      spec:
        <<: &pod
          securityContext: {runAsUser: 50000, runAsGroup: 0}
          volumes: [{name: dags, configMap: {name: airflow-dags}}]
        containers:
          - <<: &airflow
              name: airflow
              image: apache/airflow:3.1.8 # give it args: a command would replace the entrypoint, which reaps children
              # Airflow would walk into the links that a whole ConfigMap is mounted with.
              volumeMounts: [{name: dags, mountPath: /opt/airflow/dags/hello.py, subPath: hello.py}]
              env:
                - {name: AIRFLOW__CORE__EXECUTOR, value: CeleryExecutor}
                - {name: AIRFLOW__CORE__LOAD_EXAMPLES, value: "false"}
                - {name: AIRFLOW__CORE__AUTH_MANAGER, value: airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager}
                - {name: AIRFLOW__CORE__EXECUTION_API_SERVER_URL, value: "http://airflow-api:8080/execution/"}
                - {name: AIRFLOW__DATABASE__SQL_ALCHEMY_CONN, value: $(SHARDWRIGHT_DB_URI)}
                - name: AIRFLOW__CELERY__BROKER_URL
                  valueFrom: {secretKeyRef: {name: airflow-broker-credentials, key: router-uri}}
                - {name: AIRFLOW__CELERY__WORKER_CONCURRENCY, value: "2"}
                - {name: AIRFLOW__CORE__FERNET_KEY, valueFrom: {secretKeyRef: {name: airflow-keys, key: fernet}}}
                - {name: AIRFLOW__API_AUTH__JWT_SECRET, valueFrom: {secretKeyRef: {name: airflow-keys, key: jwt}}}
                - {name: AIRFLOW__API__SECRET_KEY, valueFrom: {secretKeyRef: {name: airflow-keys, key: session}}}
            args: [airflow, scheduler]

    # Everything waits for this, and so learns how to reach both the database and the broker.
    archive:
      dependsOn: [db, broker]
      template:
        spec:
          <<: *pod
          containers: [{<<: *airflow, args: [airflow, db, migrate]}]

    initUser:
      dependsOn: [archive]
      template:
        spec:
          <<: *pod
          containers:
            - <<: *airflow
              envFrom: [{prefix: KEY_, secretRef: {name: airflow-keys}}]
              args: [airflow, users, create, --role=Admin, --username=admin, --firstname=Airflow, --lastname=Admin,
                     --email=admin@example.com, "--password=$(KEY_admin-password)"]

  exec:
    - name: api
      replicas: 1
      dependsOn: [init-user]
      updateStrategy: Recreate
      template:
        spec:
          <<: *pod
          containers:
            - <<: *airflow
              args: [airflow, api-server]
              ports: [{name: http, containerPort: 8080}]
              readinessProbe: {httpGet: {path: /api/v2/version, port: http}, periodSeconds: 5, timeoutSeconds: 5}

    - name: dag-processor
      replicas: 1
      restartOn: *dags
      dependsOn: [archive]
      updateStrategy: Recreate
      template:
        spec:
          <<: *pod
          containers: [{<<: *airflow, args: [airflow, dag-processor]}]

    - name: workers
      replicas: 2
      restartOn: *dags
      dependsOn: [api]
      updateStrategy: Recreate
      template:
        spec:
          <<: *pod
          containers: [{<<: *airflow, args: [airflow, celery, worker]}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: airflow-dags}
data:
  hello.py: |
    from airflow.sdk import dag, task


    @dag(schedule=None, is_paused_upon_creation=False)
    def hello() -> None:
        @task
        def greet() -> str:
            return "hello"

        greet()


    hello()
