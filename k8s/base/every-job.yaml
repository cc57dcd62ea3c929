# Merged into every Job. A job's own file gives its arguments, settings and resources.
apiVersion: batch/v1
kind: Job
metadata:
  name: every-job
spec:
  backoffLimit: 3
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
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: job
          image: strop
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          env:
            # Both are the same for all pods of a Job, and the uid is new for each submission.
            - name: JOB_NAME
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
            - name: JOB_UID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
            # A sandboxed or pinned pod has no cgroup quota for the job to find.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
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
      volumes:
        - name: workspace
          persistentVolumeClaim: {claimName: strop}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
