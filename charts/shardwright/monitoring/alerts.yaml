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

      - alert: ShardwrightNotBackedUp
        expr: max by (namespace, kind, name) (shardwright_resource_condition{condition="BackedUp"}) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Backups do not work. See kubectl shardwright status {{ $labels.kind }}/{{ $labels.name }} -n {{ $labels.namespace }}"

      - alert: ShardwrightBackupOld
        # For a daily schedule.
        expr: max by (namespace, name) (shardwright_backup_age_seconds{kind="Shard"}) > 26 * 3600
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
