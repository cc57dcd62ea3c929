# Merged into every Job. A job's own file gives its arguments and settings.
apiVersion: batch/v1
kind: Job
metadata:
  name: every-job
spec:
  backoffLimit: 3
  ttlSecondsAfterFinished: 604800  # a week; the run folder stays on the claim
  # The new pod waits until the old one has saved and let go of the run folder.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Pre-emption, eviction and interruption cost no retry: the next pod resumes.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {containerName: job, operator: In, values: [130, 143]}
      # Bad input and failed checks would end the same way again.
      - action: FailJob
        onExitCodes: {containerName: job, operator: In, values: [2, 3]}
      # So would a pod that is killed for memory, which shows as OOMKilled.
      - action: FailJob
        onExitCodes: {containerName: job, operator: In, values: [137]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 300
      automountServiceAccountToken: false
      # A Service named strop-something would add STROP_ variables, which read as settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch  # or each mount would walk every file of the claim
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: job
          image: strop
          imagePullPolicy: Always  # or a node would keep the old code of a tag that was pushed again
          # For one GPU. Make multiplies them by GPUS or TP.
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {cpu: "8", memory: 96Gi}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          env:
            # A sandboxed or pinned pod has no cgroup quota for the job to find.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
            - name: STROP_MEMORY_LIMIT
              valueFrom:
                resourceFieldRef: {resource: limits.memory}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: strop-hub, key: token, optional: true}
            - name: STROP_API_KEY
              valueFrom:
                secretKeyRef: {name: strop-engine, key: key, optional: true}
          volumeMounts:
            - {name: workspace, mountPath: /workspace}
            - {name: settings, mountPath: /etc/strop, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /home/strop}
      volumes:
        - name: workspace
          persistentVolumeClaim: {claimName: strop}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
        - {name: tmp, emptyDir: {}}
        - {name: home, emptyDir: {}}
