# Every part of a Cluster: an etcd master, two PostgreSQL shards, workers, a scheduler with its jobs, and a secret.
apiVersion: shardwright.io/v1alpha1
kind: Cluster
metadata: {name: shop}
spec:
  secrets:
    - {name: signing, keys: [{name: key}]} # generated once, as Secret shop-signing

  master:
    engine: etcd
    image: quay.io/coreos/etcd:v3.4.23
    replicas: 3
    storage: {size: 1Gi}
    resources: &small {requests: {cpu: 20m, memory: 64Mi}} # a quota takes no pod without them

  tablets:
    - name: db
      engine: postgres
      image: postgres:18
      shards: 2
      replicas: 3
      storage: {size: 1Gi}
      resources: *small
      config: {max_connections: "200"}
      pools: [{name: reports, type: ReadOnly, replicas: 1}]

  exec:
    - name: workers
      replicas: 3
      template:
        spec:
          containers:
            - name: worker
              image: busybox:1
              command: [sh, -c, 'trap exit TERM; echo "$HOSTNAME" > /tmp/index.html; httpd -f -p 8080 -h /tmp & wait']
              resources: *small
              ports: [{name: http, containerPort: 8080}]
              env: [{name: SIGNING_KEY, valueFrom: {secretKeyRef: {name: shop-signing, key: key}}}]

  scheduler:
    template:
      spec:
        containers:
          - name: scheduler
            image: postgres:18 # its jobs inherit this, and use its psql
            command: [sh, -c, 'trap exit TERM; echo "scheduling for $SHARDWRIGHT_WORKERS_HOST"; sleep infinity & wait']
            resources: *small

    # Makes the scheduler's user, with the token as its password. The variables describe the first shard.
    initUser:
      dependsOn: [scheduler, db]
      template:
        spec:
          containers:
            - name: init-user
              resources: *small
              command: [sh, -ec]
              args:
                - |
                  psql "$SHARDWRIGHT_DB_ADMIN_URI" -v ON_ERROR_STOP=1 <<'SQL'
                  \getenv token SHARDWRIGHT_TOKEN
                  SELECT 'CREATE ROLE archivist LOGIN' WHERE NOT EXISTS (SELECT FROM pg_roles WHERE rolname = 'archivist') \gexec
                  ALTER ROLE archivist PASSWORD :'token';
                  CREATE SCHEMA IF NOT EXISTS archive AUTHORIZATION archivist;
                  SQL

    # Logs in with the token, and creates or migrates the operations archive.
    archive:
      template:
        spec:
          containers:
            - name: archive
              resources: *small
              command: [sh, -ec]
              args:
                - |
                  PGPASSWORD=$SHARDWRIGHT_TOKEN psql -h "$SHARDWRIGHT_DB_HOST" -U archivist app -v ON_ERROR_STOP=1 <<'SQL'
                  CREATE TABLE IF NOT EXISTS archive.operations (id bigserial PRIMARY KEY, state text NOT NULL);
                  SQL

    placement: {exec: workers, capacity: 10, strategy: Spread, autoscale: {min: 3, max: 20}}

  jobs:
    - name: fixtures
      run: Once
      perShard: db # on each of its shards, later ones too
      template:
        spec:
          containers:
            - name: fixtures
              resources: *small
              command: [sh, -ec]
              args:
                - |
                  psql "$SHARDWRIGHT_DB_URI" -v ON_ERROR_STOP=1 <<'SQL'
                  CREATE TABLE IF NOT EXISTS products (name text PRIMARY KEY);
                  INSERT INTO products VALUES ('anvil'), ('rope') ON CONFLICT DO NOTHING;
                  SQL

  update: {policy: Automatic}
  balance: {leaders: Automatic}
