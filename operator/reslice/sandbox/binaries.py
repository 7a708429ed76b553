"""Finds Kubernetes' own programs, or installs them into the user's cache."""

import asyncio
import fcntl
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

VERSION = "1.34"
PACKAGES = (f"kubernetes-server {VERSION}.*", f"kubernetes-client {VERSION}.*", "etcd 3.4.*")
REQUIRED = ("etcd", "kube-apiserver", "kube-scheduler")
_OTHERWISE = f"name a directory that holds {', '.join(REQUIRED)}"


class SandboxError(Exception):
    """The sandbox cannot go on. The message is written for the user."""


def missing_extra(package: str) -> SandboxError:
    return SandboxError(
        f"The sandbox needs {package}. Install reslice with its `sandbox` extra: "
        'in a clone, pip install ".[sandbox]"'
    )


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "reslice"


def kubernetes_binaries(directory: Path | None = None) -> Path:
    """Return a folder with the REQUIRED programs. Ours also has kubelet and kubectl."""
    advice = "Add them, or name no directory to have them downloaded."
    if directory is None:
        prefix = cache_directory() / f"kubernetes-{VERSION}"
        try:
            with building(prefix) as draft:
                if draft:
                    asyncio.run(_install(draft))
        except OSError as error:
            raise SandboxError(
                f"Cannot install Kubernetes: {error}. Set XDG_CACHE_HOME to a writable directory."
            ) from error
        directory, advice = prefix / "bin", f"Delete {prefix} to have them downloaded again."
    directory = directory.absolute()
    if missing := [name for name in REQUIRED if not shutil.which(directory / name)]:
        raise SandboxError(f"{directory} lacks these programs: {', '.join(missing)}. {advice}")
    return directory


@contextmanager
def building(target: Path) -> Iterator[Path | None]:
    """Yield an empty folder that becomes `target` on success, or None if `target` exists.

    Callers take turns, and one that is interrupted leaves no `target` behind.
    The folder's parent is scratch space.
    """
    if target.exists():
        yield None
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{target}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():
            yield None
            return
        scratch = Path(f"{target}.partial")
        shutil.rmtree(scratch, ignore_errors=True)
        draft = scratch / "draft"
        draft.mkdir(parents=True)
        try:
            yield draft
            draft.rename(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


async def _install(prefix: Path) -> None:
    try:
        import rattler
        from rattler import exceptions
    except ImportError as error:
        raise missing_extra("py-rattler") from error

    print(f"Downloading Kubernetes {VERSION} from conda-forge (150 MB, once).", file=sys.stderr)
    try:
        records = await rattler.solve(
            ["conda-forge"],
            PACKAGES,
            gateway=rattler.Gateway(prefix.parent / "index", show_progress=True),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, prefix.parent / "packages", show_progress=True)
        print(file=sys.stderr)  # The progress bar leaves its last line open.
    except exceptions.SolverError as error:
        raise SandboxError(
            f"conda-forge has no Kubernetes {VERSION} and etcd for {platform.system()} on "
            f"{platform.machine()}. Use Linux on x86-64, or {_OTHERWISE}.\n{error}"
        ) from error
    except (exceptions.GatewayError, exceptions.InstallerError) as error:
        raise SandboxError(
            f"Cannot download Kubernetes from conda-forge. Check the network and the free space "
            f"in {cache_directory()}, or {_OTHERWISE}.\n{error}"
        ) from error
