import pytest

from tests.support.builders import World


@pytest.fixture(params=[False, True], ids=["reported", "inferred"])
def released_agent(request, monkeypatch):
    """Runs a test twice: in worlds whose agents write `status-devices`, and in worlds without."""
    monkeypatch.setitem(World.__init__.__kwdefaults__, "released_agent", request.param)
    return request.param
