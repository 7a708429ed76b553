"""A cluster, and its administrator's clone, in which the documented commands run."""

import re
import shlex
from contextlib import ExitStack, suppress

from reslice.model.names import NAMESPACE
from reslice.sandbox import deployment
from reslice.sandbox.client import ApiError
from reslice.sandbox.controlplane import HOST, reserve_port
from reslice.sandbox.driver import SimulatedGpu
from reslice.sandbox.processes import wait_until
from tests.cli.doctor.patient import paste
from tests.manifests.editing import replace_in
from tests.support.kubectl import ROOT
from tests.support.stage import Stage
from tools.programs import program


def documented(section):
    """The shell blocks below a heading of docs/install.md."""
    text = (ROOT / "docs/install.md").read_text().split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", text, re.S)


class Site:
    def __init__(self, plane, clone, stack):
        self.plane, self.client, self.clone = plane, plane.client, clone
        # Stage would clean up objects that a removal has deleted.
        self.stage = Stage(plane, ExitStack())
        self.stage.stack = stack
        stack.callback(self.client.delete, self.stage.pods_path, gracePeriodSeconds=0)
        self._processes = stack.enter_context(ExitStack())
        self._address = f"{HOST}:{reserve_port(stack)}"
        # No Service works here, so the API server calls the webhook's process.
        url = f"url: https://{self._address}/pods"
        service = "service: {namespace: reslice-system, name: reslice-webhook, path: /pods}"
        replace_in(clone / "manifests/webhook/configuration.yaml", {service: url})
        template = clone / "manifests/chart/templates/mutatingwebhookconfiguration.yaml"
        text, count = re.subn(r"service:\n(      .*\n)+", f"{url}\n", template.read_text())
        assert count == 1
        template.write_text(text)

    def shell(self, script):
        setting = [
            f"cd {shlex.quote(str(self.clone))}",
            f"PATH={shlex.quote(str(program('helm').parent))}:$PATH",
            f"NODES='{' '.join(node.name for node in self.stage.nodes)}'",
        ]
        return paste(self.plane, [*setting, script], self.plane.kubeconfig)

    def start(self, *instances):
        """Runs what the installed workloads would, under the installed accounts."""
        self.plane.create_namespace(NAMESPACE)
        self._processes.enter_context(deployment.planner(self.plane))
        self._processes.enter_context(deployment.webhook(self.plane, self._address))
        node = self.stage.add_node(SimulatedGpu("H100-80GB-SXM", instances=list(instances)))
        self._processes.callback(node.stop_agent)
        wait_until(lambda: deployment.webhook_answers(self.plane), "the webhook")
        return node

    def stop(self):
        self._processes.close()

    def live(self, body):
        with suppress(ApiError):
            return self.client.get(self.client.path_of(body))
        return None
