"""`reslice demo`."""

import shlex
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from reslice.cli.errors import fail
from reslice.cli.options import BackendName

_CARVE_SECONDS = 0.2
"""What researchers report for creating or destroying an instance on real GPUs."""


def command(
    keep: Annotated[
        bool, typer.Option("--keep", envvar="RESLICE_KEEP", help="Keep running until Ctrl-C.")
    ] = False,
    binaries: Annotated[
        Path | None,
        typer.Option(
            envvar="RESLICE_BINARIES",
            help="A folder with etcd, kube-apiserver and kube-scheduler. Default: download them.",
        ),
    ] = None,
    backend: Annotated[
        BackendName,
        typer.Option(envvar="RESLICE_BACKEND", help="How the agents hand devices to the kubelet."),
    ] = BackendName.DEVICE_PLUGIN,
) -> None:
    """Watch reslice carve and share simulated GPUs. Needs no root, Docker, cluster or GPU."""
    from reslice.sandbox.binaries import SandboxError

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        _run(binaries, keep, backend)
    except (SandboxError, OSError) as error:
        fail(error)


def _run(binaries: Path | None, keep: bool, backend: BackendName) -> None:
    from reslice.cli.demo.story import EMPTY_NODE, NODES, Story
    from reslice.cli.rendering.screen import new_console
    from reslice.model.data import data_folder
    from reslice.sandbox import controllers, deployment
    from reslice.sandbox.binaries import kubernetes_binaries
    from reslice.sandbox.controlplane import HOST, control_plane, reserve_port
    from reslice.sandbox.driver import Machine, SimulatedGpu
    from reslice.sandbox.kubelet import stand_in_node
    from reslice.sandbox.observer import Observer

    console = new_console()
    folder, is_dra = kubernetes_binaries(binaries), backend is BackendName.DRA
    with ExitStack() as stack:
        console.print("Starting a real API server and scheduler, with simulated GPUs and kubelets.")
        plane = stack.enter_context(
            control_plane(folder, feature_gates=deployment.DRA_GATES if is_dra else ())
        )
        deployment.install(plane)
        if is_dra:
            deployment.install_dra(plane)
            both = f"{controllers.OF_CLAIMS},{controllers.OF_DEPLOYMENTS}"
            stack.enter_context(controllers.controller_manager(plane, both))
        address = f"{HOST}:{reserve_port(stack)}"
        deployment.install_webhook(plane, address)
        webhook = stack.enter_context(deployment.webhook(plane, address))
        stack.enter_context(deployment.planner(plane))
        machines, kubelets = {}, {}

        def add_node(name: str, gpus: list[SimulatedGpu]) -> None:
            machines[name] = machine = Machine.create(plane.root / name, gpus)
            machine.trouble.slow("nvmlDeviceCreateGpuInstanceWithPlacement", _CARVE_SECONDS)
            machine.trouble.slow("nvmlGpuInstanceDestroy", _CARVE_SECONDS)
            kubelets[name] = stack.enter_context(stand_in_node(plane, name))
            flags = [f"--backend={backend}", f"--cdi-dir={kubelets[name].cdi_dir}"]
            stack.enter_context(deployment.agent(plane, kubelets[name], machine, flags))

        for name, gpus in NODES.items():
            add_node(name, gpus)
        webhook.wait_until(lambda: deployment.webhook_answers(plane), "the webhook to answer")
        story = Story(console, Observer(plane.client), machines, kubelets)
        story.tell(is_dra)
        if not keep:
            console.print("\nThat is all. To try your own pods, run: reslice demo --keep")
            return
        if not is_dra and (folder / controllers.PROGRAM).exists():
            stack.enter_context(controllers.controller_manager(plane))
        add_node(*EMPTY_NODE)
        story.an_empty_node_joins()
        lines = [
            "\nThe cluster keeps running until Ctrl-C. In another terminal:\n",
            f"export KUBECONFIG={shlex.quote(str(plane.kubeconfig))}",
            f'export PATH="$PATH":{shlex.quote(str(folder))}',
            f"kubectl apply -f {shlex.quote(str(data_folder('examples') / 'pod.yaml'))}",
            "kubectl describe pod small-job",
        ]
        try:
            console.print("\n".join(lines), soft_wrap=True)
            signal.pause()
        except KeyboardInterrupt:
            console.print("Stopping.")
