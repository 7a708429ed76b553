"""Rotation, over years of virtual time."""

from datetime import UTC, datetime, timedelta

from reslice.webhook.certificates import issued, kept, served

HOST = "reslice-webhook.reslice-system.svc"
NOW = datetime.now(UTC)
YEAR = timedelta(days=365)


def test_whatever_is_served_is_valid_and_trusted_also_by_a_bundle_a_month_out_of_date():
    stored, bundles, serving = {}, [], []
    for day in range(0, 3 * 365, 5):
        now = NOW + timedelta(days=day)
        issues = kept(stored, [HOST], now, YEAR)
        stored = {key: issue.pem for key, issue in issues.items()}
        bundles.append(b"".join(issue.authority for issue in issues.values()))
        serving.append(served(list(issues.values()), bundles[-1], now))

        assert len(issues) <= 2
        assert serving[-1].expires > now + timedelta(days=30)
        assert all(serving[-1].authority in bundle for bundle in bundles[-7:])
        assert all(issue.authority in bundles[-1] for issue in serving[-7:])
    assert len(set(serving)) == 5


def test_a_certificate_that_never_reached_the_bundle_is_not_served():
    old, new = (issued([HOST], NOW - YEAR * part, YEAR) for part in (0.9, 0.2))
    assert served([old, new], old.authority, NOW) == old


def test_what_is_garbled_expired_or_for_another_host_is_replaced():
    good, other = issued([HOST], NOW, YEAR), issued(["127.0.0.1"], NOW, YEAR)
    key, _, chain = good.pem.partition(b"-----BEGIN CERTIFICATE")
    stored = {
        "cut": good.pem[:600],
        "no key": good.pem.removeprefix(key),
        "wrong key": other.pem[: len(key)] + b"-----BEGIN CERTIFICATE" + chain,
        "expired": issued([HOST], NOW - 2 * YEAR, YEAR).pem,
        "other host": other.pem,
    }

    assert kept(stored | {"good": good.pem}, [HOST], NOW, YEAR) == {"good": good}
    assert len(kept(stored, [HOST], NOW, YEAR).keys() - stored.keys()) == 1
