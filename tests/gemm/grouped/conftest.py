import pytest
import torch

from torchext.runtime import driver


@pytest.fixture
def range_flags(monkeypatch):
    """Gives the range check's flags for each call so far. Bit 0 sends a group the exact way."""
    workspaces = []

    def run(*args):
        empty = driver.empty
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(driver, "empty", lambda *a: workspaces.append(t := empty(*a)) or t)
            return real_run(*args)

    real_run = driver.run
    monkeypatch.setattr(driver, "run", run)
    return lambda: [each[:-1].tolist() for each in workspaces if each.dtype == torch.int16]
