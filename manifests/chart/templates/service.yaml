{{- /* Generated from the kustomize manifests by `make generate`. */}}
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
---
apiVersion: v1
kind: Service
metadata:
  name: reslice-webhook
  namespace: reslice-system
spec:
  ports:
  - name: https
    port: 443
    targetPort: https
  selector:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/name: reslice
{{- end }}
