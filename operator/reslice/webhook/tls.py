"""Keeps the server's certificate current, from files or from the webhook's own Secret."""

import asyncio
import base64
import logging
import ssl
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

from reslice.kube.api import Api, ApiError, ignoring, namespaced
from reslice.kube.informer import Informer
from reslice.kube.timing import Retry, sleep_until_set
from reslice.model.backoff import RECONNECTING
from reslice.model.names import NAMESPACE
from reslice.model.records import Json
from reslice.webhook.certificates import kept, next_step, served

CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
CONFIGURATION = "reslice"
SECRETS = namespaced(NAMESPACE, "secrets")
SECRET = "reslice-webhook-certificates"
_RETRY_SECONDS = 1
_LONGEST_REST = 3600
"""The clock may be set meanwhile."""

_log = logging.getLogger(__name__)


class Identity:
    """A server context whose certificate changes without the port closing."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / "tls.pem"
        """`ssl` reads a key from nothing but a file."""
        self.loaded = asyncio.Event()
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.context.sni_callback = self._switch
        self._current = self.context
        self._pem = b""

    def use(self, pem: bytes) -> None:
        """Raises OSError, and then keeps what it had."""
        if pem == self._pem:
            return
        draft = self.file.with_suffix(".new")
        draft.write_bytes(pem)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(draft, password="")  # Or it would ask a terminal for one.
        draft.replace(self.file)
        _log.info("Serving %s certificate", "a new" if self._pem else "its")
        self._current, self._pem = context, pem
        self.loaded.set()

    def _switch(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self._current


async def follow_files(identity: Identity, folder: Path) -> None:
    """A mounted Secret's files change without an event."""
    complaint = None
    while True:
        try:
            identity.use(_read_pair(folder))
            complaint = None
        except OSError as error:
            if complaint != (complaint := str(error)):
                _log.warning("Cannot load tls.key and tls.crt from %s: %s", folder, error)
        await asyncio.sleep(_RETRY_SECONDS)


def _read_pair(folder: Path) -> bytes:
    return b"\n".join((folder / name).read_bytes() for name in ("tls.key", "tls.crt"))


async def issue_own(identity: Identity, api: Api, lifetime: timedelta) -> None:
    changed = asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        for path, name in ((CONFIGURATIONS, CONFIGURATION), (SECRETS, SECRET)):
            selector = f"metadata.name={name}"
            informer = Informer(api, path, _version, changed.set, fieldSelector=selector)
            tasks.create_task(informer.run())
        retry = Retry(RECONNECTING)
        while True:
            changed.clear()
            rest: float = _RETRY_SECONDS
            try:
                with ignoring(HTTPStatus.CONFLICT):  # The other replica was quicker.
                    rest = min(await _renew(identity, api, lifetime), _LONGEST_REST)
                retry.reset()
            except (ApiError, OSError) as error:
                _log.warning("Cannot keep the certificate up to date: %s", error)
                rest = retry.fail(getattr(error, "retry_after", 0))
            await sleep_until_set(changed, rest)


def _version(raw: Json) -> str:
    return str(raw["metadata"]["resourceVersion"])


async def _renew(identity: Identity, api: Api, lifetime: timedelta) -> float:
    """Returns the seconds until it is due again."""
    # In this order, a bundle from an outdated Secret can never replace a newer one.
    configuration = await api.get(f"{CONFIGURATIONS}/{CONFIGURATION}")
    secret = await api.get(f"{SECRETS}/{SECRET}")
    targets = [webhook["clientConfig"] for webhook in configuration.get("webhooks", ())]
    if not targets:
        return _LONGEST_REST
    stored = {key: base64.b64decode(text) for key, text in secret.get("data", {}).items()}
    now = datetime.now(UTC)
    issues = kept(stored, {_host(target) for target in targets}, now, lifetime)
    wanted = {key: issue.pem for key, issue in issues.items()}
    if wanted != stored:
        data = dict.fromkeys(stored) | {key: _encoded(pem) for key, pem in wanted.items()}
        await _patch(api, SECRETS, secret, {"data": data})
    published = base64.b64decode(targets[0].get("caBundle", ""))
    identity.use(served(list(issues.values()), published, now).pem)
    bundle = _encoded(b"".join(issue.authority for issue in issues.values()))
    if any(target.get("caBundle") != bundle for target in targets):
        for target in targets:
            target["caBundle"] = bundle
        await _patch(api, CONFIGURATIONS, configuration, {"webhooks": configuration["webhooks"]})
    return (next_step(list(issues.values()), now) - now).total_seconds()


async def _patch(api: Api, path: str, before: Json, change: Json) -> None:
    unchanged = {"metadata": {"resourceVersion": _version(before)}}
    await api.patch(f"{path}/{before['metadata']['name']}", unchanged | change)


def _host(target: Json) -> str:
    if service := target.get("service"):
        return f"{service['name']}.{service['namespace']}.svc"
    return str(urlsplit(target["url"]).hostname)


def _encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()
