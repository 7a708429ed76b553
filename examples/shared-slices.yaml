# Three pods may use each 1g.10gb slice. Slices are carved as pods ask for their shares, and are no
# longer offered as nvidia.com/mig-1g.10gb.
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
  name: shared-slices
spec:
  devices:
    profiles: [1g.10gb]
  resourceName: nvidia.com/gpu-small
  replicas: 3
---
apiVersion: v1
kind: Pod
metadata:
  name: third-of-a-slice
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sleep, "600"]
      resources:
        limits:
          nvidia.com/gpu-small: 1
