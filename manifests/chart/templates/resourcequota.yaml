{{- /* Generated from the kustomize manifests by `make generate`. */}}
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: reslice-agents
  namespace: reslice-system
spec:
  hard:
    pods: '10000'
  scopeSelector:
    matchExpressions:
    - operator: In
      scopeName: PriorityClass
      values:
      - system-node-critical
