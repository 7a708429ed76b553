# Makes the GPU Operator wait for the agent to end before it unloads the driver. Only for an
# Operator of 26.7 or newer: older ones lack this label, and no agent would run.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: "reslice-agent(-dra)?"}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: reslice-agent, namespace: reslice-system}
      spec:
        template:
          spec:
            nodeSelector:
              nvidia.com/gpu.deploy.client: "true"
