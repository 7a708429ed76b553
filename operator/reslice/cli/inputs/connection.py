"""A command's connection to the cluster, and what it says when that fails."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from http import HTTPStatus
from pathlib import Path

import aiohttp
import yaml
from kubernetes.aio import client, config

from reslice.cli.errors import InputError
from reslice.cli.inputs.files import opened
from reslice.cli.inputs.parsers import pasted_flaw
from reslice.kube.api import ApiError
from reslice.kube.kubeconfig import KubeconfigError, candidates, chosen, impersonation, log_in
from reslice.model.records import Json
from reslice.model.text import listed, quoted

RENEWAL_SECONDS = 60
"""How often to see whether a credential plugin's token is about to expire."""


@asynccontextmanager
async def connected(
    kubeconfig: Path | None, context: str | None, otherwise: str = ""
) -> AsyncIterator[client.ApiClient]:
    """`otherwise` is what the command can do without a cluster."""
    configuration, wanted = client.Configuration(), candidates(kubeconfig)
    is_named = bool(kubeconfig or context or os.environ.get("KUBECONFIG"))
    headers: dict[str, str] = {}
    async with AsyncExitStack() as stack:
        try:
            if paths := [path for path in wanted if path.exists()]:
                cluster, user = chosen(paths, context, _load)
                headers = impersonation(user)
                await _log_in(configuration, cluster, user, stack)
            elif "KUBERNETES_SERVICE_HOST" in os.environ and not is_named:
                config.load_incluster_config(configuration)
            else:
                remedy = "set KUBECONFIG" + (otherwise and f", or {otherwise}")
                raise InputError(f"cannot find a cluster: there is no {listed(wanted)}; {remedy}")
            connection = client.ApiClient(configuration)
        except KubeconfigError as error:
            raise InputError(str(error)) from None
        except (config.ConfigException, OSError, aiohttp.ClientError) as error:
            raise InputError(f"the credentials cannot be used: {error}") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            # Not the error's text, which may quote a token.
            raise InputError(f"the credentials are garbled ({type(error).__name__})") from None
        connection.default_headers |= headers
        yield await stack.enter_async_context(connection)


def _load(path: Path) -> object:
    """As people save files. No message quotes this one, which holds secrets."""
    with opened(path) as stream:
        text = stream.read()
        try:
            return yaml.load(text, yaml.CSafeLoader)
        except yaml.YAMLError as error:
            line = mark.line + 1 if (mark := getattr(error, "problem_mark", None)) else 1
            where = pasted_flaw(text, line) or f"line {line}"
            raise InputError(f"this is no valid YAML, {where}") from None


async def _log_in(
    configuration: client.Configuration, cluster: Json, user: Json, stack: AsyncExitStack
) -> None:
    loader = await log_in(configuration, cluster, user)
    if "exec" not in user:
        return
    if configuration.api_key:
        # `status --watch` outlives a token.
        renewal = asyncio.create_task(config.refresh_token(loader, configuration, RENEWAL_SECONDS))
        stack.callback(renewal.cancel)
    elif not configuration.cert_file:
        # The client only logs why, and would go on as the anonymous user.
        command = quoted(str(user["exec"].get("command")), 200)
        raise InputError(f"the kubeconfig's credential plugin {command} has failed")


def refusal(error: ApiError, host: str, rights: str) -> str:
    if error.status == HTTPStatus.FORBIDDEN:
        return f"{error}. This needs the right to {rights}"
    if error.status == HTTPStatus.UNAUTHORIZED:
        return f"the cluster at {host} does not accept your credentials: {error}"
    return f"cannot reach the cluster at {host}: {error}"
