"""The flags of `reslice webhook` and `reslice release`."""

import pytest

from tests.cli.saved import complaint


@pytest.mark.parametrize(
    ("arguments", "saying"),
    [
        (["webhook"], "--address"),
        (["webhook", "--address=9443"], "HOST:PORT"),
        (["webhook", "--address=127.0.0.1:0"], "HOST:PORT"),
        (["webhook", "--address=127.0.0.1:1", "--stale-after=300"], "--stale-after"),
        (["webhook", "--address=127.0.0.1:1", "--assume-model=A30,H1000"], "'H1000'"),
        (["release", "-n", ""], "namespace"),
        (["release"], "cannot find a cluster"),
    ],
)
def test_a_mistaken_flag_is_named(arguments, saying):
    assert saying in complaint(*arguments)
