# Everything that the A30 can build. A layout must fit within one line.
# Generated from geometries/a30.yaml by `make generate`.
- models:
    - NVIDIA A30
    - A30
  allowedGeometries:
    - {4g.24gb: 1}
    - {2g.12gb: 2}
    - {2g.12gb: 1, 1g.6gb: 2}
    - {1g.6gb: 4}
    - {2g.12gb: 1, 2g.12gb+me: 1}
    - {2g.12gb: 1, 1g.6gb: 1, 1g.6gb+me: 1}
    - {2g.12gb+me: 1, 1g.6gb: 2}
    - {1g.6gb: 3, 1g.6gb+me: 1}
