{{- /* Generated from the kustomize manifests by `make generate`. */}}
{{- if .Values.webhook.certManager }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: reslice-self-signed
  namespace: reslice-system
spec:
  selfSigned: {}
{{- end }}
{{- if .Values.webhook.certManager }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: reslice-webhook-ca
  namespace: reslice-system
spec:
  ca:
    secretName: reslice-webhook-ca
{{- end }}
