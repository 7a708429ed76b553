# A dry run on the nodes labelled reslice.dev/trial=true. docs/getting-started.md leads through it.
# The GPUs keep their MIG modes. Add `migMode: Enable` to have MIG turned on where it is off.
apiVersion: reslice.dev/v1alpha1
kind: PartitionPolicy
metadata:
  name: trial
spec:
  nodeSelector:
    matchLabels:
      reslice.dev/trial: "true"
  dryRun: true
