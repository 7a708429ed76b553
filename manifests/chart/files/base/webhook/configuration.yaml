apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: reslice
  annotations:
    # Or AKS would add its own namespaces to the selector, and each later apply would conflict.
    admissions.enforcer/disabled: "true"
webhooks:
  - name: pods.reslice.dev
    admissionReviewVersions: [v1]
    # No caBundle, so that applying this again keeps the one that is there.
    clientConfig: &service
      service: {namespace: reslice-system, name: reslice-webhook, path: /pods}
    failurePolicy: Ignore
    timeoutSeconds: 3
    sideEffects: None
    # A later webhook may add a container, a node selector or a toleration.
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
    namespaceSelector: &namespaces
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: [kube-system, kube-public, kube-node-lease, reslice-system]
        - {key: kubernetes.azure.com/managedby, operator: NotIn, values: [aks]}
    matchConditions:
      # Shares can have the name of any extended resource. Volcano serves its own names itself.
      - &created-with-gpus
        name: created-with-gpus
        expression: >-
          request.operation != 'CREATE'
          || (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
            [container.?resources.?limits.orValue({}), container.?resources.?requests.orValue({})]
              .exists(names, names.exists(name, name.startsWith('volcano.sh/vgpu-')
                ? object.spec.?schedulerName.orValue('') != 'volcano'
                : name.contains('/') && !name.contains('kubernetes.io/'))))
          || ['reslice.dev/request', 'reslice.dev/assignment'].exists(key,
            key in object.metadata.?annotations.orValue({}))
      # `kubectl apply` puts a translated request back, and takes a pin or an added toleration away.
      - name: updated-to-as-written
        expression: >-
          request.operation != 'UPDATE'
          || 'reslice.dev/request' in oldObject.metadata.?annotations.orValue({})
            && (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
              [container.?resources.?limits.orValue({}), container.?resources.?requests.orValue({})]
                .exists(names, names.exists(name,
                  name.startsWith('reslice.dev/gpu-') || name.startsWith('volcano.sh/vgpu-'))))
          || 'reslice.dev/assignment' in oldObject.metadata.?annotations.orValue({})
            && object.spec.?affinity != oldObject.spec.?affinity
          || size(object.spec.?tolerations.orValue([])
              .filter(toleration, toleration.?key.orValue('') == 'nvidia.com/gpu'))
            < size(oldObject.spec.?tolerations.orValue([])
              .filter(toleration, toleration.?key.orValue('') == 'nvidia.com/gpu'))
  # The API server never repeats a call. A replica that dies or hangs in the middle of one would let
  # its pod through unchanged, so a new pod that has no gate yet is shown to the webhook once more.
  - name: retry.pods.reslice.dev
    admissionReviewVersions: [v1]
    clientConfig: *service
    failurePolicy: Ignore
    timeoutSeconds: 2
    sideEffects: None
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector: *namespaces
    matchConditions:
      - *created-with-gpus
      - name: not-gated
        expression: >-
          !object.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'reslice.dev/placement')
