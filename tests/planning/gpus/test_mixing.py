"""One pod with dozens of slices of mixed profiles."""

from collections import Counter

from reslice.planning.gpus import mixing
from tests.support.builders import RTX, World, node, pod


def asking_for(counts):
    return pod("p", *Counter(counts).elements())


def test_a_pod_that_fills_sixteen_gpus_with_a_mix_is_served():
    counts = {"4g.40gb": 5, "3g.40gb": 6, "2g.20gb": 9, "1g.20gb": 10, "1g.10gb+me": 14}
    world = World(node("n1", *["1g.10gb+me@6"] * 16), asking_for(counts | {"1g.10gb": 20}))
    world.settle()
    assert world.where("p") == "n1"


def test_the_search_for_a_mix_ends_after_its_steps_and_the_pod_is_told(monkeypatch):
    counts = {"1g.24gb": 7, "1g.24gb-me": 11, "1g.24gb+me": 7, "1g.24gb+me.all": 4}
    counts |= {"1g.24gb+gfx": 3, "2g.48gb": 2, "2g.48gb-me": 6, "2g.48gb+me.all": 4}
    counts |= {"2g.48gb+gfx": 3}
    loads, one_more = 0, mixing._one_more

    def counted(*arguments):
        nonlocal loads
        loads += 1
        assert loads < 2 * mixing.MIXING_STEPS
        return one_more(*arguments)

    monkeypatch.setattr(mixing, "_one_more", counted)
    decided = World(node("n1", *[""] * 16, model=RTX), asking_for(counts)).plan()
    assert (len(decided.waiting), loads > 0) == (1, True)
