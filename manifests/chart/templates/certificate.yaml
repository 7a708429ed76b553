{{- /* Generated from the kustomize manifests by `make generate`. */}}
{{- if .Values.webhook.certManager }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: reslice-webhook
  namespace: reslice-system
spec:
  dnsNames:
  - reslice-webhook.reslice-system.svc
  issuerRef:
    name: reslice-webhook-ca
  privateKey:
    algorithm: ECDSA
    rotationPolicy: Always
    size: 256
  secretName: reslice-webhook-tls
  usages:
  - digital signature
  - server auth
{{- end }}
{{- if .Values.webhook.certManager }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: reslice-webhook-ca
  namespace: reslice-system
spec:
  commonName: reslice-webhook-ca
  duration: 87600h
  isCA: true
  issuerRef:
    name: reslice-self-signed
  privateKey:
    algorithm: ECDSA
    rotationPolicy: Never
    size: 256
  secretName: reslice-webhook-ca
{{- end }}
