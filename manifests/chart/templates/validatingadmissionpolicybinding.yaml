{{- /* Generated from the kustomize manifests by `make generate`. */}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-agent-events
spec:
  policyName: reslice-agent-events
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-agent-node
spec:
  policyName: reslice-agent-node
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-agent-own-pods
spec:
  policyName: reslice-agent-own-pods
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-agent-placeholder-shape
spec:
  policyName: reslice-agent-placeholder-shape
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-never-create-this
spec:
  policyName: reslice-never-create-this
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-planner-pods
spec:
  policyName: reslice-planner-pods
  validationActions:
  - Deny
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-pod-annotations
spec:
  policyName: reslice-pod-annotations
  validationActions:
  - Deny
{{- end }}
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-webhook-configuration
spec:
  policyName: reslice-webhook-configuration
  validationActions:
  - Deny
{{- end }}
{{- if (or .Values.webhook.certManager .Values.webhook.enabled) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: reslice-webhook-pods
spec:
  policyName: reslice-webhook-pods
  validationActions:
  - Deny
{{- end }}
