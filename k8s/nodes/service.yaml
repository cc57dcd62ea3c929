# Gives each pod of an Indexed Job the name JOB-INDEX.strop-nodes.
apiVersion: v1
kind: Service
metadata:
  name: strop-nodes
  labels: {app.kubernetes.io/name: strop, app.kubernetes.io/component: nodes}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: strop}
