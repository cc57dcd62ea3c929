apiVersion: v1
kind: ConfigMap
metadata:
  name: strop-sft
  labels: {app.kubernetes.io/component: sft}
data:
  settings.yaml: |
    # The keys of `strop sft --help`.
---
apiVersion: batch/v1
kind: Job
metadata:
  name: strop-sft
  labels: {app.kubernetes.io/component: sft}
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/component: sft}
    spec:
      containers:
        - name: job
          args: [sft, --config=/etc/strop/settings.yaml]
      volumes:
        - name: settings
          configMap: {name: strop-sft}
