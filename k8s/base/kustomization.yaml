apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {app.kubernetes.io/name: strop}
    includeTemplates: true
resources:
  - storage.yaml
  - qat.yaml
  - sft.yaml
  - draft.yaml
  - live.yaml
  - bench.yaml
  - eval.yaml
  - pipeline.yaml
patches:
  - path: every-job.yaml
    target: {kind: Job}
