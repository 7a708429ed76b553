# A cluster to try the commands on: reslice plan -f examples/cluster
# Two H100s whose layouts are known. Small pods lie scattered over both.
apiVersion: v1
kind: Node
metadata:
  name: hopper
  labels:
    nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
    nvidia.com/gpu.count: "2"
  annotations:
    reslice.dev/status-gpu-0: 1g.10gb@0=used,1g.10gb@1=free,2g.20gb@4=free
    reslice.dev/status-holders-0: 1g.10gb@0=research/notebook
    reslice.dev/status-gpu-1: 2g.20gb@0=used,1g.10gb@5=used
    reslice.dev/status-holders-1: 2g.20gb@0=serving/api,1g.10gb@5=serving/embed
status:
  allocatable: {cpu: "64", memory: 512Gi, pods: "110"}
---
# An A30 that has never run reslice. Its layout is estimated from allocatable.
apiVersion: v1
kind: Node
metadata:
  name: ampere
  labels:
    nvidia.com/gpu.product: NVIDIA-A30
    nvidia.com/gpu.count: "1"
status:
  allocatable: {cpu: "32", memory: 128Gi, pods: "110", nvidia.com/mig-1g.6gb: "4"}
