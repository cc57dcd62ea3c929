# For ROCm nodes where a non-root user cannot open the GPU or compile kernels. Needs Pod Security `baseline`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../amd]
patches:
  - target: {kind: Job}
    patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: {name: every-job}
      spec:
        template:
          spec:
            securityContext: {runAsNonRoot: false, runAsUser: 0, runAsGroup: 0}
            containers:
              - name: job
                # For the folders that pods of user 1000 have left on the claim.
                securityContext: {capabilities: {add: [DAC_OVERRIDE]}}
