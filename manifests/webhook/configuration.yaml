apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: reslice
webhooks:
  - name: pods.reslice.dev
    admissionReviewVersions: [v1]
    # No caBundle, so that applying this again keeps the one that is there.
    clientConfig:
      service: {namespace: reslice-system, name: reslice-webhook, path: /pods}
    failurePolicy: Ignore
    timeoutSeconds: 3
    sideEffects: None
    # A later webhook may add a container, a node selector or a toleration.
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: [kube-system, kube-public, kube-node-lease, reslice-system]
    matchConditions:
      - name: default-scheduler
        expression: object.spec.?schedulerName.orValue('default-scheduler') == 'default-scheduler'
      # An update is sent only when `kubectl apply` puts a translated request back.
      - name: translated-if-updated
        expression: >-
          request.operation == 'CREATE'
          || 'reslice.dev/request' in oldObject.metadata.?annotations.orValue({})
      - name: asks-for-gpus
        expression: >-
          (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
            [container.?resources.?limits.orValue({}), container.?resources.?requests.orValue({})]
              .exists(names, names.exists(name,
                name.startsWith('reslice.dev/gpu-') || name.startsWith('volcano.sh/vgpu-')
                || request.operation == 'CREATE'
                  && (name == 'nvidia.com/gpu' || name.startsWith('nvidia.com/mig-')))))
          || request.operation == 'CREATE'
            && ['reslice.dev/request', 'reslice.dev/assignment'].exists(key,
              key in object.metadata.?annotations.orValue({}))
