{{- /* Generated from the kustomize manifests by `make generate`. */}}
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: reslice
{{- end }}
{{- if .Values.webhook.certManager }}
  annotations:
    cert-manager.io/inject-ca-from: reslice-system/reslice-webhook
{{- end }}
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
webhooks:
- name: pods.reslice.dev
  admissionReviewVersions:
  - v1
  clientConfig:
    service:
      name: reslice-webhook
      namespace: reslice-system
      path: /pods
  failurePolicy: Ignore
  matchConditions:
  - name: default-scheduler
    expression: object.spec.?schedulerName.orValue('default-scheduler') == 'default-scheduler'
  - name: translated-if-updated
    expression: request.operation == 'CREATE' || 'reslice.dev/request' in oldObject.metadata.?annotations.orValue({})
  - name: asks-for-gpus
    expression: |-
      (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,

        [container.?resources.?limits.orValue({}), container.?resources.?requests.orValue({})]
          .exists(names, names.exists(name,
            name.startsWith('reslice.dev/gpu-') || name.startsWith('volcano.sh/vgpu-')
            || request.operation == 'CREATE'
              && (name == 'nvidia.com/gpu' || name.startsWith('nvidia.com/mig-')))))
      || request.operation == 'CREATE'

        && ['reslice.dev/request', 'reslice.dev/assignment'].exists(key,
          key in object.metadata.?annotations.orValue({}))
  namespaceSelector:
    matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values:
      - kube-system
      - kube-public
      - kube-node-lease
      - reslice-system
  reinvocationPolicy: IfNeeded
  rules:
  - apiGroups:
    - ''
    apiVersions:
    - v1
    operations:
    - CREATE
    - UPDATE
    resources:
    - pods
  sideEffects: None
  timeoutSeconds: 3
{{- end }}
