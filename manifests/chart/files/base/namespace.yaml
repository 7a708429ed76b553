apiVersion: v1
kind: Namespace
metadata:
  name: reslice-system
  # Deleting it would delete the geometry tables.
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  labels:
    # The agent is privileged and uses the host's process IDs and folders.
    pod-security.kubernetes.io/enforce: privileged
