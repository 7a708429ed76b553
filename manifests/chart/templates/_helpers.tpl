{{- /*
files/ holds copies of the kustomize manifests, which `make generate` renews. The templates do to
them what the components do, and a test compares the two results.
*/}}

{{- /* Takes a container and a dict, and sets those variables. Server-side apply refuses one that is named twice. */}}
{{- define "reslice.setEnv" }}
  {{- $container := index . 0 }}
  {{- $variables := index . 1 }}
  {{- $env := list }}
  {{- range $container.env }}
    {{- if not (hasKey $variables .name) }}{{ $env = append $env . }}{{ end }}
  {{- end }}
  {{- range $name, $value := $variables }}
    {{- $env = append $env (dict "name" $name "value" (toString $value)) }}
  {{- end }}
  {{- $_ := set $container "env" $env }}
{{- end }}

{{- /* Takes the context, a Deployment or DaemonSet, and its values. Prints it with the user's settings. */}}
{{- define "reslice.workload" }}
  {{- $root := index . 0 }}
  {{- $workload := index . 1 }}
  {{- $settings := index . 2 }}
  {{- $image := $root.Values.image }}
  {{- $pod := $workload.spec.template.spec }}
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
    {{- include "reslice.setEnv" (list . ($settings.env | default dict)) }}
  {{- end }}
---
{{ toYaml $workload }}
{{- end }}
