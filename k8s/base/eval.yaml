apiVersion: v1
kind: ConfigMap
metadata:
  name: strop-eval
  labels: {app.kubernetes.io/component: eval}
data:
  settings.yaml: |
    eval_rows: 1000
---
apiVersion: batch/v1
kind: Job
metadata:
  name: strop-eval
  labels: {app.kubernetes.io/component: eval}
spec:
  template:
    spec:
      containers:
        - name: job
          args: [eval, --config=/etc/strop/settings.yaml, "--out=runs/eval/$(JOB_NAME)-$(JOB_UID)"]
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {cpu: "8", memory: 96Gi}
      volumes:
        - name: settings
          configMap: {name: strop-eval}
