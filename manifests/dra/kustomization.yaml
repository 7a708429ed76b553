# The default install, and DRA on each node that has the label reslice.dev/backend=dra.
# It needs Kubernetes 1.34 with feature gates, or 1.36. See docs/dra.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - agent.yaml
  - classes.yaml
  - rbac.yaml
  - admission.yaml
patches:
  - path: other-agent.yaml
    target: {kind: DaemonSet, name: reslice-agent}
# The image is not published. Build it, push it, and name it here.
images:
  - name: reslice
    newName: reslice
    newTag: 0.1.0
