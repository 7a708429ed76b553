# For a kubelet that is not in /var/lib/kubelet. Put your paths here.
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
            volumes:
              # Below the kubelet's --root-dir.
              - name: pod-resources
                hostPath: {path: /var/lib/k0s/kubelet/pod-resources}
              # --root-dir does not move this one. Only a kubelet in a container has it elsewhere.
              - name: device-plugins
                hostPath: {path: /var/lib/kubelet/device-plugins}
  - target: {kind: DaemonSet, name: reslice-agent-dra}
    patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: reslice-agent-dra, namespace: reslice-system}
      spec:
        template:
          spec:
            volumes:
              # Below --root-dir too.
              - name: plugins-registry
                hostPath: {path: /var/lib/k0s/kubelet/plugins_registry}
