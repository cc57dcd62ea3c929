apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - {name: strop, newName: strop, newTag: cuda}
patches:
  - target: {kind: Job}
    patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: {name: every-job}
      spec:
        template:
          spec:
            nodeSelector: {nvidia.com/gpu.present: "true"}
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: job
                # A GPU that cannot be used is then an error, and not a run on the CPU.
                env: [{name: STROP_DEVICE, value: cuda}]
                resources:
                  limits: {nvidia.com/gpu: 1}
