# For another number of nodes, change the first three values and --nodes.
- {op: add, path: /spec/completions, value: 2}
- {op: add, path: /spec/parallelism, value: 2}
# All pods end together, so four attempts are four failed pods a node.
- {op: replace, path: /spec/backoffLimit, value: 7}
- {op: add, path: /spec/completionMode, value: Indexed}
# Node 0 has the verdict. A pod that replaces another after that would wait for it in vain.
- {op: add, path: /spec/successPolicy, value: {rules: [{succeededIndexes: "0"}]}}
- {op: add, path: /spec/template/spec/subdomain, value: strop-nodes}
- op: add
  path: /spec/template/spec/containers/0/env/-
  value: {name: JOB_NAME, valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --nodes=2}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: "--node-rank=$(JOB_COMPLETION_INDEX)"}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: "--leader=$(JOB_NAME)-0.strop-nodes"}
