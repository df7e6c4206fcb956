groups:
  - name: shardwright
    rules:
      - alert: ShardwrightOperatorDown
        expr: absent(shardwright_operator_active == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No operator is active, so no failed leader would be replaced."

      - alert: ShardwrightNoLeader
        # When every tablet is down, only the operator is left to say so.
        expr: |
          (
            max by (namespace, shard) (shardwright_tablet_role{role="leader"})
            or max by (namespace, shard) (label_replace(
              shardwright_component_state{kind="Shard", component="leadership", state!="Ready"} * 0,
              "shard", "$1", "name", "(.*)"))
          ) == 0
          unless on (namespace, shard) label_replace(shardwright_resource_expects_no_leader{kind="Shard"} == 1, "shard", "$1", "name", "(.*)")
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No tablet leads. See kubectl shardwright status shard/{{ $labels.shard }} -n {{ $labels.namespace }}"

      - alert: ShardwrightNotWritable
        expr: |
          max by (namespace, name) (shardwright_resource_condition{kind="Shard", condition="Writable"}) == 0
          unless on (namespace, name) shardwright_resource_expects_no_leader{kind="Shard"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "It takes no writes. See kubectl shardwright status shard/{{ $labels.name }} -n {{ $labels.namespace }}"

      - alert: ShardwrightWarning
        expr: max by (namespace, name) (shardwright_resource_condition{kind="Shard", condition="Warning"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A disk is filling, or the like. See kubectl shardwright status shard/{{ $labels.name }} -n {{ $labels.namespace }}"

      - alert: ShardwrightStalled
        expr: max by (namespace, kind, name) (shardwright_resource_condition{condition="Stalled"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "It waits for somebody to act. See kubectl shardwright status {{ $labels.kind }}/{{ $labels.name }} -n {{ $labels.namespace }}"

      - alert: ShardwrightUnhealthy
        expr: |
          max by (namespace, kind, name) (shardwright_resource_condition{condition="Healthy"}) == 0
          unless on (namespace, kind, name) shardwright_resource_expects_no_leader == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A part does not work. See kubectl shardwright status {{ $labels.kind }}/{{ $labels.name }} -n {{ $labels.namespace }}"

      - alert: ShardwrightFollowerLagging
        expr: max by (namespace, shard) (shardwright_tablet_lag_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A follower is over a minute behind. See kubectl shardwright status shard/{{ $labels.shard }} -n {{ $labels.namespace }}"

      - alert: ShardwrightDiskNearlyFull
        expr: min by (namespace, shard) (shardwright_tablet_disk_free_bytes / shardwright_tablet_disk_bytes) < 0.05
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A disk is over 95% full. Raise storage.size or storage.growTo."

      - alert: ShardwrightConnectionsNearLimit
        expr: max by (namespace, shard) (sum without (state) (shardwright_postgres_connections) / shardwright_postgres_max_connections) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 90% of max_connections are in use. Raise it, or open fewer."

      - alert: ShardwrightLongTransaction
        expr: max by (namespace, shard) (shardwright_postgres_longest_transaction_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A transaction has been open for an hour, and holds up vacuum. See pg_stat_activity: kubectl shardwright connect {{ $labels.shard }} --admin -n {{ $labels.namespace }}"

      - alert: ShardwrightWraparoundNear
        expr: max by (namespace, shard) (shardwright_postgres_transaction_id_age) > 1e9
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Half of the transaction ids are used, and writes stop when all are. Run VACUUM: kubectl shardwright connect {{ $labels.shard }} --admin -n {{ $labels.namespace }}"

      - alert: ShardwrightSlotHoldsLog
        expr: max by (namespace, shard, slot) (shardwright_postgres_slot_kept_bytes / ignoring (slot) group_left shardwright_tablet_disk_bytes) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A replication slot keeps a quarter of the disk in log. Bring its consumer back, or drop it."

      - alert: ShardwrightMemoryNearLimit
        expr: |
          max by (namespace, shard) (
            shardwright_valkey_memory_bytes / (shardwright_valkey_max_memory_bytes > 0)
            unless increase(shardwright_valkey_evictions_total[1h]) > 0
          ) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Valkey is over 90% of maxmemory, and evicts nothing. Raise the limit, or delete keys."

      - alert: ShardwrightQuotaNearlyUsed
        expr: max by (namespace, shard) (shardwright_etcd_size_bytes / (shardwright_etcd_quota_bytes > 0)) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "etcd is over 80% of its quota. Raise quota-backend-bytes, or delete keys and compact."

      - alert: ShardwrightNotBackedUp
        expr: |
          max by (namespace, kind, name) (shardwright_resource_condition{condition="BackedUp"}) == 0
          unless on (namespace, kind, name) shardwright_resource_expects_no_leader == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Backups do not work. See kubectl shardwright status {{ $labels.kind }}/{{ $labels.name }} -n {{ $labels.namespace }}"

      - alert: ShardwrightBackupOld
        # For a daily schedule.
        expr: |
          max by (namespace, name) (shardwright_backup_age_seconds{kind="Shard"}) > 26 * 3600
          unless on (namespace, name) shardwright_resource_expects_no_leader{kind="Shard"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The last backup is over 26 hours old. See kubectl shardwright status shard/{{ $labels.name }} -n {{ $labels.namespace }}"

      - alert: ShardwrightArchiveLagging
        expr: max by (namespace, shard) (shardwright_tablet_archive_lag_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Recent writes are not in the store. See kubectl shardwright status shard/{{ $labels.shard }} -n {{ $labels.namespace }}"

      - alert: ShardwrightVerificationFailed
        expr: max by (namespace, name) (shardwright_backup_verification_failed{kind="Shard"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "A backup does not restore. See kubectl shardwright backups shard/{{ $labels.name }} -n {{ $labels.namespace }}"

      - alert: ShardwrightCertificateInvalid
        expr: max by (namespace, name) (shardwright_resource_condition{kind="Shard", condition="CertificateValid"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A certificate is near its end, or a new one cannot be used. See kubectl shardwright status shard/{{ $labels.name }} -n {{ $labels.namespace }}"

      - alert: ShardwrightPoolerClientsWaiting
        expr: max by (namespace, shard) (shardwright_pooler_longest_wait_seconds) > 10
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Clients wait in the pooler: its pools are full, or it finds no leader. See kubectl shardwright status shard/{{ $labels.shard }} -n {{ $labels.namespace }}"

      - alert: ShardwrightRouterPaused
        expr: min by (namespace, router, shard) (min_over_time(shardwright_router_paused[1m])) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Router {{ $labels.router }} finds no leader of the shard, whose statements wait. See kubectl shardwright status shard/{{ $labels.shard }} -n {{ $labels.namespace }}"

      - alert: ShardwrightRouterClientsWaiting
        expr: sum by (namespace, group) (shardwright_router_clients{state="waiting"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Clients of {{ $labels.group }} keep waiting in its router. Shorten their transactions, or raise max_connections"

      - alert: ShardwrightUnitsPending
        expr: max by (namespace, kind, name) (shardwright_pending_units) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Some units have no pod. See kubectl shardwright status {{ $labels.kind }}/{{ $labels.name }} -n {{ $labels.namespace }}"

      - alert: ShardwrightWritesFailing
        expr: sum(rate(shardwright_api_writes_total{result="failed"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The API server keeps refusing the operator. See the operator's log."
