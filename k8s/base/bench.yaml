apiVersion: v1
kind: ConfigMap
metadata:
  name: strop-bench
  labels: {app.kubernetes.io/component: bench}
data:
  settings.yaml: |
    global_heads: [0.25]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: strop-bench
  labels: {app.kubernetes.io/component: bench}
spec:
  template:
    spec:
      containers:
        - name: job
          args: [bench, --config=/etc/strop/settings.yaml, "--out=runs/bench/$(JOB_NAME)-$(JOB_UID)"]
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {cpu: "8", memory: 96Gi}
      volumes:
        - name: settings
          configMap: {name: strop-bench}
