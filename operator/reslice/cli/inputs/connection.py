"""A command's connection to the cluster, and what it says when that fails."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path

from kubernetes.aio import client

from reslice.cli.errors import InputError
from reslice.kube.api import ApiError, NoCredentialsError, load_configuration


@asynccontextmanager
async def connected(
    kubeconfig: Path | None, context: str | None, otherwise: str = ""
) -> AsyncIterator[client.ApiClient]:
    """`otherwise` is what the command can do without a cluster."""
    try:
        configuration = await load_configuration(str(kubeconfig) if kubeconfig else None, context)
        connection = client.ApiClient(configuration)
    except NoCredentialsError as error:
        raise InputError(f"{error}; or {otherwise}" if otherwise else str(error)) from None
    except (OSError, ValueError, KeyError) as error:
        # Not the error's text, which may quote a line with a token.
        raise InputError(f"the kubeconfig cannot be read ({type(error).__name__})") from None
    async with connection:
        yield connection


def refusal(error: ApiError, host: str, rights: str) -> str:
    if error.status == HTTPStatus.FORBIDDEN:
        return f"{error}. This needs the right to {rights}"
    if error.status == HTTPStatus.UNAUTHORIZED:
        return f"the cluster at {host} does not accept your credentials: {error}"
    return f"cannot reach the cluster at {host}: {error}"
