"""The family of the boards that a mig-parted `device-filter` names."""

from reslice.model.families import Family, family_of

PCI_DEVICES = {
    "A30": "20B7",
    "A100-40GB": "20B0 20B1 20F1",
    "A100-80GB": "20B2 20B5",
    "A800-40GB": "20F6 20BD",
    "A800-80GB": "20F3 20F5",
    "H100-80GB-SXM": "2330",
    "H100-80GB-PCIe": "2331",
    "H800-80GB": "2322 2324",
    "H100-NVL-94GB": "2321 233A",
    "GH200-96GB": "2342 233D",
    "H20-96GB": "2329",
    "H20-3e-141GB": "232C",
    "H200-141GB": "2335 233B",
    "GH200-144GB": "2348",
    "B200-180GB": "2901",
    "GB200-186GB": "2941",
    "B300-269GB": "3182",
    "GB300-278GB": "31C2",
    "RTX-PRO-6000-Blackwell": "2BB1 2BB4 2BB5",
    "RTX-PRO-5000-Blackwell": "2BB3",
    "RTX-PRO-4500-Blackwell": "2C31",
}

OTHER_PROFILES = {"GB200-186GB": {"1g.24gb", "3g.95gb", "4g.95gb", "7g.189gb"}}
"""Some boards of these families have more memory, and so other profiles, under the same model."""

_FAMILY_NAMES = {f"0x{i}10DE": name for name, ids in PCI_DEVICES.items() for i in ids.split()}


def family_of_board(board: str) -> Family | None:
    """`board` is a PCI ID such as 0x20B010DE, with or without a subsystem's."""
    name = _FAMILY_NAMES.get(board.partition(":")[0])
    return family_of(name) if name else None
