family: H20-3e-141GB
architecture: hopper
models:
  - NVIDIA H20-3e
memoryMib: 143771
modeChangeNeedsReset: false
modeSurvivesReboot: false
profiles:
  - {name: 1g.18gb, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 7, enum: 0, id: 19}
  - {name: 1g.18gb+me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, enum: 7, id: 20}
  - {name: 1g.35gb, size: 2, starts: [0, 2, 4, 6], limit: 4, enum: 9, id: 15}
  - {name: 2g.35gb, size: 2, starts: [0, 2, 4], limit: 3, enum: 1, id: 14}
  - {name: 3g.71gb, size: 4, starts: [0, 4], limit: 2, enum: 2, id: 9}
  - {name: 4g.71gb, size: 4, starts: [0], limit: 1, enum: 3, id: 5}
  - {name: 7g.141gb, size: 8, starts: [0], limit: 1, enum: 4, id: 0}
evidence:
  names: inferred
  ids: inferred
  profileMemory: unknown
  placements: inferred
  boardMemory: real-output
notes:
  - Modelled on the H200, which has as much memory.
sources:
  - https://github.com/NVIDIA/open-gpu-kernel-modules/blob/df1c9a3de2be4b130f4fc7680f7198193d8ac6ad/src/nvidia/generated/g_nv_name_released.h
