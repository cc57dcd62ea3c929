# Turns sft, draft and qat into Jobs of two nodes. Add `components: [../../nodes]` to an overlay; Make does so for NODES.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [service.yaml, network-policies.yaml]
patches:
  - target: {kind: Job, labelSelector: "app.kubernetes.io/component in (sft,draft,qat)"}
    path: indexed.yaml
  - target: {kind: PersistentVolumeClaim, labelSelector: app.kubernetes.io/component=storage}
    patch: |
      - {op: replace, path: /spec/accessModes, value: [ReadWriteMany]}
