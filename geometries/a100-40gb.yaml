family: A100-40GB
architecture: ampere
models:
  - NVIDIA A100-SXM4-40GB
  - NVIDIA A100-PCIE-40GB
  - NVIDIA A100-PG509-200
  - A100-SXM4-40GB
  - A100-PCIE-40GB
memoryMib: 40960
modeChangeNeedsReset: true
modeSurvivesReboot: true
profiles:
  - {name: 1g.5gb, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 7, enum: 0, id: 19, memoryMib: 4864, multiprocessors: 14}
  - {name: 1g.5gb+me, size: 1, starts: [0, 1, 2, 3, 4, 5, 6], limit: 1, enum: 7, id: 20, memoryMib: 4864, multiprocessors: 14}
  - {name: 1g.10gb, size: 2, starts: [0, 2, 4, 6], limit: 4, enum: 9, id: 15, memoryMib: 9856, multiprocessors: 14}
  - {name: 2g.10gb, size: 2, starts: [0, 2, 4], limit: 3, enum: 1, id: 14, memoryMib: 9856, multiprocessors: 28}
  - {name: 3g.20gb, size: 4, starts: [0, 4], limit: 2, enum: 2, id: 9, memoryMib: 19968, multiprocessors: 42}
  - {name: 4g.20gb, size: 4, starts: [0], limit: 1, enum: 3, id: 5, memoryMib: 19968, multiprocessors: 56}
  - {name: 7g.40gb, size: 8, starts: [0], limit: 1, enum: 4, id: 0, memoryMib: 40192, multiprocessors: 98}
evidence:
  names: real-output
  ids: real-output
  profileMemory: real-output
  placements: real-output
  boardMemory: real-output
notes:
  - Some drivers report 40536 MiB for the board.
  - Older drivers lack ids 15 and 20, report slightly more memory, and drop NVIDIA from the name.
sources:
  - https://docs.nvidia.com/datacenter/tesla/mig-user-guide/getting-started-with-mig.html
  - https://github.com/caps-tum/sys-sage/blob/fd23d9ee381675da02e266e0656a55cf0c2152ca/src/nvidia_mig.cpp
  - https://github.com/NVIDIA/k8s-test-infra/tree/3b2b865d91b1844baa9feeca2820d2fab65414c7/tests/e2e/go/assertions/nvidiasmi/testdata/hardware
  - https://github.com/NVIDIA/gpu-operator/blob/a22dbf671f2e26f9a1e342f8eea28e196235e110/assets/state-mig-manager/0400_configmap.yaml
