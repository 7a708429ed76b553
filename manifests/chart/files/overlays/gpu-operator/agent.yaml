# Pins what the agent would otherwise find on each node: the GPU Operator's driver container, and CDI.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: reslice-agent
  namespace: reslice-system
spec:
  template:
    spec:
      containers:
        - name: agent
          env:
            - {name: RESLICE_DRIVER_ROOT, value: /run/nvidia/driver}
            - {name: RESLICE_HOST_DRIVER_ROOT, value: /run/nvidia/driver}
            # As the GPU Operator configures NVIDIA's plugin when CDI is on, its default.
            - {name: RESLICE_DEVICE_LIST_STRATEGY, value: "cdi-annotations,cdi-cri"}
            - {name: RESLICE_PASS_DEVICE_SPECS, value: "true"}
            - {name: RESLICE_CDI_HOOK, value: /usr/local/nvidia/toolkit/nvidia-cdi-hook}
          volumeMounts:
            - {name: driver, mountPath: /run/nvidia, mountPropagation: HostToContainer}
      volumes:
        # The parent folder: a mount of driver/ itself stays with the old driver container
        # when a new one takes its place.
        - name: driver
          hostPath: {path: /run/nvidia, type: DirectoryOrCreate}
