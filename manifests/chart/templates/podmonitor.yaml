{{- /* Generated from the kustomize manifests by `make generate`. */}}
{{- if .Values.monitoring.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: reslice-agent
  labels:
    app.kubernetes.io/name: reslice
  namespace: reslice-system
spec:
  podMetricsEndpoints:
  - honorLabels: true
    port: metrics
    relabelings:
    - action: replace
      replacement: reslice-agent
      targetLabel: job
    - action: replace
      sourceLabels:
      - __meta_kubernetes_pod_node_name
      targetLabel: node
  selector:
    matchLabels:
      app.kubernetes.io/component: agent
      app.kubernetes.io/name: reslice
{{- end }}
{{- if .Values.monitoring.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: reslice-planner
  labels:
    app.kubernetes.io/name: reslice
  namespace: reslice-system
spec:
  podMetricsEndpoints:
  - port: metrics
    relabelings:
    - action: replace
      replacement: reslice-planner
      targetLabel: job
  selector:
    matchLabels:
      app.kubernetes.io/component: planner
      app.kubernetes.io/name: reslice
{{- end }}
