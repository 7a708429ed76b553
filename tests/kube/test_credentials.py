"""Finding the cluster, and reading a token again."""

import asyncio
import json

import pytest
from kubernetes.aio import config

from reslice.kube.api import ApiError
from reslice.kube.hosting import hosted
from reslice.kube.kubeconfig import NoCredentialsError, load_configuration


def test_a_refused_token_is_read_again_but_never_taken_from_another_cluster(cluster):
    async def main():
        async with cluster.serving(), hosted(None) as host:
            cluster.good = "new"
            cluster.issue("new", suffix="/another")
            with pytest.raises(ApiError, match="Unauthorized"):
                await host.api.get("/api")
            cluster.issue("new")
            await host.api.get("/api")
            assert [token for _, token in cluster.seen] == ["old", "old", "new"]

    asyncio.run(main())


def test_a_pods_own_token_is_read_again_at_once(cluster, tmp_path, monkeypatch):
    token = tmp_path / "token"
    token.write_text("old")
    load = config.incluster_config.InClusterConfigLoader._load_config

    def without_tls(loader):
        load(loader)
        loader.host, loader.ssl_ca_cert = cluster.url, None

    monkeypatch.setattr(config.incluster_config.InClusterConfigLoader, "_load_config", without_tls)
    monkeypatch.setattr(config.incluster_config, "SERVICE_TOKEN_FILENAME", str(token))
    monkeypatch.setattr(config.incluster_config, "SERVICE_CERT_FILENAME", str(token))
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "unused")

    async def main():
        async with cluster.serving(), hosted(None) as host:
            cluster.good = "new"
            token.write_text("new")
            for _ in range(2):
                await host.api.get("/api")
            assert [token for _, token in cluster.seen] == ["old", "new", "new"]

    asyncio.run(main())


def test_a_kubeconfig_that_is_missing_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    with pytest.raises(NoCredentialsError, match="set KUBECONFIG"):
        asyncio.run(load_configuration())


def test_of_several_files_the_first_names_the_cluster_as_for_kubectl(tmp_path, monkeypatch):
    for name in "ab":
        content = {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": {"server": f"https://{name}.invalid"}}],
            "users": [{"name": name, "user": {"token": name}}],
        }
        (tmp_path / name).write_text(json.dumps(content))
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/absent:{tmp_path}/a:{tmp_path}/b")

    configuration = asyncio.run(load_configuration())

    assert configuration.host == "https://a.invalid"
    assert configuration.api_key == {"BearerToken": "Bearer a"}
