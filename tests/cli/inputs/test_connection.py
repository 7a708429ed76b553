"""Which cluster a command picks, and with which credentials. No request is sent."""

import asyncio
import json
import os
import subprocess

import pytest
import yaml

from reslice.cli.errors import InputError
from reslice.cli.inputs import connection

PLUGIN = {"apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin"}


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)


def config(name, user=None, server=None, **fields):
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [{"name": name, "cluster": {"server": server or f"https://{name}.invalid"}}],
        "users": [{"name": name, "user": user or {"token": name}}],
    } | fields


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else yaml.safe_dump(content), encoding)
    return path


def picked(kubeconfig=None, context=None):
    async def enter():
        async with connection.connected(kubeconfig, context) as client:
            return client.configuration.host, client.configuration.api_key.get("BearerToken")

    return asyncio.run(enter())


@pytest.mark.parametrize(
    "files",
    [
        [config("a"), config("b")],
        ["", config("a"), config("b")],
        [config("b", **{"current-context": ""}), config("a")],
        [config("a"), config("a", {"token": "other"}, "https://other.invalid")],
        [{"current-context": "a"}, config("b"), config("a")],
    ],
)
def test_of_several_files_it_picks_what_kubectl_does(binaries, tmp_path, monkeypatch, files):
    paths = [write(tmp_path / str(number), content) for number, content in enumerate(files)]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, [tmp_path / "missing", *paths])))
    view = [binaries / "kubectl", "config", "view", "--minify", "--raw", "-o", "json"]
    theirs = json.loads(subprocess.check_output(view))

    server, token = theirs["clusters"][0]["cluster"]["server"], theirs["users"][0]["user"]["token"]
    assert picked() == (server, f"Bearer {token}") == ("https://a.invalid", "Bearer a")


def test_in_a_pod_the_users_own_file_outranks_the_account(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "pod.invalid")
    write(tmp_path / ".kube/config", config("a"))

    assert picked()[0] == "https://a.invalid"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read_and_paths_count_from_its_folder(tmp_path, encoding):
    write(tmp_path / "there/token", "filed")
    path = write(tmp_path / "there/config", config("a", {"tokenFile": "token"}), encoding)

    assert picked(path) == ("https://a.invalid", "Bearer filed")


def test_a_context_needs_no_user(tmp_path):
    assert picked(write(tmp_path / "c", config("a", users=None))) == ("https://a.invalid", None)


@pytest.mark.parametrize(
    ("content", "context", "cause"),
    [
        ("", None, "there is no current context"),
        (config("prod"), "prd", "there is no context 'prd'; it has prod"),
        (config("a", clusters=[{"name": "a", "cluster": {}}]), None, "no cluster with a server"),
        ("a: b\ntoken: [secret", None, "no valid YAML, line"),
        ("a:\xa0secret\nb: c", None, "line 1: found a no-break space"),
        (config("a", {"as": "b", "as-groups": ["c", "d"]}), None, "several as-groups"),
        ("secret", None, "this is no kubeconfig"),
        (config("a", {"client-key": "gone"}), None, "cannot be used: .*gone"),
        (config("a", {"client-key-data": "secret!"}), None, "garbled"),
        (config("a", {"exec": PLUGIN}), None, "credential plugin .*plugin' has failed"),
    ],
)
def test_a_flaw_is_named_and_no_secret_is(tmp_path, content, context, cause):
    with pytest.raises(InputError, match=cause) as raised:
        picked(write(tmp_path / "c", content), context)

    assert "secret" not in str(raised.value).replace(str(tmp_path), "")


def test_a_plugins_token_is_renewed_when_it_expires(tmp_path, monkeypatch):
    def issue(token):
        status = {"token": token, "expirationTimestamp": "2020-01-01T00:00:00Z"}
        write(
            tmp_path / "answer", json.dumps(PLUGIN | {"kind": "ExecCredential", "status": status})
        )

    async def follow():
        async with connection.connected(path, None) as client:
            assert client.configuration.api_key["BearerToken"] == "Bearer old"
            issue("new")
            while client.configuration.api_key["BearerToken"] != "Bearer new":  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    monkeypatch.setattr(connection, "RENEWAL_SECONDS", 0.01)
    write(tmp_path / "plugin", '#!/bin/sh\ncat "$HOME/answer"\n').chmod(0o755)
    path = write(tmp_path / "c", config("a", {"exec": PLUGIN}))
    issue("old")

    asyncio.run(follow())
