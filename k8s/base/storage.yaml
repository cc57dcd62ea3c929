# Holds runs/, data/ and cache/. Jobs on several nodes at once need ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: strop
  labels: {app.kubernetes.io/component: storage}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 500Gi}
