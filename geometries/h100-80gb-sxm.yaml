family: H100-80GB-SXM
architecture: hopper
models:
  - NVIDIA H100 80GB HBM3
memoryMib: 81559
modeChangeNeedsReset: false
modeSurvivesReboot: false
profiles:
  - {name: 1g.10gb, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 7, enum: 0, id: 19, memoryMib: 9984, multiprocessors: 16}
  - {name: 1g.10gb+me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, enum: 7, id: 20, memoryMib: 9984, multiprocessors: 16}
  - {name: 1g.20gb, size: 2, starts: [0, 2, 4, 6], limit: 4, enum: 9, id: 15, memoryMib: 20096, multiprocessors: 26}
  - {name: 2g.20gb, size: 2, starts: [0, 2, 4], limit: 3, enum: 1, id: 14, memoryMib: 20096, multiprocessors: 32}
  - {name: 3g.40gb, size: 4, starts: [0, 4], limit: 2, enum: 2, id: 9, memoryMib: 40448, multiprocessors: 60}
  - {name: 4g.40gb, size: 4, starts: [0], limit: 1, enum: 3, id: 5, memoryMib: 40448, multiprocessors: 64}
  - {name: 7g.80gb, size: 8, starts: [0], limit: 1, enum: 4, id: 0, memoryMib: 81152, multiprocessors: 132}
evidence:
  names: real-output
  ids: real-output
  profileMemory: real-output
  placements: inferred
  boardMemory: real-output
notes:
  - Placements are the PCIe board's. One capture confirms 2g at 0 and 2 beside 3g at 4.
sources:
  - https://jbarrow.ai/field_notes/nvidia-mig/
  - https://github.com/NVIDIA/k8s-test-infra/tree/3b2b865d91b1844baa9feeca2820d2fab65414c7/tests/e2e/go/assertions/nvidiasmi/testdata/hardware
  - https://github.com/NVIDIA/go-nvml/issues/146
