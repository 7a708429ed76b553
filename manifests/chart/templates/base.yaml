{{- range list "crds" "admission" "rbac" "priorityclass" "quota" }}
---
{{ $.Files.Get (printf "files/base/%s.yaml" .) }}
{{- end }}
{{- range ternary (list "admission" "rbac" "classes") list .Values.dra.enabled }}
---
{{ $.Files.Get (printf "files/dra/%s.yaml" .) }}
{{- end }}
{{- if .Values.createNamespace }}
---
{{ .Files.Get "files/base/namespace.yaml" }}
{{- end }}
---
{{ .Files.Get "files/base/geometries.yaml" }}
{{- with .Values.geometries }}
data: {{ toJson . }}
{{- end }}
