# Pods ask for GPU memory in GiB, and find their allowance in RESLICE_GPU_MEMORY_MIB.
# A container that exceeds it for a minute has its processes ended.
# The name starts with nvidia.com/gpu, so that the GPU Operator evicts the pods for a driver upgrade.
apiVersion: reslice.dev/v1alpha1
kind: SharingPolicy
metadata:
  name: memory-shares
spec:
  resourceName: nvidia.com/gpu-gib
  shareMiB: 1024
  reservedMiB: 1024
  placement: Pack
  enforcement: Kill
  gracePeriodSeconds: 60
---
apiVersion: v1
kind: Pod
metadata:
  name: ten-gib
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, "600"]
      resources:
        limits:
          nvidia.com/gpu-gib: 10
