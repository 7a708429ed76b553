"""All checks of a cluster, in the order in which their fixes are safe to run."""

from reslice.cli.doctor import (
    agents,
    autoscalers,
    delivery,
    handover,
    installation,
    labels,
    policies,
    resources,
    rivals,
    rollouts,
    sharing,
)
from reslice.cli.doctor.facts import Facts
from reslice.cli.doctor.findings import Finding
from reslice.cli.doctor.selecting import with_selectors

_CHECKS = (
    installation.kubernetes_version,
    installation.callers_rights,
    delivery.driver,
    installation.not_installed,
    installation.definitions,
    installation.accounts,
    installation.planner,
    installation.webhook,
    delivery.device_lists,
    agents.agents,
    rollouts.agent_rollout,
    labels.left_paused,
    # It undoes any carving, so it leaves before there is a policy.
    rivals.mig_managers,
    sharing.single_strategy,
    sharing.time_slices,
    policies.policies,
    policies.mig_capability,
    labels.unstable_selectors,
    resources.driver_upgrades,
    resources.gpu_taint,
    handover.obstacles,
    handover.index_names,
    # Last: from then until the agent serves, the node offers no GPU.
    rivals.plugins,
    handover.mps_daemons,
    labels.single_strategy,
    autoscalers.cluster_autoscaler,
    autoscalers.karpenter,
)


def examine(facts: Facts) -> list[Finding]:
    findings = [finding for check in _CHECKS for finding in check(facts)]
    return with_selectors(findings, facts.nodes or ())
