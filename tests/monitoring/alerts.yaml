# promtool test rules
rule_files: [../../charts/shardwright/monitoring/alerts.yaml]
tests:
  - name: a failover pages nobody, and a shard that stays without a leader does
    interval: 1m
    input_series:
      - {series: 'shardwright_tablet_role{namespace="a", shard="db", tablet="db-0", role="leader"}', values: 1 0 0 0 0 0}
      - {series: 'shardwright_tablet_role{namespace="a", shard="db", tablet="db-1", role="leader"}', values: 0 0 1 1 0 0}
    alert_rule_test:
      - {alertname: ShardwrightNoLeader, eval_time: 3m}
      - alertname: ShardwrightNoLeader
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, shard: db}
            exp_annotations: {summary: No tablet leads. See kubectl shardwright status shard/db -n a}

  - name: a shard whose every tablet is down pages too
    interval: 1m
    input_series:
      - {series: 'shardwright_component_state{namespace="a", kind="Shard", name="db", component="leadership", state="Pending"}', values: 1 1 1}
    alert_rule_test:
      - alertname: ShardwrightNoLeader
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, shard: db}
            exp_annotations: {summary: No tablet leads. See kubectl shardwright status shard/db -n a}

  - name: a standby alone is no operator
    interval: 1m
    input_series:
      - {series: 'shardwright_operator_active{pod="a"}', values: 1 1 1 1 0 0 0}
      - {series: 'shardwright_operator_active{pod="b"}', values: 0x6}
    alert_rule_test:
      - {alertname: ShardwrightOperatorDown, eval_time: 3m}
      - alertname: ShardwrightOperatorDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No operator is active, so no failed leader would be replaced."}

  - name: a stall stays one alert when the operators change places
    interval: 1m
    input_series:
      - {series: 'shardwright_resource_condition{pod="a", namespace="a", kind="Cluster", name="shop", condition="Stalled"}', values: 1 1 1 stale}
      - {series: 'shardwright_resource_condition{pod="b", namespace="a", kind="Cluster", name="shop", condition="Stalled"}', values: _ _ _ 1 1 1}
    alert_rule_test:
      - alertname: ShardwrightStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, kind: Cluster, name: shop}
            exp_annotations: {summary: It waits for somebody to act. See kubectl shardwright status Cluster/shop -n a}

  - name: a store's hiccup pages nobody, and an archive that stays behind does
    interval: 1m
    input_series:
      - {series: 'shardwright_tablet_archive_lag_seconds{namespace="a", shard="db", tablet="db-0"}', values: 2 62 2 62 122 182}
    alert_rule_test:
      - {alertname: ShardwrightArchiveLagging, eval_time: 4m}
      - alertname: ShardwrightArchiveLagging
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, shard: db}
            exp_annotations: {summary: Recent writes are not in the store. See kubectl shardwright status shard/db -n a}

  - name: an old backup and a failed verification are told once, for the shard and not for its Cluster too
    interval: 1m
    input_series:
      - {series: 'shardwright_backup_age_seconds{namespace="a", kind="Shard", name="shop-db"}', values: 93500+60x8}
      - {series: 'shardwright_backup_age_seconds{namespace="a", kind="Cluster", name="shop"}', values: 93500+60x8}
      - {series: 'shardwright_backup_verification_failed{namespace="a", kind="Shard", name="shop-db"}', values: 0 1}
    alert_rule_test:
      - {alertname: ShardwrightBackupOld, eval_time: 6m}
      - alertname: ShardwrightBackupOld
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: a, name: shop-db}
            exp_annotations: {summary: The last backup is over 26 hours old. See kubectl shardwright status shard/shop-db -n a}
      - alertname: ShardwrightVerificationFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, name: shop-db}
            exp_annotations: {summary: A backup does not restore. See kubectl shardwright backups shard/shop-db -n a}

  - name: a certificate that stays in trouble is told once, for the shard and not for its Cluster too
    interval: 1m
    input_series:
      - {series: 'shardwright_resource_condition{namespace="a", kind="Shard", name="shop-db", condition="CertificateValid"}', values: 1 0x6}
      - {series: 'shardwright_resource_condition{namespace="a", kind="Cluster", name="shop", condition="CertificateValid"}', values: 1 0x6}
    alert_rule_test:
      - {alertname: ShardwrightCertificateInvalid, eval_time: 5m}
      - alertname: ShardwrightCertificateInvalid
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, name: shop-db}
            exp_annotations:
              summary: A certificate is near its end, or a new one cannot be used. See kubectl shardwright status shard/shop-db -n a

  - name: a standby pages nobody until it has lost its server
    interval: 1m
    input_series:
      - {series: 'shardwright_resource_expects_no_leader{namespace="a", kind="Shard", name="db"}', values: 1x20 0x10}
      - {series: 'shardwright_tablet_role{namespace="a", shard="db", tablet="db-0", role="leader"}', values: 0x30}
      - {series: 'shardwright_resource_condition{namespace="a", kind="Shard", name="db", condition="Writable"}', values: 0x30}
      - {series: 'shardwright_resource_condition{namespace="a", kind="Shard", name="db", condition="Healthy"}', values: 0x30}
    alert_rule_test:
      - {alertname: ShardwrightNoLeader, eval_time: 20m}
      - {alertname: ShardwrightNotWritable, eval_time: 20m}
      - {alertname: ShardwrightUnhealthy, eval_time: 20m}
      - alertname: ShardwrightNoLeader
        eval_time: 23m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: a, shard: db}
            exp_annotations: {summary: No tablet leads. See kubectl shardwright status shard/db -n a}

  - name: each engine's figures raise their alert for the shard that is near its limit, and for no other
    interval: 1m
    input_series:
      - {series: 'shardwright_tablet_disk_bytes{namespace="a", shard="db", tablet="db-0"}', values: 1000x20}
      - {series: 'shardwright_tablet_disk_free_bytes{namespace="a", shard="db", tablet="db-0"}', values: 40x20}
      - {series: 'shardwright_postgres_slot_kept_bytes{namespace="a", shard="db", tablet="db-0", slot="cdc"}', values: 300x20}
      - {series: 'shardwright_postgres_slot_kept_bytes{namespace="a", shard="db", tablet="db-0", slot="well"}', values: 1x20}
      - {series: 'shardwright_postgres_connections{namespace="a", shard="db", tablet="db-0", state="idle"}', values: 60x20}
      - {series: 'shardwright_postgres_connections{namespace="a", shard="db", tablet="db-0", state="active"}', values: 35x20}
      - {series: 'shardwright_postgres_max_connections{namespace="a", shard="db", tablet="db-0"}', values: 100x20}
      - {series: 'shardwright_valkey_memory_bytes{namespace="a", shard="full"}', values: 95x20}
      - {series: 'shardwright_valkey_max_memory_bytes{namespace="a", shard="full"}', values: 100x20}
      - {series: 'shardwright_valkey_memory_bytes{namespace="a", shard="cache"}', values: 95x20}
      - {series: 'shardwright_valkey_max_memory_bytes{namespace="a", shard="cache"}', values: 100x20}
      - {series: 'shardwright_valkey_evictions_total{namespace="a", shard="cache"}', values: 0+5x20}
      - {series: 'shardwright_valkey_memory_bytes{namespace="a", shard="unlimited"}', values: 95x20}
      - {series: 'shardwright_valkey_max_memory_bytes{namespace="a", shard="unlimited"}', values: 0x20}
      - {series: 'shardwright_pooler_longest_wait_seconds{namespace="a", shard="db"}', values: 30x20}
      - {series: 'shardwright_pooler_longest_wait_seconds{namespace="a", shard="switching"}', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, shard, slot) (ALERTS{alertstate="firing", shard!=""})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ShardwrightDiskNearlyFull", shard="db"}', value: 1}
          - {labels: '{alertname="ShardwrightSlotHoldsLog", shard="db", slot="cdc"}', value: 1}
          - {labels: '{alertname="ShardwrightConnectionsNearLimit", shard="db"}', value: 1}
          - {labels: '{alertname="ShardwrightMemoryNearLimit", shard="full"}', value: 1}
          - {labels: '{alertname="ShardwrightPoolerClientsWaiting", shard="db"}', value: 1}
