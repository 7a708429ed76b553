family: RTX-PRO-4500-Blackwell
architecture: blackwell
models:
  - NVIDIA RTX PRO 4500 Blackwell
modeChangeNeedsReset: false
modeSurvivesReboot: false
profiles: []
evidence:
  names: unknown
  ids: unknown
  profileMemory: unknown
  placements: unknown
  boardMemory: unknown
notes:
  - 32 GB and up to two instances; the profiles are unknown. The agent reads them from NVML.
sources:
  - https://docs.nvidia.com/datacenter/tesla/mig-user-guide/610/supported-gpus.html
