apiVersion: v1
kind: ConfigMap
metadata:
  name: strop-live
  labels: {app.kubernetes.io/component: live}
data:
  settings.yaml: |
    # The keys of `strop live --help`.
---
apiVersion: batch/v1
kind: Job
metadata:
  name: strop-live
  labels: {app.kubernetes.io/component: live}
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/component: live}
    spec:
      containers:
        - name: job
          args: [live, --config=/etc/strop/settings.yaml]
      volumes:
        - name: settings
          configMap: {name: strop-live}
