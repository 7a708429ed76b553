"""The placer's rules, on devices that are simply listed."""

import pytest

from reslice.model.layouts import WHOLE, Slice
from reslice.model.placer import (
    Candidate,
    DeviceSize,
    Load,
    SharedDevice,
    place_container,
    place_shares,
    place_spares,
)
from reslice.model.requests import ContainerRequest


def gpus(*counts, ranks=None, loads=None, **terms):
    """GPUs with so many shares of 1 GiB free, out of so many."""
    candidates = [
        Candidate(
            Slice(index, WHOLE),
            SharedDevice(
                "a.io/gib",
                free,
                total,
                by_memory=True,
                share_mib=1024,
                size=DeviceSize(total << 10),
                load=loads[index] if loads else Load(),
                **terms,
            ),
            rank=(ranks[index],) if ranks else (),
        )
        for index, (free, total) in enumerate(counts)
    ]
    return lambda _: candidates


def by_gpu(allocation):
    return allocation and {grant.place.gpu: grant.shares for grant in allocation.grants}


@pytest.mark.parametrize(
    ("devices", "count", "expected"),
    [
        (gpus((5, 8), (3, 4)), 1, {1: 1}),
        (gpus((2, 4), (3, 8), packs=True), 1, {1: 1}),
        (gpus((2, 4), (4, 8)), 1, {1: 1}),
        (gpus((4, 8), (2, 4), packs=True), 1, {1: 1}),
        (gpus((4, 4), (1, 4), ranks=[1, 0]), 1, {1: 1}),
        (gpus((3, 3), (4, 6), (6, 6)), 9, {2: 6, 0: 3}),
        (gpus((3, 4), (3, 4)), 4, None),
        (gpus((1, 8), (2, 8), (5, 8), may_split=True, packs=True), 7, {2: 5, 1: 2}),
    ],
    ids=[
        "spread goes by the part in use",
        "so does pack",
        "then spread wants more free",
        "and pack fewer",
        "the rank comes first",
        "idle devices add up",
        "no split unless allowed",
        "a split uses few devices",
    ],
)
def test_a_plain_request(devices, count, expected):
    assert by_gpu(next(place_shares(devices, count), None)) == expected


def test_a_request_by_memory_is_spread_by_sharers_rather_than_by_shares():
    loads = [Load(shares=2, sharers=2, mib=2048), Load(shares=6, sharers=1, mib=6144)]
    devices = gpus((6, 8), (2, 8), loads=loads)
    container = ContainerRequest(container="main", memory_mib=1000)

    assert by_gpu(place_container(devices, container)) == {1: 1}
    assert by_gpu(next(place_shares(devices, 1))) == {0: 1}


def test_spares_may_lie_anywhere_and_may_be_too_few():
    allocation, missing = place_spares(gpus((3, 4), (1, 4)), 6)
    assert (by_gpu(allocation), missing) == ({0: 3, 1: 1}, 2)
