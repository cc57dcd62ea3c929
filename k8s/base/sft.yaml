apiVersion: v1
kind: ConfigMap
metadata:
  name: strop-sft
  labels: {app.kubernetes.io/component: sft}
data:
  settings.yaml: |
    epochs: 2
---
apiVersion: batch/v1
kind: Job
metadata:
  name: strop-sft
  labels: {app.kubernetes.io/component: sft}
spec:
  template:
    spec:
      containers:
        - name: job
          args: [sft, --config=/etc/strop/settings.yaml, "--out=runs/sft/$(JOB_NAME)-$(JOB_UID)"]
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {cpu: "8", memory: 96Gi}
      volumes:
        - name: settings
          configMap: {name: strop-sft}
