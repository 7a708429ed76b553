{{- if .Values.monitoring.enabled }}
---
{{ .Files.Get "files/monitoring/podmonitors.yaml" }}
---
{{ .Files.Get "files/monitoring/rules.yaml" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: reslice-dashboard
  namespace: reslice-system
  # Grafana's sidecar looks for this label.
  labels: {grafana_dashboard: "1"}
data:
  reslice.json: {{ .Files.Get "files/monitoring/dashboard.json" | toJson }}
{{- end }}
