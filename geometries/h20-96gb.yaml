family: H20-96GB
architecture: hopper
models:
  - NVIDIA H20
memoryMib: 97871
modeChangeNeedsReset: false
modeSurvivesReboot: false
profiles:
  - {name: 1g.12gb, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 7, enum: 0, id: 19}
  - {name: 1g.12gb+me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, enum: 7, id: 20}
  - {name: 1g.24gb, size: 2, starts: [0, 2, 4, 6], limit: 4, enum: 9, id: 15}
  - {name: 2g.24gb, size: 2, starts: [0, 2, 4], limit: 3, enum: 1, id: 14}
  - {name: 3g.48gb, size: 4, starts: [0, 4], limit: 2, enum: 2, id: 9}
  - {name: 4g.48gb, size: 4, starts: [0], limit: 1, enum: 3, id: 5}
  - {name: 7g.96gb, size: 8, starts: [0], limit: 1, enum: 4, id: 0}
evidence:
  names: vendor-doc
  ids: inferred
  profileMemory: unknown
  placements: inferred
  boardMemory: real-output
notes:
  - NVIDIA documents 1g.12gb, 2g.24gb and 3g.48gb. The rest is modelled on the GH200.
sources:
  - https://github.com/NVIDIA/gpu-operator/blob/a22dbf671f2e26f9a1e342f8eea28e196235e110/assets/state-mig-manager/0400_configmap.yaml
  - https://docs.nvidia.com/datacenter/tesla/mig-user-guide/supported-gpus.html
