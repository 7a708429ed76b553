{{- /* Generated from the kustomize manifests by `make generate`. */}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: reslice-agent
  namespace: reslice-system
rules:
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - create
  - delete
- apiGroups:
  - security.openshift.io
  resourceNames:
  - privileged
  resources:
  - securitycontextconstraints
  verbs:
  - use
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: reslice-planner
  namespace: reslice-system
rules:
- apiGroups:
  - ''
  resourceNames:
  - reslice-geometries
  resources:
  - configmaps
  verbs:
  - list
  - watch
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
- apiGroups:
  - coordination.k8s.io
  resourceNames:
  - reslice-planner
  resources:
  - leases
  verbs:
  - get
  - list
  - watch
  - patch
- apiGroups:
  - security.openshift.io
  resourceNames:
  - nonroot-v2
  resources:
  - securitycontextconstraints
  verbs:
  - use
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: reslice-webhook
  namespace: reslice-system
rules:
- apiGroups:
  - ''
  resourceNames:
  - reslice-geometries
  resources:
  - configmaps
  verbs:
  - list
  - watch
- apiGroups:
  - coordination.k8s.io
  resourceNames:
  - reslice-planner
  resources:
  - leases
  verbs:
  - get
- apiGroups:
  - security.openshift.io
  resourceNames:
  - nonroot-v2
  resources:
  - securitycontextconstraints
  verbs:
  - use
{{- end }}
{{- if (and .Values.webhook.enabled (not .Values.webhook.certManager)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: reslice-webhook-certificates
  namespace: reslice-system
rules:
- apiGroups:
  - ''
  resourceNames:
  - reslice-webhook-certificates
  resources:
  - secrets
  verbs:
  - get
  - list
  - watch
  - patch
{{- end }}
