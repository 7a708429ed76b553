family: GB300-278GB
architecture: blackwell
models:
  - NVIDIA GB300
memoryMib: 284208
modeChangeNeedsReset: false
modeSurvivesReboot: false
profiles:
  - {name: 1g.35gb, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 7, enum: 0, id: 19}
  - {name: 1g.35gb+me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, enum: 7, id: 20}
  - {name: 1g.70gb, size: 2, starts: [0, 2, 4, 6], limit: 4, enum: 9, id: 15}
  - {name: 2g.70gb, size: 2, starts: [0, 2, 4], limit: 3, enum: 1, id: 14}
  - {name: 3g.139gb, size: 4, starts: [0, 4], limit: 2, enum: 2, id: 9}
  - {name: 4g.139gb, size: 4, starts: [0], limit: 1, enum: 3, id: 5}
  - {name: 7g.278gb, size: 8, starts: [0], limit: 1, enum: 4, id: 0}
evidence:
  names: vendor-doc
  ids: inferred
  profileMemory: unknown
  placements: inferred
  boardMemory: real-output
notes:
  - A 252 GB board with other profile names has been reported, without confirmation.
sources:
  - https://github.com/NVIDIA/gpu-operator/blob/a22dbf671f2e26f9a1e342f8eea28e196235e110/assets/state-mig-manager/0400_configmap.yaml
  - https://github.com/NVIDIA/k8s-test-infra/tree/3b2b865d91b1844baa9feeca2820d2fab65414c7/tests/e2e/go/assertions/nvidiasmi/testdata/hardware
