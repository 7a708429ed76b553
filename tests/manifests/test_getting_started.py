"""The manual's way from the GPU Operator's static layouts to reslice and back, as printed."""

import shlex

import pytest
import yaml

from reslice.sandbox.processes import wait_until
from tests.cli.doctor.patient import findings
from tests.docs.manual import documented
from tests.manifests.gpu_operator import MIG_MANAGER, PLUGIN, GpuOperator
from tests.manifests.site import INSTALL, REMOVAL

GUIDE = "docs/getting-started.md"
LAYOUT = "2g.20gb@0", "2g.20gb@2", "3g.40gb@4"
(BUILD,), (APPLY,) = documented(INSTALL, "1. Build"), documented(INSTALL, "3. Apply")
TRIAL, LOOK = documented(GUIDE, "3. Install")


def install(site, tool):
    site.stage.stack.callback(site.shell, getattr(REMOVAL, tool) + REMOVAL.settings)
    if tool == "helm":
        site.shell(BUILD + documented(INSTALL, "With Helm")[0])
    else:
        file = site.clone / "manifests/kustomization.yaml"
        (edit,) = documented(INSTALL, "2. Name", "yaml")
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | yaml.safe_load(edit)))
        site.shell(BUILD + APPLY)
    site.start()
    wait_until(
        lambda: all("reslice-agent" in site.daemons_on(node) for node in site.stage.nodes),
        "the agents' pods",
    )


def await_example_pod(site):
    site.shell("kubectl wait --for=condition=Ready --timeout=1m pod/small-job")


@pytest.mark.cluster
def test_one_node_is_tried_handed_over_and_handed_back(site):
    stage, nvidia = site.stage, GpuOperator(site)
    node, other = nvidia.add_node(*LAYOUT), nvidia.add_node(*LAYOUT)
    stage.run("old", "3g.40gb", nodeSelector={"kubernetes.io/hostname": node.name})
    held = node.machine.instances(0)["3g.40gb@4"]
    labels = [stage.node(it.name).labels for it in stage.nodes]

    said = site.shell(documented(GUIDE, "2. Ask")[0])
    assert all(code in said for code in ("NotInstalled", "OtherPlugin"))

    install(site, "kubectl")
    site.shell(TRIAL)
    wait_until(lambda: "DryRun" in site.shell(LOOK), "the dry run's Event")
    assert node.machine.changes() == []
    assert site.daemons_on(node) >= {PLUGIN, MIG_MANAGER}

    handing_over, result = documented(GUIDE, "4. Hand")
    site.shell(handing_over)
    shown = site.shell(result)
    assert all(name in shown for name in ("small-job", "old"))
    assert {it["severity"] for it in findings(site.plane.kubeconfig).values()} == {"note"}
    carved = node.machine.instances(0)
    stage.check_promises()  # Now, since the agents outlive the rights that a removal deletes.
    logs = [it.agent.log for it in stage.nodes]

    site.shell(REMOVAL.release + REMOVAL.kubectl, [node])
    site.stop()
    site.shell(REMOVAL.settings + REMOVAL.nodes + REMOVAL.operators_plugin, [node])
    wait_until(lambda: node.offered() == set(carved.values()), "NVIDIA's plugin")
    site.shell(REMOVAL.uncordon, [node])
    stage.run("new", "2g.20gb", nodeSelector={"kubernetes.io/hostname": node.name})
    stage.await_running("old")
    await_example_pod(site)
    assert node.machine.instances(0) == carved
    assert (carved["3g.40gb@4"], other.machine.changes()) == (held, [])

    site.shell(REMOVAL.mig_manager, [node])
    assert [stage.node(it.name).labels for it in stage.nodes] == labels
    for it in stage.nodes:
        assert [key for key in stage.node(it.name).annotations if "reslice" in key] == []
    assert stage.failed_pods() == []
    assert not any("Traceback" in log.read_text() for log in logs)


@pytest.mark.cluster
def test_the_chart_and_the_last_steps_of_installing_take_every_node_over(site):
    nvidia = GpuOperator(site)
    nodes = nvidia.add_node(*LAYOUT), nvidia.add_node(*LAYOUT)
    install(site, "helm")

    site.shell(documented(INSTALL, "4. Keep")[0] + documented(INSTALL, "5. Create")[0])

    site.shell("kubectl apply -f examples/pod.yaml")
    await_example_pod(site)
    for node in nodes:
        assert site.daemons_on(node).isdisjoint({PLUGIN, MIG_MANAGER})
    assert findings(site.plane.kubeconfig) == {}
    site.stage.check_promises()


def test_the_readme_shows_only_commands_that_these_tests_run():
    def commands(*blocks):
        lines = (line for block in blocks for line in block.splitlines())
        return {tuple(shlex.split(line, comments=True)) for line in lines} - {()}

    run = commands(*documented(GUIDE, "2. Ask"), BUILD, APPLY, TRIAL, LOOK)
    assert commands(*documented("README.md", "On a real cluster")) <= run
