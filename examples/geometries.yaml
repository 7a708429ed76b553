# Restricts what may be carved on the H100. A GPU's layout must fit within one line.
# Other models stay unrestricted. geometries/allowed/ has a complete table for each family.
apiVersion: v1
kind: ConfigMap
metadata:
  name: reslice-geometries
  namespace: reslice-system
data:
  geometries.yaml: |
    - models: [NVIDIA H100 80GB HBM3]
      allowedGeometries:
        - {7g.80gb: 1}
        - {4g.40gb: 1, 3g.40gb: 1}
        - {4g.40gb: 1, 2g.20gb: 1, 1g.10gb: 1}
        - {4g.40gb: 1, 1g.10gb: 3}
        - {3g.40gb: 1, 2g.20gb: 1, 1g.10gb: 2}
        - {2g.20gb: 3, 1g.10gb: 1}
        - {2g.20gb: 2, 1g.10gb: 3}
        - {1g.10gb: 7}
