"""A wheel built from the source distribution works outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SCRIPT = """
import sys, torch, torchext
from importlib.metadata import entry_points
from torchext.runtime import compiler
assert torchext.__file__.startswith(sys.argv[1])
assert compiler.source_folder().is_relative_to(sys.argv[1])
assert any(point.name == "ext" for point in entry_points(group="torch_dynamo_backends"))
q = torch.ones(1, 1, 4, 8)
assert torch.equal(torchext.flex_attention(q, q, q), q)
print(*compiler.headers())
"""


def test_the_wheel_holds_everything(tmp_path):
    for module in ("build", "pybind11"):
        pytest.importorskip(module)
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info")
    )
    build = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", source]
    subprocess.run(build, check=True)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
        assert not [name for name in archive.namelist() if not name.startswith("torchext")]
    shutil.rmtree(source)
    environment = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, "-c", SCRIPT, str(site)]
    headers = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()
    assert headers == sorted(str(p.relative_to(ROOT / "csrc")) for p in ROOT.glob("csrc/*/*.cuh"))
