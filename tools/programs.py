"""Installs the programs that checks need from conda-forge, into the user's cache."""

import asyncio
from collections.abc import Sequence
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
            asyncio.run(install([f"{package} {version}.*"], draft))
    return prefix / "bin" / name


async def install(packages: Sequence[str], prefix: Path, home: str | None = None) -> None:
    """Fill `prefix`, a folder from `building`. `home` is where its programs will be run from."""
    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(prefix.parent / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    cache = prefix.parent / "packages"
    await rattler.install(
        records, prefix, cache, show_progress=False, alternative_target_prefix=home
    )
