"""Installs the programs that checks need from conda-forge, into the user's cache."""

import asyncio
from pathlib import Path

import rattler

from reslice.sandbox.binaries import building, cache_directory

# Pinned: a new release of a checker must not fail an unchanged tree.
_PACKAGES = {
    "actionlint": ("actionlint", "1.7.12"),
    "helm": ("kubernetes-helm", "4.2.0"),
    "prometheus": ("prometheus", "2.34"),
}


def program(name: str) -> Path:
    package, version = _PACKAGES[name]
    prefix = cache_directory() / f"{package}-{version}"
    with building(prefix) as draft:
        if draft:
            asyncio.run(_install(f"{package} {version}.*", draft))
    return prefix / "bin" / name


async def _install(package: str, prefix: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [package],
        gateway=rattler.Gateway(prefix.parent / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, prefix.parent / "packages", show_progress=False)
