family: GH200-144GB
architecture: hopper
models:
  - NVIDIA GH200 144G HBM3e
memoryMib: 146831
modeChangeNeedsReset: false
modeSurvivesReboot: false
profiles:
  - {name: 1g.18gb, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 7, enum: 0, id: 19, memoryMib: 17920, multiprocessors: 16}
  - {name: 1g.18gb+me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, enum: 7, id: 20, memoryMib: 17920, multiprocessors: 16}
  - {name: 1g.36gb, size: 2, starts: [0, 2, 4, 6], limit: 4, enum: 9, id: 15, memoryMib: 36096, multiprocessors: 26}
  - {name: 2g.36gb, size: 2, starts: [0, 2, 4], limit: 3, enum: 1, id: 14, memoryMib: 36096, multiprocessors: 32}
  - {name: 3g.72gb, size: 4, starts: [0, 4], limit: 2, enum: 2, id: 9}
  - {name: 4g.72gb, size: 4, starts: [0], limit: 1, enum: 3, id: 5}
  - {name: 7g.144gb, size: 8, starts: [0], limit: 1, enum: 4, id: 0}
evidence:
  names: real-output
  ids: real-output
  profileMemory: real-output
  placements: inferred
  boardMemory: inferred
notes:
  - 3g, 4g and 7g are documented by name only. The board's memory rests on one third-party fixture.
sources:
  - https://github.com/NVIDIA/mig-parted/pull/139
  - https://github.com/NVIDIA/gpu-operator/blob/a22dbf671f2e26f9a1e342f8eea28e196235e110/assets/state-mig-manager/0400_configmap.yaml
