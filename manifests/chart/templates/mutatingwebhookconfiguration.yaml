{{- /* Generated from the kustomize manifests by `make generate`. */}}
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: reslice
  annotations:
    admissions.enforcer/disabled: 'true'
{{- end }}
{{- if .Values.webhook.certManager }}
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
  - name: created-with-gpus
    expression: |-
      request.operation != 'CREATE' || (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,

        [container.?resources.?limits.orValue({}), container.?resources.?requests.orValue({})]
          .exists(names, names.exists(name, name.startsWith('volcano.sh/vgpu-')
            ? object.spec.?schedulerName.orValue('') != 'volcano'
            : name.startsWith('reslice.dev/gpu-')
              || name == 'nvidia.com/gpu' || name.startsWith('nvidia.com/mig-')
              || name.contains('/') && object.spec.?tolerations.orValue([])
                .exists(toleration, toleration.?key.orValue('') == name))))
      || ['reslice.dev/request', 'reslice.dev/assignment'].exists(key,

        key in object.metadata.?annotations.orValue({}))
  - name: updated-to-as-written
    expression: |-
      request.operation != 'UPDATE' || 'reslice.dev/request' in oldObject.metadata.?annotations.orValue({})

        && (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
          [container.?resources.?limits.orValue({}), container.?resources.?requests.orValue({})]
            .exists(names, names.exists(name,
              name.startsWith('reslice.dev/gpu-') || name.startsWith('volcano.sh/vgpu-'))))
      || size(object.spec.?tolerations.orValue([])

          .filter(toleration, toleration.?key.orValue('') == 'nvidia.com/gpu'))
        < size(oldObject.spec.?tolerations.orValue([])
          .filter(toleration, toleration.?key.orValue('') == 'nvidia.com/gpu'))
  namespaceSelector:
    matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values:
      - kube-system
      - kube-public
      - kube-node-lease
      - reslice-system
    - key: kubernetes.azure.com/managedby
      operator: NotIn
      values:
      - aks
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
