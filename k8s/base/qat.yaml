apiVersion: v1
kind: ConfigMap
metadata:
  name: strop-qat
  labels: {app.kubernetes.io/component: qat}
data:
  settings.yaml: |
    # The keys of `strop qat --help`.
---
apiVersion: batch/v1
kind: Job
metadata:
  name: strop-qat
  labels: {app.kubernetes.io/component: qat}
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/component: qat}
    spec:
      containers:
        - name: job
          args: [qat, --config=/etc/strop/settings.yaml]
      volumes:
        - name: settings
          configMap: {name: strop-qat}
