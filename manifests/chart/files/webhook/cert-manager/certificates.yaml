# An authority that outlives the certificates, so that a renewal needs no new caBundle.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: reslice-self-signed
  namespace: reslice-system
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: reslice-webhook-ca
  namespace: reslice-system
spec:
  isCA: true
  commonName: reslice-webhook-ca
  secretName: reslice-webhook-ca
  duration: 87600h
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: reslice-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: reslice-webhook-ca
  namespace: reslice-system
spec:
  ca: {secretName: reslice-webhook-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: reslice-webhook
  namespace: reslice-system
spec:
  dnsNames: [reslice-webhook.reslice-system.svc]
  secretName: reslice-webhook-tls
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {name: reslice-webhook-ca}
