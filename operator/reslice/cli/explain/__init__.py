"""`reslice explain`."""

import json
from typing import Annotated

import typer

from reslice.cli.options import (
    AssumedMode,
    Context,
    Files,
    Format,
    Kubeconfig,
    Mode,
    Output,
    namespace_option,
)


def command(
    pod: Annotated[
        str,
        typer.Argument(
            metavar="POD", help="NAME or NAMESPACE/NAME, also of a Workload or a PodGroup."
        ),
    ],
    namespace: Annotated[
        str | None, namespace_option("Default: wherever a pod has that name.")
    ] = None,
    files: Files = None,
    output: Output = Format.TEXT,
    mig_mode: Mode = AssumedMode.KEEP,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Tell why a pod waits, node by node, and what would let it run."""
    from reslice.cli.explain.answers import answer_for, answer_json, find_pod, show_answer
    from reslice.cli.explain.groups import explain_group, find_group
    from reslice.cli.inputs.cluster import load
    from reslice.planning.gc_pause import gc_paused
    from reslice.planning.plan import plan

    prefix, _, name = pod.rpartition("/")
    # kubectl prints a pod's name as pod/NAME.
    in_namespace = namespace if prefix in ("", "pod", "pods") else prefix
    names_group = prefix.partition(".")[0].removesuffix("s") in ("workload", "podgroup")
    with gc_paused():
        cluster = load(files, kubeconfig, context, mig_mode, name)
        pods = cluster.snapshot.pods
        is_pod = any(it.name == name and in_namespace in (None, it.namespace) for it in pods)
        if not is_pod and (
            group := find_group(cluster, namespace if names_group else in_namespace, name)
        ):
            explain_group(group, cluster, plan(cluster.snapshot), output == Format.JSON)
            return
        subject = find_pod(pods, in_namespace, name, "default" if files else None)
        decided = plan(cluster.snapshot)
    answer = answer_for(subject, cluster, decided)
    if output == Format.JSON:
        print(json.dumps(answer_json(answer, cluster, decided)))
    else:
        show_answer(answer, cluster, decided)
