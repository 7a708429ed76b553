"""Picks the cluster and the user as kubectl does, logs in, and keeps the token fresh.

The client library differs: of several files, it takes the last one's current context.
"""

import asyncio
import contextlib
import json
import os
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from kubernetes.aio import client, config
from kubernetes.aio.config import ConfigException, kube_config
from kubernetes.aio.config.kube_config import KubeConfigLoader
from pydantic import Field

from reslice.model.records import Json, Record, cause_of
from reslice.model.text import listed, printable, quoted

_FILE_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class KubeconfigError(Exception):
    """Its message never quotes the file, which holds secrets."""


class NoCredentialsError(Exception):
    """A daemon has neither a kubeconfig that it can use nor a pod's account."""


class _Context(Record):
    cluster: str = ""
    user: str = ""


class _Entry(Record):
    name: str
    context: _Context = _Context()
    cluster: Json | None = None
    user: Json | None = None


class _File(Record):
    current_context: str | None = Field(default=None, alias="current-context")
    contexts: list[_Entry] | None = None
    clusters: list[_Entry] | None = None
    users: list[_Entry] | None = None


def candidates(kubeconfig: Path | None) -> list[Path]:
    names = str(kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config")
    return [Path(name).expanduser() for name in names.split(os.pathsep) if name]


def _load(path: Path) -> object:
    try:
        return yaml.load(path.read_bytes(), yaml.CSafeLoader)
    except yaml.YAMLError:
        raise KubeconfigError(f"{path}: this is no valid YAML") from None


def chosen(
    paths: list[Path], context: str | None, load: Callable[[Path], object] = _load
) -> tuple[Json, Json]:
    """The context's cluster and user. The first file that has a value or a name wins."""
    contexts: dict[str, _Context] = {}
    clusters: dict[str, Json] = {}
    users: dict[str, Json] = {}
    for path in paths:
        file, folder = _checked(path, load(path)), path.absolute().parent
        context = context or file.current_context
        contexts = {e.name: e.context for e in file.contexts or ()} | contexts
        clusters = {e.name: _rooted(e.cluster, folder) for e in file.clusters or ()} | clusters
        users = {e.name: _rooted(e.user, folder) for e in file.users or ()} | users
    where = listed(paths)
    if not context:
        raise KubeconfigError(f"{where}: there is no current context; name one with --context")
    if context not in contexts:
        known = listed(get_close_matches(context, contexts, 5, 0)) or "none"
        raise KubeconfigError(f"{where}: there is no context {quoted(context)}; it has {known}")
    cluster = clusters.get(contexts[context].cluster, {})
    # Without one, the client would send the credentials to localhost.
    if not cluster.get("server"):
        raise KubeconfigError(
            f"{where}: the context {quoted(context)} has no cluster with a server"
        )
    return cluster, users.get(contexts[context].user, {})


def impersonation(user: Json) -> dict[str, str]:
    """The headers for `as`. The client ignores it, and would act with the user's own rights."""
    groups = user.get("as-groups") or []
    if len(groups) > 1 or user.get("as-user-extra"):
        raise KubeconfigError(
            "the kubeconfig has several as-groups or as-user-extra; use one without"
        )
    wanted = {"User": user.get("as"), "Uid": user.get("as-uid"), "Group": groups and groups[0]}
    return {f"Impersonate-{name}": str(value) for name, value in wanted.items() if value}


async def log_in(
    configuration: client.Configuration, cluster: Json, user: Json
) -> KubeConfigLoader:
    only = {
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": user}],
    }
    # The client keeps a plugin's stderr until it has failed, and has no setting for that.
    kube_config.ExecProvider = _ExecPlugin  # type: ignore[attr-defined, assignment]
    loader: KubeConfigLoader = await config.load_kube_config_from_dict(only, "it", configuration)
    return loader


def _checked(path: Path, document: object) -> _File:
    try:
        return _File.model_validate(document or {})
    except ValueError as error:
        raise KubeconfigError(f"{path}: this is no kubeconfig: {cause_of(error)}") from None


def _rooted(fields: Json | None, folder: Path) -> Json:
    """Paths count from the file's own folder. A command without a slash is looked up in PATH."""
    fields = {key: value for key, value in (fields or {}).items() if value not in (None, "")}
    fields |= {key: str(folder / str(fields[key])) for key in _FILE_FIELDS if key in fields}
    if isinstance(plugin := fields.get("exec"), dict) and "/" in str(plugin.get("command")):
        fields["exec"] = plugin | {"command": str(folder / str(plugin["command"]))}
    return fields


def uses_pod_account() -> bool:
    """KUBECONFIG outranks the pod's own account, as it does for kubectl."""
    return "KUBERNETES_SERVICE_HOST" in os.environ and not os.environ.get("KUBECONFIG")


async def load_configuration() -> client.Configuration:
    configuration = client.Configuration()
    wanted = candidates(None)
    try:
        if uses_pod_account():
            config.load_incluster_config(configuration)
        elif paths := [path for path in wanted if path.exists()]:
            await log_in(configuration, *chosen(paths, None))
        else:
            raise KubeconfigError(f"there is no {listed(wanted)}")
    # The client does not check a user's shape, and stumbles over a malformed one.
    except (KubeconfigError, ConfigException, OSError, TypeError, AttributeError) as error:
        raise NoCredentialsError(
            f"cannot find a cluster; set KUBECONFIG ({printable(str(error))})"
        ) from None
    return configuration


class Token:
    """The bearer token of a configuration that `load_configuration()` returned."""

    def __init__(self, configuration: client.Configuration) -> None:
        self._configuration = configuration
        self._lock = asyncio.Lock()

    async def header(self) -> str | None:
        return await self._configuration.get_api_key_with_prefix("BearerToken")

    async def reload(self, refused: str | None) -> bool:
        """Returns whether there is another token to try now.

        By itself the client reads a pod's token once a minute, and a kubeconfig never again.
        """
        async with self._lock:
            if await self.header() == refused:
                # The file may be half written.
                with contextlib.suppress(NoCredentialsError, ValueError, KeyError):
                    self._adopt(await load_configuration())
            return await self.header() != refused

    def _adopt(self, fresh: client.Configuration) -> None:
        # After `kubectl config use-context`, the token is another cluster's secret.
        if fresh.host == self._configuration.host:
            self._configuration.api_key = fresh.api_key
            self._configuration.refresh_api_key_hook = fresh.refresh_api_key_hook


class _ExecPlugin:
    """Runs a credential plugin so that it can prompt its user, as under kubectl."""

    def __init__(self, section: Any) -> None:
        """`section` is the client's view of a user's `exec`. It raises for a missing key."""
        self._version = section["apiVersion"]
        self._command = [section["command"], *(section.safe_get("args") or ())]
        self._variables = {each["name"]: each["value"] for each in section.safe_get("env") or ()}
        self._mode = section.safe_get("interactiveMode")

    async def run(self) -> Json:
        """Returns the credential. No message quotes the plugin's output, which holds secrets."""
        is_interactive = self._mode != "Never" and os.isatty(0)
        if self._mode == "Always" and not is_interactive:
            raise ConfigException("the credential plugin needs a terminal as standard input")
        request = {"apiVersion": self._version, "kind": "ExecCredential"}
        info = json.dumps(request | {"spec": {"interactive": is_interactive}})
        process = await asyncio.create_subprocess_exec(
            *self._command,
            env=os.environ | self._variables | {"KUBERNETES_EXEC_INFO": info},
            stdin=DEVNULL if self._mode == "Never" else None,
            stdout=PIPE,
        )
        try:
            output, _ = await process.communicate()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()  # If we are cancelled, it must not go on reading the terminal.
        if process.returncode:
            raise ConfigException(f"the credential plugin ended with status {process.returncode}")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            answer = json.loads(output)
            if answer["apiVersion"] == self._version:
                return dict(answer["status"])
        raise ConfigException(f"the credential plugin gave no ExecCredential of {self._version}")
