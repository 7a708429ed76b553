"""Kubernetes quantities, as the scheduler counts them."""

import pytest

from reslice.model.quantities import amounts


@pytest.mark.parametrize(
    ("resource", "text", "amount"),
    [
        ("cpu", "2", 2000),
        ("cpu", "0.1", 100),
        ("cpu", "250m", 250),
        ("cpu", "100u", 1),
        ("cpu", ".5", 500),
        ("cpu", "+2.", 2000),
        ("cpu", "-1.5m", -1),
        ("cpu", 1.5, 1500),
        ("memory", "1.5Gi", 3 << 29),
        ("memory", "129e6", 129_000_000),
        ("memory", "129M", 129_000_000),
        ("memory", "1E", 10**18),
        ("memory", "1Ei", 1 << 60),
        ("memory", "1E3", 1000),
        ("memory", "1500m", 2),
        ("memory", "1e999999999", 10**30),
        ("memory", "1e-999999999", 1),
        ("nvidia.com/gpu", "199k", 199_000),
    ],
)
def test_quantities_are_counted_as_by_the_scheduler(resource, text, amount):
    assert amounts({resource: text}) == {resource: amount}


@pytest.mark.parametrize("text", ["", ".", "1.2.3", "Gi", "1GB", "1K", "1 Gi", "1e3Ki", "1,5"])
def test_what_is_no_quantity_is_refused(text):
    with pytest.raises(ValueError, match="is not a quantity"):
        amounts({"memory": text})
