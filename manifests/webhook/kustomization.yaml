# The admission webhook, for requests by memory and ordered policies. See docs/webhook.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - admission.yaml
  - rbac.yaml
  - certificates.yaml
  - deployment.yaml
  - configuration.yaml
