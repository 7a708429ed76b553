# Lets reslice carve every GPU of every GPU node, and turn MIG on where a GPU is idle.
# A GPU in MIG mode no longer serves pods that ask for nvidia.com/gpu: see policy-pool.yaml.
apiVersion: reslice.dev/v1alpha1
kind: PartitionPolicy
metadata:
  name: default
spec:
  migMode: Enable
