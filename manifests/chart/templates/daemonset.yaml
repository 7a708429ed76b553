{{- /* Generated from the kustomize manifests by `make generate`. */}}
{{- define "reslice-agent" }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: reslice-agent
  namespace: reslice-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/component: agent
      app.kubernetes.io/name: reslice
  template:
    metadata:
      labels:
        app.kubernetes.io/component: agent
        app.kubernetes.io/name: reslice
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: nvidia.com/gpu.present
                operator: In
                values:
                - 'true'
              - key: reslice.dev/agent
                operator: NotIn
                values:
                - 'false'
              - key: nvidia.com/gpu.workload.config
                operator: NotIn
                values:
                - vm-passthrough
                - vm-vgpu
              - key: nvidia.com/gpu.deploy.operator-validator
                operator: NotIn
                values:
                - paused-for-driver-upgrade
              - key: nvidia.com/gpu.deploy.container-toolkit
                operator: NotIn
                values:
                - paused-for-driver-upgrade
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-10de.present
                operator: In
                values:
                - 'true'
              - key: reslice.dev/agent
                operator: NotIn
                values:
                - 'false'
              - key: nvidia.com/gpu.workload.config
                operator: NotIn
                values:
                - vm-passthrough
                - vm-vgpu
              - key: nvidia.com/gpu.deploy.operator-validator
                operator: NotIn
                values:
                - paused-for-driver-upgrade
              - key: nvidia.com/gpu.deploy.container-toolkit
                operator: NotIn
                values:
                - paused-for-driver-upgrade
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-0302_10de.present
                operator: In
                values:
                - 'true'
              - key: reslice.dev/agent
                operator: NotIn
                values:
                - 'false'
              - key: nvidia.com/gpu.workload.config
                operator: NotIn
                values:
                - vm-passthrough
                - vm-vgpu
              - key: nvidia.com/gpu.deploy.operator-validator
                operator: NotIn
                values:
                - paused-for-driver-upgrade
              - key: nvidia.com/gpu.deploy.container-toolkit
                operator: NotIn
                values:
                - paused-for-driver-upgrade
            - matchExpressions:
              - key: feature.node.kubernetes.io/pci-0300_10de.present
                operator: In
                values:
                - 'true'
              - key: reslice.dev/agent
                operator: NotIn
                values:
                - 'false'
              - key: nvidia.com/gpu.workload.config
                operator: NotIn
                values:
                - vm-passthrough
                - vm-vgpu
              - key: nvidia.com/gpu.deploy.operator-validator
                operator: NotIn
                values:
                - paused-for-driver-upgrade
              - key: nvidia.com/gpu.deploy.container-toolkit
                operator: NotIn
                values:
                - paused-for-driver-upgrade
            - matchExpressions:
              - key: cloud.google.com/gke-accelerator
                operator: Exists
              - key: reslice.dev/agent
                operator: NotIn
                values:
                - 'false'
              - key: nvidia.com/gpu.workload.config
                operator: NotIn
                values:
                - vm-passthrough
                - vm-vgpu
              - key: nvidia.com/gpu.deploy.operator-validator
                operator: NotIn
                values:
                - paused-for-driver-upgrade
              - key: nvidia.com/gpu.deploy.container-toolkit
                operator: NotIn
                values:
                - paused-for-driver-upgrade
      containers:
      - name: agent
        args:
        - agent
        env:
{{- if (eq .Values.driver.source "gpu-operator") }}
        - name: RESLICE_CDI_HOOK
          value: /usr/local/nvidia/toolkit/nvidia-cdi-hook
        - name: RESLICE_DEVICE_LIST_STRATEGY
          value: cdi-annotations,cdi-cri
{{- end }}
{{- if (or (eq .Values.driver.source "gpu-operator") .Values.driver.root) }}
        - name: RESLICE_DRIVER_ROOT
{{- end }}
{{- if (and (eq .Values.driver.source "gpu-operator") (not .Values.driver.root)) }}
          value: /run/nvidia/driver
{{- end }}
{{- if .Values.driver.root }}
          value: {{ .Values.driver.root | base | print "/driver-parent/" | quote }}
{{- end }}
{{- if (or (eq .Values.driver.source "gpu-operator") .Values.driver.root) }}
        - name: RESLICE_HOST_DRIVER_ROOT
{{- end }}
{{- if (and (eq .Values.driver.source "gpu-operator") (not .Values.driver.root)) }}
          value: /run/nvidia/driver
{{- end }}
{{- if .Values.driver.root }}
          value: {{ .Values.driver.root | clean | quote }}
{{- end }}
        - name: RESLICE_HOST_ROOT
          value: /driver-root
        - name: RESLICE_KUBELET_DIR
          value: /var/lib/kubelet
        - name: RESLICE_METRICS_ADDRESS
          value: :8082
        - name: RESLICE_NODE
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        - name: RESLICE_PASS_DEVICE_SPECS
          value: 'true'
        - name: RESLICE_PROBE_ADDRESS
          value: :8080
        - name: RESLICE_STANDBY
          value: 'true'
        - name: RESLICE_STATE_DIR
          value: /var/lib/reslice
        image: reslice:0.1.0
        livenessProbe:
          httpGet:
            path: /healthz
            port: probe
          periodSeconds: 20
          timeoutSeconds: 10
        ports:
        - name: probe
          containerPort: 8080
        - name: metrics
          containerPort: 8082
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: '0'
            memory: '0'
        securityContext:
          privileged: true
          readOnlyRootFilesystem: true
          runAsGroup: 0
          runAsUser: 0
        startupProbe:
          failureThreshold: 90
          httpGet:
            path: /healthz
            port: probe
          periodSeconds: 2
          timeoutSeconds: 2
        volumeMounts:
{{- if .Values.driver.root }}
        - name: driver
          mountPath: /driver-parent
          mountPropagation: HostToContainer
{{- end }}
        - name: host
          mountPath: /driver-root
          mountPropagation: HostToContainer
          readOnly: true
        - name: dev
          mountPath: /driver-root/dev
{{- if (and (eq .Values.driver.source "gpu-operator") (not .Values.driver.root)) }}
        - name: driver
          mountPath: /run/nvidia
          mountPropagation: HostToContainer
{{- end }}
        - name: tmp
          mountPath: /tmp
        - name: device-plugins
          mountPath: /var/lib/kubelet/device-plugins
        - name: pod-resources
          mountPath: /var/lib/kubelet/pod-resources
          readOnly: true
        - name: state
          mountPath: /var/lib/reslice
        - name: cdi
          mountPath: /var/run/cdi
{{- if .Values.agent.spare }}
      - name: spare
        args:
        - agent
        - --probe-address=:8081
        env:
{{- end }}
{{- if (and (eq .Values.driver.source "gpu-operator") .Values.agent.spare) }}
        - name: RESLICE_CDI_HOOK
          value: /usr/local/nvidia/toolkit/nvidia-cdi-hook
        - name: RESLICE_DEVICE_LIST_STRATEGY
          value: cdi-annotations,cdi-cri
{{- end }}
{{- if (or (and (eq .Values.driver.source "gpu-operator") .Values.agent.spare) (and .Values.agent.spare .Values.driver.root)) }}
        - name: RESLICE_DRIVER_ROOT
{{- end }}
{{- if (and (eq .Values.driver.source "gpu-operator") .Values.agent.spare (not .Values.driver.root)) }}
          value: /run/nvidia/driver
{{- end }}
{{- if (and .Values.agent.spare .Values.driver.root) }}
          value: {{ .Values.driver.root | base | print "/driver-parent/" | quote }}
{{- end }}
{{- if (or (and (eq .Values.driver.source "gpu-operator") .Values.agent.spare) (and .Values.agent.spare .Values.driver.root)) }}
        - name: RESLICE_HOST_DRIVER_ROOT
{{- end }}
{{- if (and (eq .Values.driver.source "gpu-operator") .Values.agent.spare (not .Values.driver.root)) }}
          value: /run/nvidia/driver
{{- end }}
{{- if (and .Values.agent.spare .Values.driver.root) }}
          value: {{ .Values.driver.root | clean | quote }}
{{- end }}
{{- if .Values.agent.spare }}
        - name: RESLICE_HOST_ROOT
          value: /driver-root
        - name: RESLICE_KUBELET_DIR
          value: /var/lib/kubelet
        - name: RESLICE_METRICS_ADDRESS
          value: :8082
        - name: RESLICE_NODE
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        - name: RESLICE_PASS_DEVICE_SPECS
          value: 'true'
        - name: RESLICE_PROBE_ADDRESS
          value: :8080
        - name: RESLICE_STANDBY
          value: 'true'
        - name: RESLICE_STATE_DIR
          value: /var/lib/reslice
        image: reslice:0.1.0
        livenessProbe:
          httpGet:
            path: /healthz
            port: spare
          periodSeconds: 20
          timeoutSeconds: 10
        ports:
        - name: spare
          containerPort: 8081
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: '0'
            memory: '0'
        securityContext:
          privileged: true
          readOnlyRootFilesystem: true
          runAsGroup: 0
          runAsUser: 0
        startupProbe:
          failureThreshold: 90
          httpGet:
            path: /healthz
            port: spare
          periodSeconds: 2
          timeoutSeconds: 2
        volumeMounts:
{{- end }}
{{- if (and .Values.agent.spare .Values.driver.root) }}
        - name: driver
          mountPath: /driver-parent
          mountPropagation: HostToContainer
{{- end }}
{{- if .Values.agent.spare }}
        - name: host
          mountPath: /driver-root
          mountPropagation: HostToContainer
          readOnly: true
        - name: dev
          mountPath: /driver-root/dev
{{- end }}
{{- if (and (eq .Values.driver.source "gpu-operator") .Values.agent.spare (not .Values.driver.root)) }}
        - name: driver
          mountPath: /run/nvidia
          mountPropagation: HostToContainer
{{- end }}
{{- if .Values.agent.spare }}
        - name: tmp
          mountPath: /tmp
        - name: device-plugins
          mountPath: /var/lib/kubelet/device-plugins
        - name: pod-resources
          mountPath: /var/lib/kubelet/pod-resources
          readOnly: true
        - name: state
          mountPath: /var/lib/reslice
        - name: cdi
          mountPath: /var/run/cdi
{{- end }}
      hostPID: true
      priorityClassName: system-node-critical
      serviceAccountName: reslice-agent
      tolerations:
      - operator: Exists
      volumes:
      - name: cdi
        hostPath:
          path: /var/run/cdi
          type: DirectoryOrCreate
      - name: dev
        hostPath:
          path: /dev
          type: Directory
      - name: device-plugins
        hostPath:
          path: {{ .Values.kubelet.devicePluginsDir | clean | quote }}
          type: Directory
{{- if (or (eq .Values.driver.source "gpu-operator") .Values.driver.root) }}
      - name: driver
        hostPath:
{{- end }}
{{- if (and (eq .Values.driver.source "gpu-operator") (not .Values.driver.root)) }}
          path: /run/nvidia
{{- end }}
{{- if .Values.driver.root }}
          path: {{ .Values.driver.root | clean | dir | quote }}
{{- end }}
{{- if (or (eq .Values.driver.source "gpu-operator") .Values.driver.root) }}
          type: DirectoryOrCreate
{{- end }}
      - name: host
        hostPath:
          path: /
          type: Directory
      - name: pod-resources
        hostPath:
          path: {{ print .Values.kubelet.dir "/pod-resources" | clean | quote }}
          type: Directory
      - name: state
        hostPath:
          path: /var/lib/reslice
          type: DirectoryOrCreate
      - name: tmp
        emptyDir: {}
  updateStrategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
    type: RollingUpdate
{{- end }}
{{- include "reslice.workload" (list . "reslice-agent") }}
