{{- /* Generated from the kustomize manifests by `make generate`. */}}
{{- if (and .Values.webhook.enabled (not .Values.webhook.certManager)) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: reslice-webhook-certificates
  namespace: reslice-system
{{- end }}
