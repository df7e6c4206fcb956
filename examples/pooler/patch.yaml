# Adds a pooler to examples/full.yaml: kubectl patch cluster shop --type json --patch-file examples/pooler/patch.yaml
- op: add
  path: /spec/tablets/0/pooler
  value: {image: "pgbouncer:1"} # the sandbox's; any image with pgbouncer on its PATH will do
