"""Picks the cluster and the user as kubectl does.

The client library differs: of several files, it takes the last one's current context.
"""

import os
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path

import yaml
from kubernetes.aio import client, config
from kubernetes.aio.config.kube_config import KubeConfigLoader
from pydantic import Field

from reslice.kube.exec_plugins import let_plugins_prompt
from reslice.model.records import Json, Record, cause_of
from reslice.model.text import listed, quoted

_FILE_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class KubeconfigError(Exception):
    """Its message never quotes the file, which holds secrets."""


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
    let_plugins_prompt()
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
