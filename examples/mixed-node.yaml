# Nodes with four GPUs whose MIG mode is off. GPU 0 stays whole, GPU 1 is carved, GPU 2 has two time
# slices and GPU 3 shares of 1 GiB. Each is offered under its own resource name only.
apiVersion: reslice.dev/v1alpha1
kind: PartitionPolicy
metadata:
  name: default
spec:
  gpus: [1]
  migMode: Enable
---
apiVersion: reslice.dev/v1alpha1
kind: SharingPolicy
metadata:
  name: halves
spec:
  devices:
    gpus: [2]
  resourceName: nvidia.com/gpu.shared
  replicas: 2
---
apiVersion: reslice.dev/v1alpha1
kind: SharingPolicy
metadata:
  name: by-memory
spec:
  devices:
    gpus: [3]
  resourceName: nvidia.com/gpu-gib
  shareMiB: 1024
