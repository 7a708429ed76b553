# GKE admits system-node-critical pods only to namespaces that have a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: reslice-agents
  namespace: reslice-system
spec:
  hard:
    pods: "10000"
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
