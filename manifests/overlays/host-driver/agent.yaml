# The driver is installed on the host.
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
            - {name: RESLICE_DRIVER_ROOT, value: /driver-root}
            - {name: RESLICE_HOST_DRIVER_ROOT, value: /}
            # Also makes the agent create each new slice's capability nodes on the host.
            - {name: RESLICE_PASS_DEVICE_SPECS, value: "true"}
          volumeMounts:
            # A driver spreads over /usr, /lib, /etc and /run, with links between them.
            - {name: driver, mountPath: /driver-root, readOnly: true, mountPropagation: HostToContainer}
            - {name: dev, mountPath: /driver-root/dev}
      volumes:
        - name: driver
          hostPath: {path: /, type: Directory}
        - name: dev
          hostPath: {path: /dev, type: Directory}
