"""`python -m torchext`."""

import re
import subprocess
import sys

import pytest
import torch

import torchext
from tests.attention.accuracy import random_qkv
from tests.sim import simulate
from torchext import cli
from torchext.cli import check
from torchext.runtime import cache
from torchext.runtime.op import OPS


@pytest.mark.only_on("sm90")
def test_check_covers_every_op(kernel_device, capsys):
    code, printed = cli.main(["check"]), capsys.readouterr().out
    assert code == 0 and "FAILED" not in printed and torch.__version__ in printed
    assert set(OPS) | {"ext_flex_attn_decode"} <= set(re.findall(r"\w+", printed))


def test_check_notices_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    examples = check.examples
    monkeypatch.setattr(
        check, "examples", lambda gpu: (e for e in examples(gpu) if e.op == "i8_dot")
    )
    with simulate("sm80", edit=lambda name, ptx: ptx.replace(".s32.s8.s8", ".s32.u8.s8")):
        assert check.run(None) == 1 and "FAILED i8_dot" in capsys.readouterr().out


def test_check_without_a_gpu_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert check.run(None) == 0 and "nothing to check" in capsys.readouterr().out


def test_cache_shows_and_clears(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHEXT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHEXT_CACHE_MIB", "5")
    cache.write("a" * 64, bytes(2**20))
    (tmp_path / "mine.kernel").touch()
    shown = subprocess.check_output([sys.executable, "-m", "torchext", "cache"], text=True)
    assert str(tmp_path) in shown and "Entries: 1" in shown and "1.0 of 5 MiB" in shown
    assert cli.main(["cache", "--clear"]) == 0 and "Removed 1" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["mine.kernel"]


def test_a_warm_cache_has_the_kernels_of_later_requests(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with simulate("sm90") as simulation:
        assert cli.main(["cache", "--warm", "64", "--page-size", "16"]) == 0
        warmed = len(simulation.launches)
        q, k, v = random_qkv("cpu", 150, 200, heads=4, kv_heads=2)
        for queries in (q, q[:, :, :3]):
            torchext.flex_attention(queries, k, v, enable_gqa=True, causal="bottom_right")
        pool, lengths = torch.zeros(9, 16, 2, 64).to(q), torch.tensor([0, 1, 41]).int()
        table = torch.ones(2, 5).int()
        torchext.paged_attention(
            q[0, :, :41].transpose(0, 1), pool, pool + 1, table, lengths[1:], lengths
        )
    sources = [each.source for each in simulation.launches]
    assert sources[warmed:] and set(sources[warmed:]) <= set(sources[:warmed])


def test_warming_needs_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SystemExit):
        cli.main(["cache", "--warm", "64"])
    assert "--warm needs a GPU" in capsys.readouterr().err


def test_a_gpu_that_is_not_there(capsys):
    with pytest.raises(SystemExit):
        cli.main(["check", "--gpu", "99"])
    assert "--gpu is 99" in capsys.readouterr().err
