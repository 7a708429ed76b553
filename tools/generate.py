"""Writes every derived file. A test fails when one is stale."""

import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from reslice.model.buildable import complete_entry
from reslice.model.families import Family, families
from reslice.model.records import Json
from tools import ROOT
from tools.crd import partition_crd, sharing_crd
from tools.dra import dra_files
from tools.reference import fields_page, flags_page

_IN_THE_CHART = ("base/**/*", "webhook/**/*", "monitoring/*", "overlays/gpu-operator/*", "dra/*")
_NOT_IN_THE_CHART = ("kustomization.yaml", "monitoring/planner.yaml")


def derived_files() -> dict[Path, str]:
    crds = {
        ROOT / "crds/partitionpolicy.yaml": _crd_file("policies", partition_crd()),
        ROOT / "crds/sharingpolicy.yaml": _crd_file("sharing", sharing_crd()),
    }
    all_crds = "---\n".join(crds.values())
    return {
        **crds,
        # A copy, since kustomize reads no file outside its folder.
        ROOT / "manifests/base/crds.yaml": all_crds,
        **(dra := dra_files()),
        **_chart_files(),
        **{_in_chart(path): text for path, text in dra.items()},
        ROOT / "manifests/chart/files/base/crds.yaml": all_crds,
        ROOT / "docs/flags.md": flags_page(),
        ROOT / "docs/fields.md": fields_page([partition_crd(), sharing_crd()]),
        **{
            ROOT / f"geometries/allowed/{family.family.lower()}.yaml": _allowed_table(family)
            for family in families()
            if family.profiles
        },
        **_grpc_stubs(),
    }


def _chart_files() -> dict[Path, str]:
    """Copies of the manifests, since Helm, too, reads no file outside its folder."""
    manifests = ROOT / "manifests"
    return {
        _in_chart(path): path.read_text()
        for pattern in _IN_THE_CHART
        for path in manifests.glob(pattern)
        if path.is_file() and not any(map(path.match, _NOT_IN_THE_CHART))
    }


def _in_chart(path: Path) -> Path:
    return ROOT / "manifests/chart/files" / path.relative_to(ROOT / "manifests")


def _crd_file(module: str, crd: Json) -> str:
    header = f"# Generated from reslice.model.{module} by `make generate`.\n"
    return header + yaml.safe_dump(crd, sort_keys=False)


def _allowed_table(family: Family) -> str:
    return (
        f"# Everything that the {family.family} can build. A layout must fit within one line.\n"
        f"# Generated from geometries/{family.family.lower()}.yaml by `make generate`.\n"
        + complete_entry(family.models, family.grid)
    )


def _grpc_stubs() -> dict[Path, str]:
    source = ROOT / "operator"
    with tempfile.TemporaryDirectory() as out:
        outputs = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{source}", *outputs]
        subprocess.run([*protoc, *source.rglob("*.proto")], check=True)
        return {source / p.relative_to(out): p.read_text() for p in Path(out).rglob("*_pb2*")}


if __name__ == "__main__":
    for path, text in derived_files().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
