# Pods of this Deployment may be moved, one at a time, to open a place for a larger pod.
apiVersion: reslice.dev/v1alpha1
kind: PartitionPolicy
metadata:
  name: default
spec:
  eviction: Defragment
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  replicas: 2
  selector:
    matchLabels: {app: inference}
  template:
    metadata:
      labels: {app: inference}
      annotations:
        reslice.dev/movable: "true"
    spec:
      containers:
        - name: main
          image: busybox
          command: [sleep, infinity]
          resources:
            limits:
              nvidia.com/mig-1g.10gb: 1
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: inference
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: inference}
