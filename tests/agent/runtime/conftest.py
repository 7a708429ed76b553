import asyncio
import os

import pytest

from tests.support.staged_driver import StagedHost


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "mknod", lambda path, mode, device: path.touch())
    return StagedHost(tmp_path)


@pytest.fixture
def run():
    """Runs coroutines on one loop, so that nvidia-ctk can go on between them."""
    with asyncio.Runner() as runner:
        yield runner.run
