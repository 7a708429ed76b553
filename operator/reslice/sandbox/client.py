"""A small synchronous client for the sandbox's API server, on raw JSON."""

import base64
import json
import ssl
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import urllib3

from reslice.model.records import Json
from reslice.sandbox.processes import wait_until


class ApiError(OSError):
    """The server refused a request. An OSError, so `wait_until` takes it for "not yet"."""

    def __init__(self, request: str, status: int, message: str) -> None:
        super().__init__(f"{request}: {status} {message}")
        self.status = status
        self.message = message


def write_kubeconfig(path: Path, server: str, authority: str, token: str) -> Path:
    """Write a self-contained kubeconfig. `authority` is a certificate in PEM."""
    encoded = base64.b64encode(authority.encode()).decode()
    name = "reslice-sandbox"
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "clusters": [
            {"name": name, "cluster": {"server": server, "certificate-authority-data": encoded}}
        ],
        "users": [{"name": name, "user": {"token": token}}],
    }
    # Replaced whole: a process that was started earlier may be reading it.
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
        json.dump(config, draft)
    return Path(draft.name).replace(path)


def pod_path(pod: Json) -> str:
    return "/api/v1/namespaces/{namespace}/pods/{name}".format_map(pod["metadata"])


class Client:
    """Reads kubeconfigs made by `write_kubeconfig`. Threads may share one.

    Keywords become query parameters: `get("/api/v1/pods", labelSelector="a=b")`.
    """

    def __init__(self, kubeconfig: Path) -> None:
        config = json.loads(kubeconfig.read_text())
        cluster = config["clusters"][0]["cluster"]
        self.server: str = cluster["server"]
        self._authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
        self._token = config["users"][0]["user"]["token"]
        # Connections are kept: tests poll, and a TLS handshake costs more than most requests.
        tls = ssl.create_default_context(cadata=self._authority)
        self._pool = urllib3.PoolManager(maxsize=32, retries=False, ssl_context=tls)

    def get(self, path: str, **query: object) -> Any:
        return self._call("GET", path, query)

    def post(self, path: str, body: Json, **query: object) -> Any:
        return self._call("POST", path, query, body)

    def patch(self, path: str, body: Json, *, strategic: bool = False, **query: object) -> Any:
        """A merge patch: None removes a key. Lists are replaced whole, unless it is `strategic`."""
        media = "strategic-merge-patch+json" if strategic else "merge-patch+json"
        return self._call("PATCH", path, query, body, media)

    def delete(self, path: str, body: Json | None = None, **query: object) -> Any:
        return self._call("DELETE", path, query, body)

    def watch(self, path: str, **query: object) -> Iterator[Json]:
        """Yield events until the server ends the watch, as `timeoutSeconds` makes it do."""
        with self._open("GET", path, {**query, "watch": "true"}, timeout=None) as response:
            yield from map(json.loads, response)

    def apply(self, objects: Iterable[Json], **query: object) -> list[Json]:
        """Apply objects in order, server-side. A custom resource may follow its definition."""
        query = {"fieldManager": "sandbox", "force": "true", "fieldValidation": "Strict", **query}
        applied = []
        for body in objects:
            applied.append(self._call("PATCH", self.path_of(body), query, body, "apply-patch+yaml"))
            if body["kind"] == "CustomResourceDefinition" and "dryRun" not in query:
                self._await_definition(body["spec"])
        return applied

    def path_of(self, body: Json) -> str:
        """Where an object lives, or would."""
        version, kind, metadata = body["apiVersion"], body["kind"], body["metadata"]
        root = f"/apis/{version}" if "/" in version else f"/api/{version}"
        for resource in self.get(root)["resources"]:
            if resource["kind"] == kind and "/" not in resource["name"]:
                if resource["namespaced"]:
                    root += f"/namespaces/{metadata.get('namespace', 'default')}"
                return f"{root}/{resource['name']}/{metadata['name']}"
        raise ApiError(f"GET {root}", 404, f"the server has no kind {kind}")

    def create_namespace(self, name: str) -> None:
        """Make sure that a namespace exists and takes pods.

        No controller manager runs, so nothing else adds the account that pods need, or the
        ConfigMap that a kubelet would wait for to mount the account's token.
        """
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
        account = {
            "apiVersion": "v1",
            "kind": "ServiceAccount",
            "metadata": {"name": "default", "namespace": name},
            "automountServiceAccountToken": False,
        }
        # Under the usual manager, this would strip the labels from a namespace applied earlier.
        self.apply([namespace, account], fieldManager="sandbox-namespaces")

    def kubeconfig_for(
        self, namespace: str, service_account: str, path: Path, bound_to: Json | None = None
    ) -> Path:
        """Write a kubeconfig that has exactly the rights of an existing ServiceAccount.

        A token that is `bound_to` a Node, or to a pod on it, names that node and ends with it.
        """
        issued = self.post(
            f"/api/v1/namespaces/{namespace}/serviceaccounts/{service_account}/token",
            {"spec": {"expirationSeconds": 365 * 24 * 3600, "boundObjectRef": bound_to}},
        )
        return write_kubeconfig(path, self.server, self._authority, issued["status"]["token"])

    def _await_definition(self, spec: Json) -> None:
        kind = spec["names"]["kind"]
        version = next(version["name"] for version in spec["versions"] if version["served"])
        example = {
            "apiVersion": f"{spec['group']}/{version}",
            "kind": kind,
            "metadata": {"name": ""},
        }
        wait_until(lambda: self.get(self.path_of(example)), f"the server to serve {kind}")

    def _call(
        self, method: str, path: str, query: Json, body: Json | None = None, media: str = "json"
    ) -> Any:
        with self._open(method, path, query, body, media) as response:
            return _content(response)

    @contextmanager
    def _open(
        self,
        method: str,
        path: str,
        query: Json,
        body: Json | None = None,
        media: str = "json",
        timeout: float | None = 60,
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{media}"}
        try:
            # Closing ends an abandoned watch. A connection that was read to the end stays open.
            with self._pool.request(
                method,
                self.server + path + (f"?{urlencode(query)}" if query else ""),
                body=None if body is None else json.dumps(body).encode(),
                headers=headers,
                timeout=timeout,
                preload_content=False,
            ) as response:
                if response.status >= HTTPStatus.BAD_REQUEST:
                    refusal = _content(response)
                    message = refusal if isinstance(refusal, str) else refusal.get("message", "")
                    raise ApiError(f"{method} {path}", response.status, message)
                yield response
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(f"{method} {path}: {error}") from error


def _content(response: urllib3.BaseHTTPResponse) -> Any:
    data = response.read()
    is_json = response.headers.get("Content-Type", "").startswith("application/json")
    return json.loads(data) if is_json else data.decode()
