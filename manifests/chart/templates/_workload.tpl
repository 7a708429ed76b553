{{- /* Takes the context and the name of a generated workload, and gives it with the user's settings. */}}
{{- define "reslice.workload" }}
{{- $root := index . 0 }}
{{- $name := index . 1 }}
{{- with include $name $root | fromYaml }}
  {{- if .Error }}{{ fail .Error }}{{ end }}
  {{- $settings := index $root.Values (trimPrefix "reslice-" $name) }}
  {{- $image := $root.Values.image }}
  {{- $pod := .spec.template.spec }}
  {{- range $image.pullSecrets }}
    {{- $_ := set $pod "imagePullSecrets" (append ($pod.imagePullSecrets | default list) (dict "name" .)) }}
  {{- end }}
  {{- with $settings.nodeSelector }}
    {{- $_ := set $pod "nodeSelector" (merge (deepCopy .) ($pod.nodeSelector | default dict)) }}
  {{- end }}
  {{- with $settings.tolerations }}
    {{- $_ := set $pod "tolerations" (concat ($pod.tolerations | default list) .) }}
  {{- end }}
  {{- range $container := $pod.containers }}
    {{- $_ := set . "image" (printf "%s:%s" $image.repository ($image.tag | default $root.Chart.AppVersion)) }}
    {{- with $image.pullPolicy }}{{ $_ := set $container "imagePullPolicy" . }}{{ end }}
    {{- with $settings.resources }}{{ $_ := mergeOverwrite $container.resources (deepCopy .) }}{{ end }}
    {{- /* Server-side apply refuses a variable that is named twice. */}}
    {{- $own := $settings.env | default dict }}
    {{- $env := list }}
    {{- range .env }}
      {{- if not (hasKey $own .name) }}{{ $env = append $env . }}{{ end }}
    {{- end }}
    {{- range $variable, $value := $own }}
      {{- $env = append $env (dict "name" $variable "value" (toString $value)) }}
    {{- end }}
    {{- $_ := set . "env" $env }}
  {{- end }}
---
{{ toYaml . }}
{{- end }}
{{- end }}
