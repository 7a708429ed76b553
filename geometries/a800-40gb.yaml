family: A800-40GB
architecture: ampere
models:
  - NVIDIA A800 40GB Active
  - NVIDIA A800-SXM4-40GB
modeChangeNeedsReset: true
modeSurvivesReboot: true
profiles:
  - {name: 1g.5gb, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 7, enum: 0, id: 19}
  - {name: 1g.5gb+me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, enum: 7, id: 20}
  - {name: 1g.10gb, size: 2, starts: [0, 2, 4, 6], limit: 4, enum: 9, id: 15}
  - {name: 2g.10gb, size: 2, starts: [0, 2, 4], limit: 3, enum: 1, id: 14}
  - {name: 3g.20gb, size: 4, starts: [0, 4], limit: 2, enum: 2, id: 9}
  - {name: 4g.20gb, size: 4, starts: [0], limit: 1, enum: 3, id: 5}
  - {name: 7g.40gb, size: 8, starts: [0], limit: 1, enum: 4, id: 0}
evidence:
  names: vendor-doc
  ids: inferred
  profileMemory: unknown
  placements: inferred
  boardMemory: unknown
notes:
  - NVIDIA's configuration treats the Active board as an A100 40GB. The SXM board is here by its name alone.
sources:
  - https://github.com/NVIDIA/gpu-operator/blob/a22dbf671f2e26f9a1e342f8eea28e196235e110/assets/state-mig-manager/0400_configmap.yaml
  - https://github.com/NVIDIA/open-gpu-kernel-modules/blob/df1c9a3de2be4b130f4fc7680f7198193d8ac6ad/src/nvidia/generated/g_nv_name_released.h
