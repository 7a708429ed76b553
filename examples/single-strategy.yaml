# NVIDIA's `single` strategy: a pod asks for nvidia.com/gpu, and gets a 1g.10gb slice of its own.
apiVersion: reslice.dev/v1alpha1
kind: PartitionPolicy
metadata:
  name: default
spec:
  migMode: Enable
---
apiVersion: reslice.dev/v1alpha1
kind: SharingPolicy
metadata:
  name: single
spec:
  devices:
    profiles: [1g.10gb]
  resourceName: nvidia.com/gpu
  replicas: 1
---
apiVersion: v1
kind: Pod
metadata:
  name: unchanged-spec
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, "600"]
      resources:
        limits:
          nvidia.com/gpu: 1
