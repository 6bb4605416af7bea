"""`python -m torchext`."""

import re
import subprocess
import sys

import pytest
import torch

from torchext import cli
from torchext.cli import check
from torchext.integer import reference
from torchext.runtime import cache


@pytest.mark.only_on("definition", "sm90")
@pytest.mark.hopper_only
def test_check_covers_every_op(device, capsys):
    code, printed = cli.main(["check"]), capsys.readouterr().out
    assert code == 0 and "FAILED" not in printed and torch.__version__ in printed
    names = {n[5:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("ext::")}
    assert names <= set(re.findall(r"\w+", printed))
    assert ("ext_flex_attn_decode" in printed) == ("Kernels       none" not in printed)


def test_check_notices_a_wrong_result(monkeypatch, capsys):
    right = reference.dot
    monkeypatch.setattr(reference, "dot", lambda *args: right(*args) + 1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert check.run(None) == 1 and re.search("FAILED i8_dot", capsys.readouterr().out)


def test_cache_shows_and_clears(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHEXT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHEXT_CACHE_MIB", "5")
    cache.write("a" * 64, bytes(2**20))
    (tmp_path / "mine.kernel").touch()
    shown = subprocess.check_output([sys.executable, "-m", "torchext", "cache"], text=True)
    assert str(tmp_path) in shown and "Entries: 1" in shown and "1.0 of 5 MiB" in shown
    assert cli.main(["cache", "--clear"]) == 0 and "Removed 1" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["mine.kernel"]


def test_a_gpu_that_is_not_there(capsys):
    with pytest.raises(SystemExit):
        cli.main(["check", "--gpu", "99"])
    assert "--gpu is 99" in capsys.readouterr().err
