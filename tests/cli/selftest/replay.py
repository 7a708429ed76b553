"""Replays the record of `reslice selftest` on the simulator, and lists where the two differ."""

import json
from collections import defaultdict

from reslice.cli.selftest.checks import Report, agent_reads
from reslice.sandbox.driver.replica import replica_of

NOT_REPLICATED = ("NvLink", "Topology", "Affinity", "ProcessUtilization")
"""A replica has no links and no processes."""
FIXED_ANSWERS = ("ProfileInfo", "Placements", "Instances", "MigMode", "Count", "Name", "Memory")
"""Of the others, only whether they fail is compared."""


def differences(text, folder):
    report = Report.model_validate_json(text)
    replica = replica_of(report, folder)
    replica.install()
    try:
        simulated = _outcomes(agent_reads())
    finally:
        replica.uninstall()
    real = _outcomes(report.calls)
    return [
        f"{call}: {sorted(real[call]) or 'not asked'}, simulated {sorted(simulated[call])}"
        for call in sorted(real.keys() | simulated.keys())
        if real[call] != simulated[call]
    ]


def _outcomes(calls):
    outcomes = defaultdict(set)
    for call in calls:
        if not any(word in call.name for word in NOT_REPLICATED):
            fixed = any(word in call.name for word in FIXED_ANSWERS)
            outcome = call.error or (json.dumps(call.answer) if fixed else "answered")
            outcomes[f"GPU {call.gpu} {call.name}{list(call.arguments)}"].add(outcome)
    return outcomes
