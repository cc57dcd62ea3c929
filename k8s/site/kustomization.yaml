# An example of your own overlay. Copy this folder, change what differs, delete the rest, and give Make OVERLAY=FOLDER.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  # The path from this folder to k8s/overlays/nvidia, amd or amd-root. Mend it when you move the folder.
  - ../overlays/nvidia
  # Whatever you add is applied before each Job.
  - service-account.yaml

namespace: ml  # it must exist

images:
  # What `make image IMAGE=... PUSH=1` has pushed. `digest:` in place of `newTag:` pins it.
  - {name: strop, newName: your-registry/strop, newTag: cuda}

patches:
  # The claim is created once, and never changed. Several nodes, or Jobs at the same time, need ReadWriteMany and the
  # class of a shared file system that has file locks and that user 1000 may write to.
  - target: {kind: PersistentVolumeClaim}
    patch: |
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: strop}
      spec:
        storageClassName: fast
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Ti}

  # Every Job. Add `name: strop-qat` to the target for one alone.
  - target: {kind: Job}
    patch: |
      apiVersion: batch/v1
      kind: Job
      metadata: {name: every-job}
      spec:
        activeDeadlineSeconds: 86400  # the job then saves and fails, and the same command resumes it
        template:
          spec:
            serviceAccountName: strop
            # kubectl create secret docker-registry strop-registry ...
            imagePullSecrets: [{name: strop-registry}]
            # `kubectl get nodes -L nvidia.com/gpu.product` lists them. On AMD it is amd.com/gpu.product-name.
            nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
            containers:
              - name: job
                # For one GPU. Make multiplies them by GPUS or TP, and DRY_RUN=1 checks the limit of memory.
                resources:
                  requests: {cpu: "8", memory: 64Gi}
                  limits: {cpu: "16", memory: 128Gi}
