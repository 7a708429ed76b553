apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: reslice-planner-dra
rules:
  # Adds a class for a profile that has none. admission.yaml allows no other.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    verbs: [create]
  # Kubernetes 1.34 frees the claim of a completed plain pod only once something changes the claim.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: reslice-planner-dra
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: reslice-planner-dra
subjects:
  - kind: ServiceAccount
    name: reslice-planner
    namespace: reslice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: reslice-agent-dra
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, patch, delete]
  # Reads which devices a pod on its node has been allocated.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list]
  # Sets one annotation, so that the kubelet tries a waiting pod again at once.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: reslice-agent-dra
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: reslice-agent-dra
subjects:
  - kind: ServiceAccount
    name: reslice-agent
    namespace: reslice-system
