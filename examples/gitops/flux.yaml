# The operator, and then the Cluster, from a repository of yours that holds the chart and these directories.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata: {name: platform, namespace: flux-system}
spec:
  interval: 1m
  url: https://git.example.com/platform.git
  ref: {branch: main}
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata: {name: shardwright, namespace: flux-system}
spec:
  interval: 10m
  releaseName: shardwright
  targetNamespace: shardwright-system
  install: {createNamespace: true}
  chart:
    spec:
      chart: ./charts/shardwright
      sourceRef: {kind: GitRepository, name: platform}
  values:
    image: {repository: registry.example.com/shardwright}
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: orders, namespace: flux-system}
spec:
  interval: 10m
  # Until the chart has installed the CRDs.
  retryInterval: 30s
  sourceRef: {kind: GitRepository, name: platform}
  path: ./examples/gitops/production
  targetNamespace: default
  prune: true
  wait: true
  timeout: 15m
  # Flux applies no commit while it waits for health, so a hold that only a commit can end has to end the wait.
  healthCheckExprs:
    - &health
      apiVersion: shardwright.io/v1alpha1
      kind: Cluster
      current: >-
        has(status.conditions) && status.conditions.exists(c, c.type == 'Ready' &&
        (c.status == 'True' || c.reason in ['Stopped', 'WaitingForWindow']))
      failed: >-
        has(status.conditions) && status.conditions.exists(c, c.status == 'True' && (c.type == 'Stalled' ||
        (c.type == 'Reconciling' && c.reason in
        ['UpdateHeld', 'CutOverHeld', 'Paused', 'OlderAgent', 'SecretMissing', 'PoolMissing', 'NoSafeLeader'])))
    - {<<: *health, kind: Shard}
    - {<<: *health, kind: Scheduler}
