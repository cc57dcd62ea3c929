apiVersion: v1
kind: ConfigMap
metadata:
  name: strop-qat
  labels: {app.kubernetes.io/component: qat}
data:
  settings.yaml: |
    layers: [7, 8]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: strop-qat
  labels: {app.kubernetes.io/component: qat}
spec:
  template:
    spec:
      containers:
        - name: job
          args: [qat, --config=/etc/strop/settings.yaml, "--out=runs/qat/$(JOB_NAME)-$(JOB_UID)"]
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {cpu: "8", memory: 96Gi}
      volumes:
        - name: settings
          configMap: {name: strop-qat}
