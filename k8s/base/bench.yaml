apiVersion: v1
kind: ConfigMap
metadata:
  name: strop-bench
  labels: {app.kubernetes.io/component: bench}
data:
  settings.yaml: |
    # The keys of `strop bench --help`.
---
apiVersion: batch/v1
kind: Job
metadata:
  name: strop-bench
  labels: {app.kubernetes.io/component: bench}
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/component: bench}
    spec:
      containers:
        - name: job
          args: [bench, --config=/etc/strop/settings.yaml]
      volumes:
        - name: settings
          configMap: {name: strop-bench}
