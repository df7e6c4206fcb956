apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [cluster.yaml]
# Kustomize knows nothing of a Cluster. These two files tell it where images and names are, and how lists merge.
configurations: [shardwright-fields.yaml]
openapi: {path: shardwright-schema.yaml}
