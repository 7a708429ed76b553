"""Which cluster to talk to, and the token for it."""

import asyncio
import contextlib
import os

from kubernetes.aio import client, config

from reslice.kube.kubeconfig import KubeconfigError, candidates, chosen, log_in
from reslice.model.text import listed, printable


class NoCredentialsError(Exception):
    pass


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
    except (KubeconfigError, config.ConfigException, OSError, TypeError, AttributeError) as error:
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
