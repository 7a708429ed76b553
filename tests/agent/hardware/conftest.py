import pytest

from reslice.agent.hardware.nvml.driver import Driver
from tests.sandbox.test_driver import booting


@pytest.fixture
def boot(tmp_path):
    for boot in booting(tmp_path):
        yield lambda *gpus, boot=boot, **options: boot(*gpus, init=False, **options)


@pytest.fixture
def driver(monkeypatch):
    # On a busy machine, a reading must not be given up on.
    for patience in ("PATIENCE_SECONDS", "FIRST_PATIENCE_SECONDS"):
        monkeypatch.setattr(f"reslice.agent.hardware.nvml.driver.{patience}", 60)
    return Driver(lambda: None, lambda: None)
