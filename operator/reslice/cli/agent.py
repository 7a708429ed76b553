"""`reslice agent`."""

from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any

import typer

from reslice.cli.daemons import MetricsAddress, ProbeAddress, run_daemon
from reslice.cli.logs import LogFormat, LogFormatOption
from reslice.model.names import APPLICATION_XIDS


def _option(name: str, text: str) -> Any:
    return typer.Option(f"--{name}", envvar=f"RESLICE_{name.upper().replace('-', '_')}", help=text)


def _xids(text: str) -> Container[int]:
    words = text.lower().replace(",", " ").split()
    if words == ["all"]:
        return range(2**64)
    try:
        return frozenset(() if words == ["none"] else map(int, words))
    except ValueError:
        cause = "expected numbers such as 13,31, or all, or none"
        raise typer.BadParameter(cause, param_hint="--ignore-xids") from None


def command(
    node: Annotated[str, _option("node", "The name of this node.")],
    kubelet_dir: Annotated[
        Path, _option("kubelet-dir", "Holds device-plugins/ and pod-resources/.")
    ] = Path("/var/lib/kubelet"),
    state_dir: Annotated[
        Path, _option("state-dir", "Where the agent remembers what it has allocated.")
    ] = Path("/var/lib/reslice"),
    device_list_strategy: Annotated[
        str,
        _option(
            "device-list-strategy",
            "How containers get their devices: envvar, volume-mounts, cdi-annotations or cdi-cri. "
            "Separate several with commas.",
        ),
    ] = "envvar",
    pass_device_specs: Annotated[
        bool, _option("pass-device-specs", "Also name the device nodes to the kubelet.")
    ] = False,
    driver_root: Annotated[
        Path | None,
        _option(
            "driver-root", "Where the driver's root is mounted. Default: the loader finds NVML."
        ),
    ] = None,
    host_driver_root: Annotated[
        Path, _option("host-driver-root", "The driver's root as the host sees it.")
    ] = Path("/"),
    cdi_dir: Annotated[Path, _option("cdi-dir", "Where to write the CDI spec.")] = Path(
        "/var/run/cdi"
    ),
    cdi_hook: Annotated[Path, _option("cdi-hook", "nvidia-cdi-hook's path on the host.")] = Path(
        "/usr/bin/nvidia-cdi-hook"
    ),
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
    placeholder_image: Annotated[
        str,
        _option("placeholder-image", "Never pulled. Change it if an admission policy refuses it."),
    ] = "reslice.invalid/placeholder:never",
    ignore_xids: Annotated[
        str,
        _option(
            "ignore-xids",
            "XID errors that are no fault, separated by commas. Also: all, or none.",
        ),
    ] = ",".join(map(str, APPLICATION_XIDS)),
    standby: Annotated[
        bool,
        _option("standby", "If another agent runs on this node, take over as soon as it ends."),
    ] = False,
    probe_address: ProbeAddress = None,
    metrics_address: MetricsAddress = None,
    log_format: LogFormatOption = LogFormat.TEXT,
) -> None:
    """Run the agent: one per GPU node. It carves the GPUs and is their device plugin."""
    ignored = _xids(ignore_xids)
    from reslice.agent.loop import AgentOptions, run_agent
    from reslice.agent.runtime.delivery import Delivery, Strategy
    from reslice.agent.runtime.mounts import parse_mounts

    try:
        strategies = frozenset(Strategy(name.strip()) for name in device_list_strategy.split(","))
    except ValueError:
        cause = f"choose from {', '.join(Strategy)}"
        raise typer.BadParameter(cause, param_hint="--device-list-strategy") from None
    try:
        mounts = parse_mounts(mount or ())
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--mount") from None
    paths = driver_root, host_driver_root, cdi_dir, nvidia_ctk, cdi_hook
    delivery = Delivery(strategies, pass_device_specs, *paths, mounts=mounts)
    options = AgentOptions(
        node, kubelet_dir, state_dir, delivery, placeholder_image, ignored, metrics_address
    )
    run_daemon(run_agent(options, probe_address, standby=standby), log_format, node=node)
