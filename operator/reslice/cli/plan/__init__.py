"""`reslice plan`."""

import json

from reslice.cli.options import (
    AssumedMode,
    Context,
    Files,
    Format,
    Kubeconfig,
    Mode,
    OnlyNamespace,
    Output,
)


def command(
    files: Files = None,
    namespace: OnlyNamespace = None,
    output: Output = Format.TEXT,
    mig_mode: Mode = AssumedMode.KEEP,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show what would be carved or evicted. Reads the cluster or files, and changes nothing."""
    from reslice.cli.inputs.cluster import load
    from reslice.cli.plan.report import plan_json, show_plan
    from reslice.cli.rendering.plans import narrowed
    from reslice.planning.gc_pause import gc_paused
    from reslice.planning.plan import plan

    with gc_paused():
        cluster = load(files, kubeconfig, context, mig_mode)
        decided = narrowed(plan(cluster.snapshot), cluster.snapshot, namespace)
    if output == Format.JSON:
        print(json.dumps(plan_json(cluster, decided)))
    else:
        show_plan(cluster, decided)
