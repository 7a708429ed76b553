# For a driver in a folder of its own, which the agent would not find. This example is /opt/gpu/driver.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: "reslice-agent(-dra)?"}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: reslice-agent, namespace: reslice-system}
      spec:
        template:
          spec:
            containers:
              - name: agent
                env:
                  - {name: RESLICE_HOST_DRIVER_ROOT, value: /opt/gpu/driver}
                  # The last part is the folder's name.
                  - {name: RESLICE_DRIVER_ROOT, value: /driver-parent/driver}
                volumeMounts:
                  - {name: driver, mountPath: /driver-parent, mountPropagation: HostToContainer}
                  - {mountPath: /run/nvidia, $patch: delete}
            volumes:
              # The parent folder, so that the agent sees a driver that is mounted anew.
              - name: driver
                hostPath: {path: /opt/gpu, type: DirectoryOrCreate}
