# Without this, a patch replaces a whole list, and so drops every tablet group that it does not name.
# It takes the place of Kustomize's own schema: keep built-in kinds that you patch in another kustomization.
definitions:
  io.shardwright.v1alpha1.Cluster:
    x-kubernetes-group-version-kind: [{group: shardwright.io, version: v1alpha1, kind: Cluster}]
    properties:
      spec:
        properties:
          master: {$ref: "#/definitions/part"}
          scheduler: {$ref: "#/definitions/part"}
          secrets: {$ref: "#/definitions/named"}
          tablets: {$ref: "#/definitions/named"}
          exec: {$ref: "#/definitions/named"}
          jobs: {$ref: "#/definitions/named"}
  named:
    type: array
    x-kubernetes-patch-strategy: merge
    x-kubernetes-patch-merge-key: name
    items: {$ref: "#/definitions/part"}
  # Anything with a name; each has only some of these fields.
  part:
    properties:
      keys: {$ref: "#/definitions/named"}
      pools: {$ref: "#/definitions/named"}
      initUser: {$ref: "#/definitions/part"}
      archive: {$ref: "#/definitions/part"}
      template: {$ref: "#/definitions/part"}
      spec: {$ref: "#/definitions/part"}
      containers: {$ref: "#/definitions/named"}
      initContainers: {$ref: "#/definitions/named"}
      volumes: {$ref: "#/definitions/named"}
      env: {$ref: "#/definitions/named"}
