apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: reslice-planner
  namespace: reslice-system
  labels: {app.kubernetes.io/name: reslice}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: reslice, app.kubernetes.io/component: planner}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {action: replace, targetLabel: job, replacement: reslice-planner}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: reslice-agent
  namespace: reslice-system
  labels: {app.kubernetes.io/name: reslice}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: reslice, app.kubernetes.io/component: agent}
  podMetricsEndpoints:
    - port: metrics
      # Or `namespace`, `pod` and `container` would name the agent, and not the GPU's user.
      honorLabels: true
      relabelings:
        - {action: replace, targetLabel: job, replacement: reslice-agent}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
