"""The webhook's manifests, as kustomize renders them and the API server takes them."""

import shutil

import pytest
import yaml

from reslice.model.names import NAMESPACE
from reslice.sandbox import deployment
from tests.support.kubectl import ROOT, kubectl

pytestmark = pytest.mark.cluster


@pytest.fixture
def kustomize(plane, tmp_path):
    """Renders a kustomization of the user's, which lies beside `manifests/`."""
    shutil.copytree(ROOT / "manifests", tmp_path / "manifests")

    def objects(*components, resources=("manifests",)):
        own = {"resources": resources, "components": [f"manifests/{it}" for it in components]}
        (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(own))
        found = yaml.load_all(kubectl(plane, "kustomize", tmp_path), yaml.CSafeLoader)
        return {(o["kind"], o["metadata"]["name"]): o for o in found}

    return objects


@pytest.fixture
def render(plane, kustomize):
    def webhook_with(*components):
        others = kustomize("without-webhook")
        return {key: body for key, body in kustomize(*components).items() if key not in others}

    deployment.install(plane)
    return webhook_with


@pytest.mark.parametrize("folder", ["", "base", "overlays/host-driver", "overlays/gpu-operator"])
@pytest.mark.parametrize("more", [(), ("webhook/cert-manager",)], ids=["own", "cert-manager"])
def test_every_install_has_it_and_may_still_name_it(kustomize, folder, more):
    resources = [f"manifests/{folder}"]
    unnamed = kustomize(*more, resources=resources)

    assert ("MutatingWebhookConfiguration", "reslice") in unnamed
    assert kustomize("webhook", *more, resources=resources) == unnamed


def test_leaving_it_out_keeps_the_users_objects_of_its_name(kustomize, tmp_path):
    kinds = {"NetworkPolicy": "networking.k8s.io/v1", "Secret": "v1"}
    metadata = {"name": "reslice-webhook", "namespace": NAMESPACE}
    own = [{"apiVersion": v, "kind": k, "metadata": dict(metadata)} for k, v in kinds.items()]
    (tmp_path / "own.yaml").write_text(yaml.safe_dump_all(own))

    left = kustomize("without-webhook", resources=["manifests", "own.yaml"])

    assert {kind for kind, name in left if "webhook" in name} == kinds.keys()


def restricted_pod(plane, objects):
    name, labels = "webhook-restricted", {"pod-security.kubernetes.io/enforce": "restricted"}
    metadata = {"name": name, "labels": labels}
    plane.client.apply([{"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}])
    plane.create_namespace(name)
    spec = objects["Deployment", "reslice-webhook"]["spec"]["template"]["spec"]
    body = {"metadata": {"name": "trial"}, "spec": spec | {"serviceAccountName": "default"}}
    return plane.client.post(f"/api/v1/namespaces/{name}/pods", body, dryRun="All")["spec"]


def test_the_configuration_leads_through_the_service_to_the_port_that_is_opened(plane, render):
    objects = render()
    plane.client.apply(objects.values(), dryRun="All")
    (container,) = restricted_pod(plane, objects)["containers"]
    entry, retry = objects["MutatingWebhookConfiguration", "reslice"]["webhooks"]
    assert all(retry[key] == entry[key] for key in ("clientConfig", "namespaceSelector"))
    target = entry["clientConfig"]["service"]
    service = objects["Service", target["name"]]
    labels = objects["Deployment", "reslice-webhook"]["spec"]["template"]["metadata"]["labels"]
    (port,) = service["spec"]["ports"]
    number = next(p["containerPort"] for p in container["ports"] if p["name"] == port["targetPort"])

    assert (target["namespace"], target.get("port", 443)) == (NAMESPACE, port["port"])
    assert service["spec"]["selector"] == labels
    assert {"name": "RESLICE_ADDRESS", "value": f":{number}"} in container["env"]
    assert f"image: {container['image']}\n" in kubectl(plane, "kustomize", "manifests")
    alone = yaml.safe_load_all(kubectl(plane, "kustomize", "manifests/webhook"))
    assert {(o["kind"], o["metadata"]["name"]) for o in alone} == objects.keys()  # For removal.


def test_with_cert_manager_it_mounts_the_certificate_and_may_touch_no_secret(plane, render):
    objects = render("webhook/cert-manager")
    built_in = [o for o in objects.values() if "cert-manager.io" not in o["apiVersion"]]
    plane.client.apply(built_in, dryRun="All")
    pod = restricted_pod(plane, objects)
    (container,) = pod["containers"]
    folder = next(v["value"] for v in container["env"] if v["name"] == "RESLICE_CERTIFICATE_DIR")
    mount = next(m["name"] for m in container["volumeMounts"] if m["mountPath"] == folder)
    secret = next(v["secret"]["secretName"] for v in pod["volumes"] if v["name"] == mount)
    notes = objects["MutatingWebhookConfiguration", "reslice"]["metadata"]["annotations"]
    injected = notes["cert-manager.io/inject-ca-from"].removeprefix(f"{NAMESPACE}/")
    granted = {r for o in built_in for rule in o.get("rules", ()) for r in rule["resources"]}

    assert objects["Certificate", injected]["spec"]["secretName"] == secret
    assert "pods" in granted
    assert not granted & {"secrets", "mutatingwebhookconfigurations"}


@pytest.mark.parametrize("components", [(), ("webhook/cert-manager",)])
def test_aks_is_told_to_leave_the_configuration_alone(render, components):
    configuration = render(*components)["MutatingWebhookConfiguration", "reslice"]
    assert configuration["metadata"]["annotations"]["admissions.enforcer/disabled"] == "true"
