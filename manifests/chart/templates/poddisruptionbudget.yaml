{{- /* Generated from the kustomize manifests by `make generate`. */}}
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: reslice-webhook
  namespace: reslice-system
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/component: webhook
      app.kubernetes.io/name: reslice
  unhealthyPodEvictionPolicy: AlwaysAllow
{{- end }}
