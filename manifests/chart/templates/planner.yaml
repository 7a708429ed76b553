{{- $deployment := .Files.Get "files/base/planner.yaml" | fromYaml }}
{{- $container := first $deployment.spec.template.spec.containers }}
{{- if .Values.monitoring.enabled }}
  {{- include "reslice.setEnv" (list $container (dict "RESLICE_METRICS_ADDRESS" ":8082")) }}
  {{- $_ := set $container "ports" (prepend $container.ports (dict "name" "metrics" "containerPort" 8082)) }}
{{- end }}
{{- include "reslice.workload" (list . $deployment .Values.planner) }}
