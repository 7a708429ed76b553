apiVersion: v1
kind: Namespace
metadata:
  name: reslice-system
  labels:
    # The agent is privileged and uses the host's process IDs and folders.
    pod-security.kubernetes.io/enforce: privileged
