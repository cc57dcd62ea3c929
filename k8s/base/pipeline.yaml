apiVersion: v1
kind: ConfigMap
metadata:
  name: strop-pipeline
  labels: {app.kubernetes.io/component: pipeline}
data:
  settings.yaml: |
    # The keys of `strop pipeline --help`.
---
apiVersion: batch/v1
kind: Job
metadata:
  name: strop-pipeline
  labels: {app.kubernetes.io/component: pipeline}
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/component: pipeline}
    spec:
      containers:
        - name: job
          args: [pipeline, --config=/etc/strop/settings.yaml]
      volumes:
        - name: settings
          configMap: {name: strop-pipeline}
