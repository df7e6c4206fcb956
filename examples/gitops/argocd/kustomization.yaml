# Add this directory to the `components` of the kustomization that installs Argo CD.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: argocd-cm
    behavior: merge
    options: {disableNameSuffixHash: true}
    files:
      - resource.customizations.health.shardwright.io_Cluster=health.lua
      - resource.customizations.health.shardwright.io_Shard=health.lua
      - resource.customizations.health.shardwright.io_Scheduler=health.lua
      - resource.customizations.health.shardwright.io_Switchover=health.lua
      - resource.customizations.health.shardwright.io_Rebalance=health.lua
      - resource.customizations.health.shardwright.io_Workload=health.lua
