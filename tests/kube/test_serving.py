"""An address with no host. The servers run in a network namespace, where only loopback exists."""

import asyncio
import errno
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import AsyncMock

import aiohttp
import pytest

from reslice.cli.daemons import checked_address
from reslice.kube.hosting import hosted
from reslice.kube.serving import serve_metrics
from reslice.webhook.certificates import issued
from reslice.webhook.handlers import Options, Process, registry
from reslice.webhook.tls import Identity
from tests.kube.loopback import Cluster

UNSHARE = ["unshare", "--user", "--map-root-user", "--net"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
URLS = {"probe": "http://{}:8080/healthz", "metrics": "http://{}:8082/metrics"}
URLS["webhook"] = "https://{}:9443/pods"


@pytest.mark.parametrize(
    ("kernel", "hosts"),
    [
        ("both", ["127.0.0.1", "[::1]"]),
        ("IPv6 disabled", ["127.0.0.1"]),
        ("no AF_INET6", ["127.0.0.1"]),
        ("no AF_INET", ["[::1]"]),
    ],
)
def test_an_address_with_no_host_answers_on_each_family_of_the_kernel(kernel, hosts):
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("user namespaces are not allowed")
    command = [*UNSHARE, sys.executable, "-m", "tests.kube.test_serving", kernel, *hosts]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=100
    )

    assert done.returncode == 0, done.stderr
    # The webhook takes only POST.
    expected = {"probe": 200, "metrics": 200, "webhook": 405}
    assert json.loads(done.stdout) == dict.fromkeys(hosts, expected)


async def status_of(url):
    async with aiohttp.ClientSession() as session, asyncio.timeout(30):
        while True:
            try:
                async with session.get(url, ssl=False) as response:
                    return response.status
            except aiohttp.ClientConnectorError:
                await asyncio.sleep(0.02)


async def serve_and_ask(folder, kernel, hosts):
    addresses = [checked_address(address) for address in (":8080", ":8082", ":9443")]
    cluster, answers = Cluster(folder, pytest.MonkeyPatch()), {}
    async with cluster.serving(hosts[0]), hosted(addresses[0]) as host:
        if kernel.startswith("no "):
            lose_family(getattr(socket, kernel.removeprefix("no ")))
        identity = Identity(folder)
        identity.use(issued(["webhook"], datetime.now(UTC), timedelta(days=1)).pem)
        webhook = Process(host, identity, Options(addresses[2], None, None, 1, 1, (), 1))
        webhook.cluster.synced.set()
        webhook.has_read_lease.set()

        async def ask():
            for ip in hosts:
                answers[ip] = {name: await status_of(url.format(ip)) for name, url in URLS.items()}

        host.liveness.beat()
        host.start(serve_metrics(addresses[1], AsyncMock(return_value=b"")))
        host.start(ask())
        await host.run(registry, webhook)
    return answers


def lose_family(missing):
    """As a kernel that was built or booted without it."""

    class Socket(socket.socket):
        def __init__(self, family=-1, type=-1, proto=-1, fileno=None):
            if family == missing and fileno is None:
                raise OSError(errno.EAFNOSUPPORT, os.strerror(errno.EAFNOSUPPORT))
            super().__init__(family, type, proto, fileno)

    socket.socket = Socket


def main(kernel, *hosts):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    if kernel == "IPv6 disabled":
        Path("/proc/sys/net/ipv6/conf/all/disable_ipv6").write_text("1")
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(asyncio.run(serve_and_ask(Path(folder), kernel, hosts))))


if __name__ == "__main__":
    main(*sys.argv[1:])
