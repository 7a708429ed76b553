family: H100-80GB-PCIe
architecture: hopper
models:
  - NVIDIA H100 PCIe
memoryMib: 81559
modeChangeNeedsReset: false
modeSurvivesReboot: false
profiles:
  - {name: 1g.10gb, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 7, enum: 0, id: 19, memoryMib: 9856, multiprocessors: 14}
  - {name: 1g.10gb+me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, enum: 7, id: 20, memoryMib: 9856, multiprocessors: 14}
  - {name: 1g.20gb, size: 2, starts: [0, 2, 4, 6], limit: 4, enum: 9, id: 15, memoryMib: 19968, multiprocessors: 14}
  - {name: 2g.20gb, size: 2, starts: [0, 2, 4], limit: 3, enum: 1, id: 14, memoryMib: 19968, multiprocessors: 30}
  - {name: 3g.40gb, size: 4, starts: [0, 4], limit: 2, enum: 2, id: 9, memoryMib: 40192, multiprocessors: 46}
  - {name: 4g.40gb, size: 4, starts: [0], limit: 1, enum: 3, id: 5, memoryMib: 40192, multiprocessors: 62}
  - {name: 7g.80gb, size: 8, starts: [0], limit: 1, enum: 4, id: 0, memoryMib: 80896, multiprocessors: 114}
evidence:
  names: real-output
  ids: real-output
  profileMemory: real-output
  placements: real-output
  boardMemory: real-output
notes:
  - Figures are driver 525's.
sources:
  - https://github.com/scaleway/docs-content/blob/00ec3d1cb6978e4f4df284b8dd0dd9f056c9f687/pages/gpu/how-to/use-nvidia-mig-technology.mdx
