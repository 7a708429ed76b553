{{- /* Generated from the kustomize manifests by `make generate`. */}}
{{- if .Values.createNamespace }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: reslice-system
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  labels:
    pod-security.kubernetes.io/enforce: privileged
{{- end }}
