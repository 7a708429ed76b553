# Generated from base/agent.yaml by `make generate`.
- op: add
  path: /spec/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/0/matchExpressions/-
  value:
    key: reslice.dev/backend
    operator: NotIn
    values:
    - dra
- op: add
  path: /spec/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/1/matchExpressions/-
  value:
    key: reslice.dev/backend
    operator: NotIn
    values:
    - dra
- op: add
  path: /spec/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/2/matchExpressions/-
  value:
    key: reslice.dev/backend
    operator: NotIn
    values:
    - dra
- op: add
  path: /spec/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/3/matchExpressions/-
  value:
    key: reslice.dev/backend
    operator: NotIn
    values:
    - dra
- op: add
  path: /spec/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/4/matchExpressions/-
  value:
    key: reslice.dev/backend
    operator: NotIn
    values:
    - dra
