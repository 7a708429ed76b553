# Four pods may use each GPU whose MIG mode is off. They take turns, and nothing isolates them.
apiVersion: reslice.dev/v1alpha1
kind: SharingPolicy
metadata:
  name: time-slices
spec:
  resourceName: nvidia.com/gpu.shared
  replicas: 4
  placement: Spread
---
apiVersion: v1
kind: Pod
metadata:
  name: time-slice
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, "600"]
      resources:
        limits:
          nvidia.com/gpu.shared: 1
