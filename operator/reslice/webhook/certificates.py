"""The webhook's own certificates: when to issue one, which to trust, and which to serve.

Each has an authority of its own, whose key is thrown away. A new one is trusted long before it is
served, and an old one until it expires, so the replicas need not switch at the same moment.
"""

import ipaddress
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

_BACKDATING = timedelta(hours=1)
"""The API server's clock may be behind ours."""
_SERVED, _RENEWED = 1 / 6, 2 / 3
"""Parts of a lifetime."""
_PEM = serialization.Encoding.PEM


class Issue(NamedTuple):
    pem: bytes
    """The key, the certificate and its authority's."""
    authority: bytes
    hosts: frozenset[str]
    issued: datetime
    expires: datetime

    def at(self, part: float) -> datetime:
        return self.issued + (self.expires - self.issued) * part


def kept(
    stored: Mapping[str, bytes], hosts: Collection[str], now: datetime, lifetime: timedelta
) -> dict[str, Issue]:
    """What the Secret should hold, by key, the oldest first."""
    found = ((key, parsed(pem)) for key, pem in stored.items())
    good = [(key, i) for key, i in found if i and i.hosts >= set(hosts) and now < i.expires]
    good.sort(key=lambda pair: (pair[1].issued, pair[0]))
    if all(now >= issue.at(_RENEWED) for _, issue in good):
        good.append((f"{now:%Y%m%d-%H%M%S}.pem", issued(hosts, now, lifetime)))
    return dict(good)


def served(issues: Sequence[Issue], bundle: bytes, now: datetime) -> Issue:
    trusted = [issue for issue in issues if issue.authority in bundle] or list(issues)
    return next((issue for issue in reversed(trusted) if now >= issue.at(_SERVED)), trusted[0])


def next_step(issues: Sequence[Issue], now: datetime) -> datetime:
    steps = (issue.at(part) for issue in issues for part in (_SERVED, _RENEWED, 1))
    return min((step for step in steps if step > now), default=now)


def parsed(pem: bytes) -> Issue | None:
    try:
        certificate, authority = x509.load_pem_x509_certificates(pem)
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        if serialization.load_pem_private_key(pem, None).public_key() != certificate.public_key():
            return None
    except (ValueError, TypeError, x509.ExtensionNotFound):
        return None
    return Issue(
        pem,
        authority.public_bytes(_PEM),
        frozenset(str(name.value) for name in names),
        certificate.not_valid_before_utc + _BACKDATING,
        certificate.not_valid_after_utc,
    )


def issued(hosts: Collection[str], now: datetime, lifetime: timedelta) -> Issue:
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = x509.Name.from_rfc4514_string(f"CN=reslice-webhook-ca-{now:%Y%m%d-%H%M%S}")

    def sign(name: x509.Name, own: ec.EllipticCurvePrivateKey, *more: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=issuer,
            subject_name=name,
            public_key=own.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - _BACKDATING,
            not_valid_after=now + lifetime,
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(own.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *more,
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(_PEM)

    authority = sign(issuer, authority_key, x509.BasicConstraints(True, 0), _SIGNS_CERTIFICATES)
    certificate = sign(
        x509.Name.from_rfc4514_string("CN=reslice-webhook"),
        key,
        x509.SubjectAlternativeName(map(_general_name, sorted(hosts))),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
    )
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    issue = parsed(key.private_bytes(_PEM, *plain) + certificate + authority)
    assert issue
    return issue


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


_SIGNS_CERTIFICATES = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=False,
    encipher_only=False,
    decipher_only=False,
)
