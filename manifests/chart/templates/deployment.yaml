{{- /* Generated from the kustomize manifests by `make generate`. */}}
{{- define "reslice-planner" }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: reslice-planner
  namespace: reslice-system
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: planner
      app.kubernetes.io/name: reslice
  strategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/component: planner
        app.kubernetes.io/name: reslice
    spec:
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/component: planner
                  app.kubernetes.io/name: reslice
              topologyKey: kubernetes.io/hostname
            weight: 100
      containers:
      - name: planner
        args:
        - planner
        env:
        - name: RESLICE_IDENTITY
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
{{- if .Values.monitoring.enabled }}
        - name: RESLICE_METRICS_ADDRESS
          value: :8082
{{- end }}
        - name: RESLICE_PROBE_ADDRESS
          value: :8080
        image: reslice:0.1.0
        livenessProbe:
          httpGet:
            path: /healthz
            port: probe
          periodSeconds: 20
          timeoutSeconds: 10
        ports:
{{- if .Values.monitoring.enabled }}
        - name: metrics
          containerPort: 8082
{{- end }}
        - name: probe
          containerPort: 8080
        resources:
          limits:
            memory: 1Gi
          requests:
            cpu: 100m
            memory: 192Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsGroup: 65532
          runAsNonRoot: true
          runAsUser: 65532
          seccompProfile:
            type: RuntimeDefault
        startupProbe:
          failureThreshold: 90
          httpGet:
            path: /healthz
            port: probe
          periodSeconds: 2
          timeoutSeconds: 2
      nodeSelector:
        kubernetes.io/os: linux
      serviceAccountName: reslice-planner
{{- end }}
{{- include "reslice.workload" (list . "reslice-planner") }}
{{- define "reslice-webhook" }}
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: reslice-webhook
  namespace: reslice-system
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/component: webhook
      app.kubernetes.io/name: reslice
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/component: webhook
        app.kubernetes.io/name: reslice
    spec:
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/component: webhook
                  app.kubernetes.io/name: reslice
              topologyKey: kubernetes.io/hostname
            weight: 100
      containers:
      - name: webhook
        args:
        - webhook
        env:
        - name: RESLICE_ADDRESS
          value: :9443
{{- end }}
{{- if .Values.webhook.certManager }}
        - name: RESLICE_CERTIFICATE_DIR
          value: /etc/reslice/tls
{{- end }}
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
        - name: RESLICE_PROBE_ADDRESS
          value: :8080
        image: reslice:0.1.0
        lifecycle:
          preStop:
            sleep:
              seconds: 5
        livenessProbe:
          httpGet:
            path: /healthz
            port: probe
          periodSeconds: 20
          timeoutSeconds: 10
        ports:
        - name: https
          containerPort: 9443
        - name: probe
          containerPort: 8080
        readinessProbe:
          periodSeconds: 2
          tcpSocket:
            port: https
        resources:
          limits:
            memory: 512Mi
          requests:
            cpu: 100m
            memory: 128Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
          runAsGroup: 65532
          runAsNonRoot: true
          runAsUser: 65532
          seccompProfile:
            type: RuntimeDefault
        startupProbe:
          failureThreshold: 90
          httpGet:
            path: /healthz
            port: probe
          periodSeconds: 2
          timeoutSeconds: 2
        volumeMounts:
{{- end }}
{{- if .Values.webhook.certManager }}
        - name: tls
          mountPath: /etc/reslice/tls
          readOnly: true
{{- end }}
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
        - name: scratch
          mountPath: /tmp
      nodeSelector:
        kubernetes.io/os: linux
      serviceAccountName: reslice-webhook
      volumes:
      - name: scratch
        emptyDir:
          medium: Memory
          sizeLimit: 1Mi
{{- end }}
{{- if .Values.webhook.certManager }}
      - name: tls
        secret:
          secretName: reslice-webhook-tls
{{- end }}
{{- end }}
{{- include "reslice.workload" (list . "reslice-webhook") }}
