"""DDP, FSDP2 and DTensor on two gloo processes, against one."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.integrations import ranks


def test_two_processes_give_what_one_does(tmp_path):
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    children = [
        subprocess.Popen(
            [sys.executable, "-m", ranks.__name__, str(rank), tmp_path],
            env=os.environ | settings,
            cwd=Path(__file__).parents[2],
        )
        for rank in range(2)
    ]
    try:
        assert [child.wait(600) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
    for rank in range(2):
        failures = json.loads((tmp_path / f"{rank}.json").read_text())
        assert list(failures) == list(ranks.CHECKS)
        assert not any(failures.values()), "\n".join(filter(None, failures.values()))
