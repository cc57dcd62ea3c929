apiVersion: v1
kind: ConfigMap
metadata:
  name: strop-live
  labels: {app.kubernetes.io/component: live}
data:
  settings.yaml: |
    engine: auto
---
apiVersion: batch/v1
kind: Job
metadata:
  name: strop-live
  labels: {app.kubernetes.io/component: live}
spec:
  template:
    spec:
      containers:
        - name: job
          args: [live, --config=/etc/strop/settings.yaml, "--out=runs/live/$(JOB_NAME)-$(JOB_UID)"]
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {cpu: "8", memory: 96Gi}
      volumes:
        - name: settings
          configMap: {name: strop-live}
