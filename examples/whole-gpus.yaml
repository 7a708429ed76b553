# Idle GPUs follow demand: MIG goes on for pods that ask for slices, and off for those that ask for
# nvidia.com/gpu. A pod that asks for several GPUs gets well connected ones.
apiVersion: reslice.dev/v1alpha1
kind: PartitionPolicy
metadata:
  name: default
spec:
  migMode: Auto
---
apiVersion: v1
kind: Pod
metadata:
  name: two-gpus
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, "600"]
      resources:
        limits:
          nvidia.com/gpu: 2
