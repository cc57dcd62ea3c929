apiVersion: v1
kind: ConfigMap
metadata:
  name: strop-draft
  labels: {app.kubernetes.io/component: draft}
data:
  settings.yaml: |
    block_size: 8
---
apiVersion: batch/v1
kind: Job
metadata:
  name: strop-draft
  labels: {app.kubernetes.io/component: draft}
spec:
  template:
    spec:
      containers:
        - name: job
          args: [draft, --config=/etc/strop/settings.yaml, "--out=runs/draft/$(JOB_NAME)-$(JOB_UID)"]
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {cpu: "8", memory: 96Gi}
      volumes:
        - name: settings
          configMap: {name: strop-draft}
