"""The chart as a GitOps tool uses it: rendered offline, applied server-side, and pruned."""

import pytest
import yaml

from reslice.model.names import NAMESPACE
from reslice.sandbox import deployment
from tests.cli.doctor.patient import findings
from tests.manifests.site import documented
from tests.support.helm import rendered
from tests.support.stage import CREATE

pytestmark = pytest.mark.cluster

RETIRED = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "retired"}}
RETIRED["metadata"]["namespace"] = NAMESPACE
TABLE = "- {models: [A30], allowedGeometries: [{1g.6gb: 4}]}\n"


def sync(site, objects):
    (site.clone / "all.yaml").write_text(yaml.dump_all(objects, Dumper=yaml.CSafeDumper))
    site.shell(
        f"KUBECTL_APPLYSET=true kubectl apply -n {NAMESPACE} -f all.yaml "
        "--server-side --prune --applyset=reslice"
    )


def versions(site, objects):
    return {site.client.path_of(it): site.live(it)["metadata"]["resourceVersion"] for it in objects}


def test_an_upgrade_prunes_only_what_is_retired_and_repartitions_cause_no_drift(site):
    stage, chart = site.stage, site.clone / "manifests/chart"
    values = {"webhook": {"enabled": True}, "geometries": {"a30.yaml": "- broken"}}
    site.plane.create_namespace(NAMESPACE)
    stage.stack.callback(
        site.shell, documented("Removal")[1].replace("-k manifests/", "-f all.yaml")
    )
    stage.stack.callback(site.stop)
    sync(site, [*rendered(values, chart), RETIRED])
    node = site.start()
    stage.policy()
    assert stage.await_condition("Ready", "GeometryInvalid")["status"] == "False"

    upgrade = rendered(values | {"geometries": {"a30.yaml": TABLE}, "image": {"tag": "2"}}, chart)
    sync(site, upgrade)

    assert site.live(RETIRED) is None
    assert stage.await_condition("Ready", "Managing")["status"] == "True"
    synced = versions(site, upgrade)
    for number, profile in enumerate(["7g.80gb", "4g.40gb"] * 5):
        stage.run(f"pod-{number}", profile)
        stage.delete(f"pod-{number}")
    assert len(node.done(CREATE)) == 10
    sync(site, upgrade)  # This would write to any object that had drifted.
    assert versions(site, upgrade) == synced
    assert deployment.webhook_answers(site.plane)
    stage.check_promises()

    assert "PriorityClassMissing" not in findings(site.plane.kubeconfig)
    sync(site, [it for it in upgrade if it["kind"] != "PriorityClass"])
    assert findings(site.plane.kubeconfig)["PriorityClassMissing"]["severity"] == "blocker"
