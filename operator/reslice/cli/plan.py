"""`reslice plan`."""

import json

from reslice.cli.sources import (
    AssumedMode,
    Context,
    Files,
    Format,
    Kubeconfig,
    Mode,
    OnlyNamespace,
    Output,
    load,
    reading_input,
)


def command(
    files: Files = None,
    namespace: OnlyNamespace = None,
    output: Output = Format.TEXT,
    mig_mode: Mode = AssumedMode.KEEP,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Show what would be carved or evicted, for the cluster or saved files. Changes nothing."""
    from reslice.cli.report import narrowed, plan_json, show_plan
    from reslice.planning.plan import plan

    with reading_input():
        cluster = load(files, kubeconfig, context, mig_mode)
        decided = narrowed(plan(cluster.snapshot), namespace)
    if output == Format.JSON:
        print(json.dumps(plan_json(cluster, decided)))
    else:
        show_plan(cluster, decided)
