# What an agent of release 0.1 creates on the node admission-home. Such agents run under today's
# admission policies during an update, and after a rollback, so this file never changes.
metadata:
  generateName: reslice-placeholder-
  namespace: reslice-system
  labels: {reslice.dev/placeholder: ad65a1c1e27bf076}
spec:
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
        - matchFields:
          - key: metadata.name
            operator: In
            values: [admission-home]
  tolerations:
  - {operator: Exists}
  priorityClassName: reslice-placeholder
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  enableServiceLinks: false
  volumes:
  - name: absent
    configMap: {name: reslice-never-create-this}
  containers:
  - name: placeholder
    image: reslice:0.1.0
    imagePullPolicy: Never
    resources:
      limits: {nvidia.com/mig-1g.10gb: 2}
    volumeMounts:
    - {name: absent, mountPath: /absent}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities:
        drop: [ALL]
      readOnlyRootFilesystem: true
      runAsNonRoot: true
      seccompProfile: {type: RuntimeDefault}
