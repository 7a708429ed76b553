# Add your tables of allowed geometries to this ConfigMap in the cluster, one file per key.
# It has no data here, so that applying the manifests again leaves your tables alone.
apiVersion: v1
kind: ConfigMap
metadata:
  name: reslice-geometries
  namespace: reslice-system
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
