{{- /* Generated from the kustomize manifests by `make generate`. */}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: reslice-agent
  namespace: reslice-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: reslice-planner
  namespace: reslice-system
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: reslice-webhook
  namespace: reslice-system
{{- end }}
