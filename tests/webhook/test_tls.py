"""The switch from one certificate to the next."""

import ssl
from datetime import UTC, datetime, timedelta

import pytest

from reslice.webhook.certificates import issued
from reslice.webhook.tls import Identity

HOST = "reslice-webhook.reslice-system.svc"
NOW, YEAR = datetime.now(UTC), timedelta(days=365)


def handshake(identity, issue):
    context = ssl.create_default_context(cadata=issue.authority.decode())
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = context.wrap_bio(back, there, server_hostname=HOST)
    server = identity.context.wrap_bio(there, back, server_side=True)
    for side in (client, server):
        with pytest.raises(ssl.SSLWantReadError):
            side.do_handshake()
    client.do_handshake()


def test_a_new_certificate_is_served_at_once_and_a_broken_one_never(tmp_path):
    identity, (first, second) = Identity(tmp_path), (issued([HOST], NOW, YEAR) for _ in range(2))
    identity.use(first.pem)
    with pytest.raises(ssl.SSLError):
        identity.use(second.pem[:300])
    handshake(identity, first)

    identity.use(second.pem)

    handshake(identity, second)
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(identity, first)
