apiVersion: v1
kind: ConfigMap
metadata:
  name: strop-draft
  labels: {app.kubernetes.io/component: draft}
data:
  settings.yaml: |
    # The keys of `strop draft --help`.
---
apiVersion: batch/v1
kind: Job
metadata:
  name: strop-draft
  labels: {app.kubernetes.io/component: draft}
spec:
  template:
    metadata:
      labels: {app.kubernetes.io/component: draft}
    spec:
      containers:
        - name: job
          args: [draft, --config=/etc/strop/settings.yaml]
      volumes:
        - name: settings
          configMap: {name: strop-draft}
