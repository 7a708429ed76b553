apiVersion: v1
kind: ServiceAccount
metadata:
  name: reslice-planner
  namespace: reslice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: reslice-planner
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # Removes reslice's scheduling gate and records a pod's devices. admission.yaml allows no more.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, patch]
  # OpenShift checks a patched pod again, against the SCCs of its ServiceAccount and of whoever
  # patches. Without this, a pod that an administrator created would keep its gate for ever.
  # The planner can create no pod.
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
  # Decide where a pod may run: namespace labels for pod affinity, and the zones of volumes.
  - apiGroups: [""]
    resources: [namespaces, persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch]
  # Tells whether an unbound claim waits for its pod, or its pod for the claim.
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list, watch]
  # Gangs, and work that has no pods yet. A rule for an API that the cluster lacks does nothing.
  - apiGroups: [scheduling.volcano.sh]
    resources: [podgroups, queues]
    verbs: [list, watch]
  - apiGroups: [batch.volcano.sh]
    resources: [jobs]
    verbs: [list, watch]
  - apiGroups: [scheduling.x-k8s.io, scheduling.run.ai]
    resources: [podgroups]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [podgroups, priorityclasses, workloads]
    verbs: [list, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [clusterqueues, localqueues, resourceflavors, workloads]
    verbs: [list, watch]
  # Tells which slices a new node must offer before Karpenter counts it as initialized.
  - apiGroups: [karpenter.sh]
    resources: [nodeclaims]
    verbs: [list, watch]
  # Claims are demand, and once allocated use, on the nodes that are served through DRA.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceclaims, resourceclaimtemplates]
    verbs: [list, watch]
  # Nominates the node on which a pod's slice is being carved.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # Used under a policy's `eviction`, and for an unbound pod that cannot run as it is.
  # Without these two, the planner evicts nothing.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  # Writes the spec annotations.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, get, patch]
  - apiGroups: [reslice.dev]
    resources: [partitionpolicies, sharingpolicies]
    verbs: [list, watch]
  - apiGroups: [reslice.dev]
    resources: [partitionpolicies/status, sharingpolicies/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: reslice-planner
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: reslice-planner
subjects:
  - kind: ServiceAccount
    name: reslice-planner
    namespace: reslice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: reslice-planner
  namespace: reslice-system
rules:
  # With resourceNames, a list or watch passes only with a metadata.name field selector.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [reslice-geometries]
    verbs: [list, watch]
  # Elects the planner that writes. RBAC cannot limit a create by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [reslice-planner]
    verbs: [get, list, watch, patch]
  # OpenShift's default SCC forbids a fixed user. Elsewhere, rules on SCCs mean nothing.
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [nonroot-v2]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: reslice-planner
  namespace: reslice-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: reslice-planner
subjects:
  - kind: ServiceAccount
    name: reslice-planner
    namespace: reslice-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: reslice-agent
  namespace: reslice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: reslice-agent
rules:
  # Reads the spec annotations and writes the status annotations.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  # Corrects allocatable at once; the kubelet would take up to 10 s.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # Tells a pod that it exceeds its memory allowance.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: reslice-agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: reslice-agent
subjects:
  - kind: ServiceAccount
    name: reslice-agent
    namespace: reslice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: reslice-agent
  namespace: reslice-system
rules:
  # Placeholder pods.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete]
  # For the agent's own pod on OpenShift. admission.yaml keeps its placeholders unprivileged.
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: reslice-agent
  namespace: reslice-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: reslice-agent
subjects:
  - kind: ServiceAccount
    name: reslice-agent
    namespace: reslice-system
