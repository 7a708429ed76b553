"""`reslice agent`."""

import contextlib
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from reslice.cli.daemons import MetricsAddress, ProbeAddress, run_daemon
from reslice.cli.logs import LogFormat, LogFormatOption, set_up_logging
from reslice.cli.options import BackendName
from reslice.model.xids import HARMLESS_XIDS


def _option(name: str, text: str, **terms: Any) -> Any:
    variable = f"RESLICE_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=variable, help=text, **terms)


def _feature(name: str, what: str, module: str) -> Any:
    return typer.Option(
        f"--{name}-enabled/--no-{name}-enabled",
        envvar=f"RESLICE_{name.upper()}_ENABLED",
        help=f"Give containers {what}. Default: with --host-root, where {module} is loaded.",
    )


@contextlib.contextmanager
def _reading(flag: str, advice: str | None = None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise typer.BadParameter(advice or str(error), param_hint=flag) from None


def _words(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def _xids(text: str) -> Container[int]:
    if (words := _words(text)) == ["all"]:
        return range(2**64)
    with _reading("--ignore-xids", "expected numbers such as 13,31, harmless, all or none"):
        numbers = frozenset(() if words == ["none"] else map(int, set(words) - {"harmless"}))
    return numbers | HARMLESS_XIDS if "harmless" in words else numbers


def _run_keeper(backend: BackendName, kubelet_dir: Path, state_dir: Path, memory_limit: int) -> int:
    import asyncio

    from reslice.agent.deviceplugin.relay import PluginRelay
    from reslice.agent.deviceplugin.sockets import Sockets
    from reslice.agent.dra.relay import DraRelay
    from reslice.agent.keeper import SharedLock, keep

    sockets = Sockets(kubelet_dir)
    lock = SharedLock(state_dir, sockets.folder)
    relay = DraRelay() if backend is BackendName.DRA else PluginRelay(sockets)
    return asyncio.run(keep(relay, lock, memory_limit))


def command(
    node: Annotated[str, _option("node", "The name of this node.")],
    backend: Annotated[
        BackendName,
        _option("backend", "How the kubelet gets devices. dra needs Kubernetes 1.34 or newer."),
    ] = BackendName.DEVICE_PLUGIN,
    kubelet_dir: Annotated[
        Path,
        _option(
            "kubelet-dir",
            "Holds device-plugins/ and pod-resources/, and for DRA plugins_registry/.",
        ),
    ] = Path("/var/lib/kubelet"),
    state_dir: Annotated[
        Path, _option("state-dir", "Where the agent remembers what it has allocated.")
    ] = Path("/var/lib/reslice"),
    gpus: Annotated[
        str,
        _option(
            "gpus",
            "The GPUs for Kubernetes: indices or UUIDs, separated by commas, or all. "
            "The others are never offered or changed.",
        ),
    ] = "all",
    host_root: Annotated[
        Path | None,
        _option(
            "host-root",
            "Where the host's / is mounted. The agent then finds the driver and the container "
            "toolkit by itself.",
        ),
    ] = None,
    device_list_strategy: Annotated[
        str | None,
        _option(
            "device-list-strategy",
            "How containers get their devices: envvar, volume-mounts, cdi-annotations or cdi-cri. "
            "Separate several with commas. Default: what suits the toolkit, or else envvar.",
        ),
    ] = None,
    pass_device_specs: Annotated[
        bool, _option("pass-device-specs", "Also name the device nodes to the kubelet.")
    ] = False,
    driver_root: Annotated[
        Path | None,
        _option(
            "driver-root",
            "Where the driver's root is mounted. Default: below --host-root, or else the loader "
            "finds NVML.",
        ),
    ] = None,
    host_driver_root: Annotated[
        Path | None,
        _option(
            "host-driver-root",
            "The driver's root as the host sees it. Default: where it is found, or else /.",
        ),
    ] = None,
    host_dev_root: Annotated[
        Path | None,
        _option(
            "host-dev-root",
            "The host's folder whose dev/ has the driver's nodes. Default: the driver's root if "
            "that has a dev/, or else /.",
        ),
    ] = None,
    cdi_dir: Annotated[Path, _option("cdi-dir", "Where to write the CDI specs.")] = Path(
        "/var/run/cdi"
    ),
    cdi_hook: Annotated[
        Path | None,
        _option(
            "cdi-hook",
            "nvidia-cdi-hook's path on the host. Default: the toolkit's, or else in /usr/bin.",
        ),
    ] = None,
    nvidia_ctk: Annotated[
        str, _option("nvidia-ctk", "The program that generates the CDI spec.")
    ] = "nvidia-ctk",
    mount: Annotated[
        list[str] | None,
        _option(
            "mount",
            "HOST:CONTAINER, read-only unless :rw follows. Every container with a device gets this "
            "path of the host. May be repeated.",
        ),
    ] = None,
    gds_enabled: Annotated[bool | None, _feature("gds", "GPUDirect Storage", "nvidia_fs")] = None,
    mofed_enabled: Annotated[bool | None, _feature("mofed", "InfiniBand", "nvidia_fs")] = None,
    gdrcopy_enabled: Annotated[bool | None, _feature("gdrcopy", "GDRCopy", "gdrdrv")] = None,
    imex_channel_ids: Annotated[
        str,
        _option(
            "imex-channel-ids",
            "IMEX channels for every container with a device, separated by commas.",
        ),
    ] = "",
    kernel_root: Annotated[
        Path, _option("kernel-root", "Holds the kernel's proc/ and sys/.")
    ] = Path("/"),
    placeholder_image: Annotated[
        str,
        _option("placeholder-image", "Never pulled. Change it if an admission policy refuses it."),
    ] = "reslice.invalid/placeholder:never",
    ignore_xids: Annotated[
        str,
        _option(
            "ignore-xids",
            "XID errors that are no fault, separated by commas, or all, or none. "
            "harmless stands for those that need no reset or repair.",
        ),
    ] = "harmless",
    standby: Annotated[
        bool,
        _option("standby", "If another agent runs on this node, take over as soon as it ends."),
    ] = False,
    memory_limit: Annotated[
        int,
        _option(
            "memory-limit",
            "The container's limit, in bytes. The agent's process is replaced if it takes half.",
            min=1,
        ),
    ] = 2**30,
    pause_clients: Annotated[
        bool,
        typer.Option(
            envvar="RESLICE_PAUSE_CLIENTS",
            help="Pause the GPU Operator's DCGM pods while they block a switch of the MIG mode.",
        ),
    ] = True,
    reload_dcgm_exporter: Annotated[
        bool,
        typer.Option(
            envvar="RESLICE_RELOAD_DCGM_EXPORTER",
            help="After carves, have this node's dcgm-exporter list the slices again. Only an "
            "agent in a pod does.",
        ),
    ] = True,
    probe_address: ProbeAddress = None,
    metrics_address: MetricsAddress = None,
    log_format: LogFormatOption = LogFormat.TEXT,
) -> None:
    """Run the agent: one per GPU node. It carves the GPUs and hands them to the kubelet."""
    ignored = _xids(ignore_xids)
    from reslice.agent import keeper
    from reslice.agent.hardware.selection import Selection
    from reslice.agent.runtime.extras import Feature
    from reslice.agent.runtime.settings import Settings, Strategy, parse_mounts

    with _reading("--gpus"):
        selection = Selection.parse(gpus)
    with _reading("--device-list-strategy", f"choose from {', '.join(Strategy)}"):
        strategies = frozenset(map(Strategy, _words(device_list_strategy or "")))
    with _reading("--mount"):
        mounts = parse_mounts(mount or ())
    with _reading("--imex-channel-ids", "expected numbers such as 0,1"):
        channels = tuple(map(int, _words(imex_channel_ids)))
    if not (inheritance := keeper.inherited()):
        set_up_logging(log_format, node=node)
        raise typer.Exit(_run_keeper(backend, kubelet_dir, state_dir, memory_limit))
    from reslice.agent.handlers import AgentOptions, run_agent
    from reslice.agent.runtime.delivery import Delivery

    chosen = {
        Feature.GDS: gds_enabled,
        Feature.MOFED: mofed_enabled,
        Feature.GDRCOPY: gdrcopy_enabled,
    }
    settings = Settings(
        strategies=strategies or None,
        pass_device_specs=pass_device_specs,
        host_root=host_root,
        driver_root=driver_root,
        host_driver_root=host_driver_root,
        host_dev_root=host_dev_root,
        cdi_dir=cdi_dir,
        nvidia_ctk=nvidia_ctk,
        cdi_hook=cdi_hook,
        mounts=mounts,
        features={feature: is_on for feature, is_on in chosen.items() if is_on is not None},
        imex_channels=channels,
        kernel_root=kernel_root,
    )
    delivery = Delivery(settings, state_dir)
    options = AgentOptions(
        node,
        kubelet_dir,
        state_dir,
        delivery,
        placeholder_image,
        ignored,
        metrics_address,
        selection,
        pause_clients,
        reload_dcgm_exporter,
        serves_dra=backend is BackendName.DRA,
    )
    run_daemon(
        run_agent(options, inheritance, probe_address, standby=standby), log_format, node=node
    )
