apiVersion: v1
kind: ConfigMap
metadata:
  name: strop-eval
  labels: {app.kubernetes.io/component: eval}
data:
  settings.yaml: |
    # The keys of `strop eval --help`.
---
apiVersion: batch/v1
kind: Job
metadata:
  name: strop-eval
  labels: {app.kubernetes.io/component: eval}
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/component: eval}
    spec:
      containers:
        - name: job
          args: [eval, --config=/etc/strop/settings.yaml]
      volumes:
        - name: settings
          configMap: {name: strop-eval}
