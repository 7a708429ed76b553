"""A real Prometheus from conda-forge, configured from the shipped monitoring component."""

import json
import os
import re
import shutil
import urllib.parse
import urllib.request
from contextlib import ExitStack

import pytest
import yaml

from reslice.sandbox.binaries import building, cache_directory
from reslice.sandbox.controlplane import HOST, reserve_port
from reslice.sandbox.deployment import objects_in
from reslice.sandbox.processes import Process
from tests.support import nodetools
from tests.support.kubectl import ROOT
from tools.programs import program

COMPONENT = ROOT / "manifests" / "monitoring"
_HAS_PROMTOOL = "?or(?exact-name(prometheus),?exact-name(promtool))"
"""Debian 13 has moved it to a package of its own."""
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def promtool_program():
    """conda-forge has none, so it comes from PATH, or else from the system's apt sources."""
    if found := shutil.which("promtool"):
        return found
    unpacked = cache_directory() / "promtool"
    try:
        with building(unpacked) as draft:
            if draft:
                nodetools.unpack_packages(draft, [_HAS_PROMTOOL], "Put promtool on PATH.")
    except nodetools.NoRealNode as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    return unpacked / "usr/bin/promtool"


def rule_file():
    (rule,) = objects_in(COMPONENT / "rules.yaml")
    return rule["spec"]


def alerts():
    return {rule["alert"]: rule for group in rule_file()["groups"] for rule in group["rules"]}


def dashboard_queries():
    panels = json.loads((COMPONENT / "dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


def selectors_in(expression):
    return set(re.findall(r"\b(?:reslice_\w+|up\b)(?:\{[^}]*\})?", expression))


def _scrape_config(monitor, addresses, node):
    """What the Prometheus Operator makes of a PodMonitor, but for finding the pods."""
    name, (endpoint,) = monitor["metadata"]["name"], monitor["spec"]["podMetricsEndpoints"]
    labels = {"namespace": "reslice-system", "pod": name, "__meta_kubernetes_pod_node_name": node}
    return {
        "job_name": f"podMonitor/{name}",
        "honor_labels": endpoint.get("honorLabels", False),
        "static_configs": [{"targets": addresses[name], "labels": labels}],
        "relabel_configs": [
            {re.sub("[A-Z]", r"_\g<0>", key).lower(): value for key, value in step.items()}
            for step in endpoint["relabelings"]
        ],
    }


class Prometheus(ExitStack):
    def __init__(self, folder, addresses, node):
        """`addresses` are by the name of their PodMonitor."""
        super().__init__()
        monitors = objects_in(COMPONENT / "podmonitors.yaml")
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [_scrape_config(monitor, addresses, node) for monitor in monitors],
        }
        (folder / "rules.yaml").write_text(yaml.safe_dump(rule_file()))
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        self._address = f"{HOST}:{reserve_port(self)}"
        command = [
            program("prometheus"),
            f"--config.file={folder / 'prometheus.yaml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={self._address}",
        ]
        self.process = self.enter_context(Process(command, folder / "prometheus.log"))

    def get(self, path, **query):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(query)}"
        with _DIRECT.open(url, timeout=10) as response:
            return json.load(response)["data"]

    def query(self, expression):
        return self.get("query", query=expression)["result"]

    def values(self, expression, *labels):
        return {
            " ".join(series["metric"][label] for label in labels): float(series["value"][1])
            for series in self.query(expression)
        }

    def await_values(self, expression, labels, expected):
        self.process.wait_until(
            lambda: self.values(expression, *labels.split()) == expected,
            f"{expression} to be {expected}",
            timeout=60,
        )
