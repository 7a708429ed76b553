apiVersion: apps/v1
kind: Deployment
metadata:
  name: reslice-planner
  namespace: reslice-system
spec:
  # One holds the Lease reslice-planner and writes. The other stands by.
  replicas: 2
  strategy:
    type: RollingUpdate
    # Both are named: a default that the server fills in would block a return to Recreate.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: reslice, app.kubernetes.io/component: planner}
  template:
    metadata:
      labels: {app.kubernetes.io/name: reslice, app.kubernetes.io/component: planner}
    spec:
      serviceAccountName: reslice-planner
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {app.kubernetes.io/name: reslice, app.kubernetes.io/component: planner}
      containers:
        - name: planner
          image: reslice:0.1.0
          args: [planner]
          env:
            - {name: RESLICE_PROBE_ADDRESS, value: ":8080"}
            - name: RESLICE_IDENTITY
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: probe, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: probe}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: probe}
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests: {cpu: 100m, memory: 192Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
