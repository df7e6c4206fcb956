# The topology of a YTsaurus cluster. THIS HAS NOT BEEN RUN AGAINST YTSAURUS: the tests run it with mock programs, and
# check only the objects, their order and the jobs' command lines. Take it as a starting point.
#
# You supply the image (it is named in three places), and a ConfigMap `yt-config` with client.yson and a
# ytserver-<role>.yson for each server. In those, the master is yt-master-0.yt-master.<namespace>.svc, and it and the
# tablet nodes keep their files in /data/data. These Engines only start a process, so there is a single master.
# Each pod's host name is its FQDN, which may have 64 characters: keep names short, and the namespace's within 10.
apiVersion: shardwright.io/v1alpha1
kind: Engine
metadata: {name: yt-master}
spec:
  port: 9010
  commands:
    start: {run: [/usr/bin/ytserver-master, --config, /config/ytserver-master.yson]}
---
apiVersion: shardwright.io/v1alpha1
kind: Engine
metadata: {name: yt-tablet-node}
spec:
  port: 9022
  commands:
    start: {run: [/usr/bin/ytserver-node, --config, /config/ytserver-tablet-node.yson]}
---
apiVersion: shardwright.io/v1alpha1
kind: Cluster
metadata: {name: yt}
spec:
  master:
    engine: yt-master
    image: ytsaurus/ytsaurus:stable
    replicas: 1
    storage: {size: 20Gi}
    restartOn: &configs [{kind: ConfigMap, name: yt-config}]
    template:
      spec:
        <<: &pod
          setHostnameAsFQDN: true
          securityContext: {sysctls: [{name: net.ipv4.ip_unprivileged_port_start, value: "80"}]}
          volumes: [{name: config, configMap: {name: yt-config}}]
        containers:
          - name: engine
            volumeMounts: &mounts [{name: config, mountPath: /config}]
            ports: [{name: monitoring, containerPort: 10010}]
            readinessProbe: &orchid {httpGet: {path: /orchid/service, port: monitoring}, periodSeconds: 2}

  # YTsaurus replicates tablet cells itself, so each node is a shard of one.
  tablets:
    - name: tnd
      engine: yt-tablet-node
      image: ytsaurus/ytsaurus:stable
      shards: 3
      replicas: 1
      storage: {size: 10Gi}
      restartOn: *configs
      template:
        spec:
          <<: *pod
          containers:
            - name: engine
              volumeMounts: *mounts
              ports: [{name: monitoring, containerPort: 10022}]
              readinessProbe: *orchid

  scheduler:
    restartOn: *configs
    template:
      spec:
        <<: *pod
        containers:
          - <<: &server
              name: ytserver
              image: ytsaurus/ytsaurus:stable
              volumeMounts: *mounts
              readinessProbe: *orchid
            command: [/usr/bin/ytserver-scheduler, --config, /config/ytserver-scheduler.yson]
            ports: [{name: rpc, containerPort: 9011}, {name: monitoring, containerPort: 10011}]

    # Registers the token, by its hash, for a superuser.
    initUser:
      template:
        spec:
          volumes: &volumes [{name: config, configMap: {name: yt-config}}]
          containers:
            - <<: &client
                name: yt
                command: [sh, -ec]
                volumeMounts: *mounts
                env:
                  - {name: YT_DRIVER_CONFIG_PATH, value: /config/client.yson}
                  - {name: YT_TOKEN, value: $(SHARDWRIGHT_TOKEN)}
              args:
                - |
                  user=operation_archivarius hash=$(printf %s "$YT_TOKEN" | sha256sum | cut -d' ' -f1)
                  /usr/bin/yt create user --attributes "{name=\"$user\"}" --ignore-existing
                  /usr/bin/yt create map_node "//sys/cypress_tokens/$hash" --ignore-existing
                  /usr/bin/yt set "//sys/cypress_tokens/$hash/@user" "$user"
                  # Adding a member twice is an error; any other must not be passed over.
                  /usr/bin/yt add-member "$user" superusers || /usr/bin/yt get "//sys/users/$user/@member_of" | grep -qw superusers

    archive:
      template:
        spec:
          volumes: *volumes
          containers:
            - <<: *client
              args:
                - |
                  tool=/usr/bin/init_operations_archive
                  [ -x $tool ] || tool=/usr/bin/init_operation_archive # in older images
                  $tool --force --latest --proxy "$SHARDWRIGHT_HTTP_HOST"
                  config=//sys/cluster_nodes/@config
                  [ "$(/usr/bin/yt exists $config)" = true ] || /usr/bin/yt set $config '{}'
                  # Only this one key, so that the rest of a config that exists stays.
                  /usr/bin/yt set --recursive "$config/%true/job_agent/enable_job_reporter" %true

  exec:
    - name: discovery
      replicas: 1
      dependsOn: []
      restartOn: *configs
      template:
        spec:
          <<: *pod
          containers:
            - <<: *server
              command: [/usr/bin/ytserver-discovery, --config, /config/ytserver-discovery.yson]
              ports: [{name: rpc, containerPort: 9020}, {name: monitoring, containerPort: 10020}]

    - name: data-nodes
      replicas: 3
      storage: {size: 100Gi}
      restartOn: *configs
      template:
        spec:
          <<: *pod
          containers:
            - <<: *server
              command: [/usr/bin/ytserver-node, --config, /config/ytserver-data-node.yson]
              ports: [{name: rpc, containerPort: 9012}, {name: monitoring, containerPort: 10012}]

    - name: exec-nodes
      replicas: 1
      storage: {size: 50Gi}
      restartOn: *configs
      template:
        spec:
          <<: *pod
          containers:
            - <<: *server
              command: [/usr/bin/ytserver-node, --config, /config/ytserver-exec-node.yson]
              ports: [{name: rpc, containerPort: 9029}, {name: monitoring, containerPort: 10029}]

    - name: agents
      replicas: 1
      restartOn: *configs
      template:
        spec:
          <<: *pod
          containers:
            - <<: *server
              command: [/usr/bin/ytserver-controller-agent, --config, /config/ytserver-controller-agent.yson]
              ports: [{name: rpc, containerPort: 9014}, {name: monitoring, containerPort: 10014}]

    - name: http
      replicas: 1
      restartOn: *configs
      template:
        spec:
          <<: *pod
          containers:
            - <<: *server
              command: [/usr/bin/ytserver-http-proxy, --config, /config/ytserver-http-proxy.yson]
              ports: [{name: http, containerPort: 80}, {name: rpc, containerPort: 9016}, {name: monitoring, containerPort: 10016}]

    - name: rpc
      replicas: 1
      restartOn: *configs
      template:
        spec:
          <<: *pod
          containers:
            - <<: *server
              command: [/usr/bin/ytserver-proxy, --config, /config/ytserver-rpc-proxy.yson]
              ports: [{name: rpc, containerPort: 9013}, {name: monitoring, containerPort: 10013}]

  jobs:
    - name: unlock
      dependsOn: [master]
      template:
        spec:
          volumes: *volumes
          containers: [{<<: *client, args: [/usr/bin/yt remove --force //sys/@provision_lock]}]

    - name: enter-safe-mode
      run: BeforeUpdate
      dependsOn: [master]
      template:
        spec:
          volumes: *volumes
          containers: [{<<: *client, args: ["/usr/bin/yt set //sys/@enable_safe_mode %true"]}]

    - name: leave-safe-mode
      run: AfterUpdate
      dependsOn: [master]
      template:
        spec:
          volumes: *volumes
          containers: [{<<: *client, args: ["/usr/bin/yt set //sys/@enable_safe_mode %false"]}]
