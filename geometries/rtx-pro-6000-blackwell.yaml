family: RTX-PRO-6000-Blackwell
architecture: blackwell
models:
  - NVIDIA RTX PRO 6000 Blackwell Server Edition
  - NVIDIA RTX PRO 6000 Blackwell Workstation Edition
  - NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition
memoryMib: 97887
modeChangeNeedsReset: false
modeSurvivesReboot: false
profiles:
  - {name: 1g.24gb, size: 3, starts: [0, 3, 6, 9], limit: 4, enum: 0, id: 14, memoryMib: 24192, multiprocessors: 46}
  - {name: 1g.24gb+me, size: 3, starts: [0, 3, 6, 9], limit: 1, enum: 7, id: 21, memoryMib: 24192, multiprocessors: 46}
  - {name: 1g.24gb+gfx, size: 3, starts: [0, 3, 6, 9], limit: 4, enum: 10, id: 47, memoryMib: 24192, multiprocessors: 46}
  - {name: 1g.24gb+me.all, size: 3, starts: [0, 3, 6, 9], limit: 1, enum: 15, id: 65, memoryMib: 24192, multiprocessors: 46}
  - {name: 1g.24gb-me, size: 3, starts: [0, 3, 6, 9], limit: 4, enum: 13, id: 67, memoryMib: 24192, multiprocessors: 46}
  - {name: 2g.48gb, size: 6, starts: [0, 6], limit: 2, enum: 1, id: 5, memoryMib: 48512, multiprocessors: 94}
  - {name: 2g.48gb+gfx, size: 6, starts: [0, 6], limit: 2, enum: 11, id: 35, memoryMib: 48512, multiprocessors: 94}
  - {name: 2g.48gb+me.all, size: 6, starts: [0, 6], limit: 1, enum: 16, id: 64, memoryMib: 48512, multiprocessors: 94}
  - {name: 2g.48gb-me, size: 6, starts: [0, 6], limit: 2, enum: 14, id: 66, memoryMib: 48512, multiprocessors: 94}
  - {name: 4g.96gb, size: 12, starts: [0], limit: 1, enum: 3, id: 0, memoryMib: 97408, multiprocessors: 188}
  - {name: 4g.96gb+gfx, size: 12, starts: [0], limit: 1, enum: 12, id: 32, memoryMib: 97408, multiprocessors: 188}
evidence:
  names: real-output
  ids: real-output
  profileMemory: real-output
  placements: real-output
  boardMemory: real-output
notes:
  - Captured on the Server Edition with driver 610. Another host had 23.12 GiB for 1g.24gb.
  - Workstation editions need a recent vBIOS and the compute display mode.
sources:
  - https://github.com/kubesimplify/website/blob/c3935fb39b712624992004e48e4e2cc7d05bd477/content/blog/slicing-gpus-in-kubernetes-with-nvidia-mig.md
  - https://github.com/GoogleCloudPlatform/container-engine-accelerators/blob/master/partition_gpu/partition_gpu.go
  - https://docs.nvidia.com/datacenter/tesla/mig-user-guide/supported-mig-profiles.html
