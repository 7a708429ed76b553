# A second agent in each pod, which takes over the moment the first one dies. See docs/install.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: reslice-agent}
    # A copy, so that it has whatever the overlay gave the first.
    patch: |
      - {op: copy, from: /spec/template/spec/containers/0, path: /spec/template/spec/containers/1}
      - {op: replace, path: /spec/template/spec/containers/1/name, value: spare}
      - {op: add, path: /spec/template/spec/containers/1/args/-, value: "--probe-address=:8081"}
      - {op: replace, path: /spec/template/spec/containers/1/ports, value: [{name: spare, containerPort: 8081}]}
      - {op: replace, path: /spec/template/spec/containers/1/startupProbe/httpGet/port, value: spare}
      - {op: replace, path: /spec/template/spec/containers/1/livenessProbe/httpGet/port, value: spare}
