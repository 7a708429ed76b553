apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - base
# The image is not published. Build it, push it, and name it here.
images:
  - name: reslice
    newName: reslice
    newTag: 0.1.0
# Options, in this order. docs/install.md explains them.
# components:
#   - kubelet-dir           # edit its paths first
#   - driver-root           # likewise
#   - gpu-client            # GPU Operator 26.7 or newer: its driver upgrades wait for the agent
#   - spare-agent           # a second agent on each node
#   - webhook               # requests by memory, and ordered policies
#   - webhook/cert-manager  # its certificates from cert-manager
#   - monitoring            # metrics, alerts and a dashboard
