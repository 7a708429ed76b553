{{- /* Generated from the kustomize manifests by `make generate`. */}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: reslice-agent
roleRef:
  name: reslice-agent
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
subjects:
- name: reslice-agent
  kind: ServiceAccount
  namespace: reslice-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: reslice-planner
roleRef:
  name: reslice-planner
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
subjects:
- name: reslice-planner
  kind: ServiceAccount
  namespace: reslice-system
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: reslice-webhook
roleRef:
  name: reslice-webhook
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
subjects:
- name: reslice-webhook
  kind: ServiceAccount
  namespace: reslice-system
{{- end }}
{{- if (and .Values.webhook.enabled (not .Values.webhook.certManager)) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: reslice-webhook-certificates
roleRef:
  name: reslice-webhook-certificates
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
subjects:
- name: reslice-webhook
  kind: ServiceAccount
  namespace: reslice-system
{{- end }}
