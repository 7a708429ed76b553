# Metrics, alerts and a dashboard. Needs the Prometheus Operator's CRDs. See docs/monitoring.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - podmonitors.yaml
  - rules.yaml
patches:
  - path: planner.yaml
configMapGenerator:
  - name: reslice-dashboard
    namespace: reslice-system
    files: [reslice.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      # Grafana's sidecar looks for this label.
      labels: {grafana_dashboard: "1"}
