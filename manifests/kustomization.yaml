apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  # For the GPU Operator's driver container: overlays/gpu-operator
  - overlays/host-driver
# For a second agent on each node: components: [spare-agent]
# For requests by memory and ordered policies: components: [webhook]
# The same with certificates from cert-manager: components: [webhook, webhook/cert-manager]
# For metrics, alerts and a dashboard: components: [monitoring]
# For other folders on the nodes, edit and add: components: [kubelet-dir, driver-root]
# The image is not published. Build it, push it, and name it here.
images:
  - name: reslice
    newName: reslice
    newTag: 0.1.0
