"""All checks of a cluster, in the order in which their fixes are safe to run."""

from reslice.cli.doctor import (
    agent_settings,
    agents,
    autoscalers,
    dra,
    failing_pods,
    handover,
    installation,
    karpenter,
    labels,
    policies,
    resource_names,
    webhook,
)
from reslice.cli.doctor.facts import Facts
from reslice.cli.doctor.findings import Finding, with_selectors

_CHECKS = (
    installation.kubernetes_version,
    installation.callers_rights,
    agent_settings.driver,
    installation.not_installed,
    installation.definitions,
    installation.accounts,
    installation.planner,
    webhook.webhook,
    agent_settings.device_lists,
    agents.agents,
    failing_pods.agent_rollout,
    dra.dra,
    labels.left_paused,
    # It undoes any carving, so it leaves before there is a policy.
    handover.mig_managers,
    resource_names.single_strategy,
    resource_names.time_slices,
    policies.policies,
    policies.mig_capability,
    labels.unstable_selectors,
    resource_names.driver_upgrades,
    resource_names.gpu_taint,
    labels.kai,
    handover.obstacles,
    handover.index_names,
    # Last: from then until the agent serves, the node offers no GPU.
    handover.plugins,
    handover.mps_daemons,
    labels.single_strategy,
    autoscalers.cluster_autoscaler,
    karpenter.karpenter,
)


def examine(facts: Facts) -> list[Finding]:
    findings = [finding for check in _CHECKS for finding in check(facts)]
    return with_selectors(findings, facts.nodes or ())
