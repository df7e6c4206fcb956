apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: postgres, newTag: "18"}
  - {name: valkey/valkey, newTag: "9"}
  - {name: busybox, newTag: "1"}
patches:
  - path: size.yaml
