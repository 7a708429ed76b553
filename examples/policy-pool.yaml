# Carves only the first two GPUs of the nodes labelled pool=inference, and keeps two small
# slices ready on each node. As a dry run, it only reports that: kubectl describe partitionpolicy
apiVersion: reslice.dev/v1alpha1
kind: PartitionPolicy
metadata:
  name: inference
spec:
  nodeSelector:
    matchLabels:
      pool: inference
  gpus: [0, 1]
  migMode: Enable
  keepReady:
    1g.10gb: 2
  dryRun: true
