apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - {name: strop, newName: strop, newTag: rocm}
patches:
  - target: {kind: Job}
    patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: {name: every-job}
      spec:
        template:
          spec:
            nodeSelector: {feature.node.kubernetes.io/amd-gpu: "true"}
            tolerations: [{key: amd.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: job
                # A GPU that cannot be used is then an error, and not a run on the CPU.
                env: [{name: STROP_DEVICE, value: cuda}]
                resources:
                  limits: {amd.com/gpu: 1}
