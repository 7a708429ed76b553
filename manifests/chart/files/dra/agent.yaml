# Generated from base/agent.yaml by `make generate`.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: reslice-agent-dra
  namespace: reslice-system
spec:
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: reslice
      app.kubernetes.io/component: agent
      reslice.dev/backend: dra
  template:
    metadata:
      labels:
        app.kubernetes.io/name: reslice
        app.kubernetes.io/component: agent
        reslice.dev/backend: dra
    spec:
      serviceAccountName: reslice-agent
      priorityClassName: system-node-critical
      hostPID: true
      tolerations:
      - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: nvidia.com/gpu.present
                operator: In
                values:
                - 'true'
              - &id001
                key: reslice.dev/agent
                operator: NotIn
                values:
                - 'false'
              - &id002
                key: nvidia.com/gpu.workload.config
                operator: NotIn
                values:
                - vm-passthrough
                - vm-vgpu
              - &id003
                key: nvidia.com/gpu.deploy.operator-validator
                operator: NotIn
                values:
                - paused-for-driver-upgrade
              - &id004
                key: nvidia.com/gpu.deploy.container-toolkit
                operator: NotIn
                values:
                - paused-for-driver-upgrade
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-10de.present
                operator: In
                values:
                - 'true'
              - *id001
              - *id002
              - *id003
              - *id004
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-0302_10de.present
                operator: In
                values:
                - 'true'
              - *id001
              - *id002
              - *id003
              - *id004
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-0300_10de.present
                operator: In
                values:
                - 'true'
              - *id001
              - *id002
              - *id003
              - *id004
            - matchExpressions:
              - key: cloud.google.com/gke-accelerator
                operator: Exists
              - *id001
              - *id002
              - *id003
              - *id004
      containers:
      - name: agent
        image: reslice:0.1.0
        args:
        - agent
        env:
        - name: RESLICE_NODE
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        - name: RESLICE_KUBELET_DIR
          value: /var/lib/kubelet
        - name: RESLICE_STATE_DIR
          value: /var/lib/reslice
        - name: RESLICE_HOST_ROOT
          value: /driver-root
        - name: RESLICE_PASS_DEVICE_SPECS
          value: 'true'
        - name: RESLICE_STANDBY
          value: 'true'
        - name: RESLICE_MEMORY_LIMIT
          valueFrom:
            resourceFieldRef:
              resource: limits.memory
              divisor: '1'
        - name: RESLICE_PROBE_ADDRESS
          value: :8080
        - name: RESLICE_METRICS_ADDRESS
          value: :8082
        - name: RESLICE_BACKEND
          value: dra
        ports:
        - name: probe
          containerPort: 8080
        - name: metrics
          containerPort: 8082
        startupProbe:
          httpGet:
            path: /healthz
            port: probe
          periodSeconds: 2
          timeoutSeconds: 2
          failureThreshold: 90
        livenessProbe:
          httpGet:
            path: /healthz
            port: probe
          periodSeconds: 20
          timeoutSeconds: 10
        resources:
          requests:
            cpu: '0'
            memory: '0'
          limits:
            memory: 1Gi
        securityContext:
          privileged: true
          runAsUser: 0
          runAsGroup: 0
          readOnlyRootFilesystem: true
        volumeMounts:
        - name: device-plugins
          mountPath: /var/lib/kubelet/device-plugins
        - name: pod-resources
          mountPath: /var/lib/kubelet/pod-resources
          readOnly: true
        - name: state
          mountPath: /var/lib/reslice
        - name: cdi
          mountPath: /var/run/cdi
        - name: tmp
          mountPath: /tmp
        - name: host
          mountPath: /driver-root
          readOnly: true
          mountPropagation: HostToContainer
        - name: dev
          mountPath: /driver-root/dev
        - name: plugins-registry
          mountPath: /var/lib/kubelet/plugins_registry
      volumes:
      - name: device-plugins
        hostPath:
          path: /var/lib/kubelet/device-plugins
          type: Directory
      - name: pod-resources
        hostPath:
          path: /var/lib/kubelet/pod-resources
          type: Directory
      - name: state
        hostPath:
          path: /var/lib/reslice
          type: DirectoryOrCreate
      - name: cdi
        hostPath:
          path: /var/run/cdi
          type: DirectoryOrCreate
      - name: tmp
        emptyDir: {}
      - name: host
        hostPath:
          path: /
          type: Directory
      - name: dev
        hostPath:
          path: /dev
          type: Directory
      - name: plugins-registry
        hostPath:
          path: /var/lib/kubelet/plugins_registry
          type: Directory
      nodeSelector:
        reslice.dev/backend: dra
