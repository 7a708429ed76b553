# What an agent of the release, commit fd18ed5, creates on the node admission-home. Such agents run
# under today's admission policies during an update, so this file changes only with a release.
metadata:
  generateName: reslice-placeholder-
  namespace: reslice-system
  labels: {reslice.dev/placeholder: ad65a1c1e27bf076}
  ownerReferences:
  - {apiVersion: v1, kind: Node, name: admission-home, uid: a-uid}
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
  activeDeadlineSeconds: 120
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  enableServiceLinks: false
  imagePullSecrets:
  - {name: reslice_cannot_exist}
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
