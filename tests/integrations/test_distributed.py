"""DDP, FSDP2 and DTensor on two and four gloo processes, against one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integrations import ranks


@pytest.mark.parametrize("count", [2, 4])
def test_several_processes_give_what_one_does(tmp_path, count):
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    children = [
        subprocess.Popen(
            [sys.executable, "-m", ranks.__name__, str(rank), str(count), tmp_path],
            env=os.environ | settings,
            cwd=Path(__file__).parents[2],
        )
        for rank in range(count)
    ]
    try:
        assert [child.wait(600) for child in children] == [0] * count
    finally:
        for child in children:
            child.kill()
    for rank in range(count):
        failures = json.loads((tmp_path / f"{rank}.json").read_text())
        assert list(failures) == list(ranks.checks_for(count))
        assert not any(failures.values()), "\n".join(filter(None, failures.values()))
