"""`torchext.patch_inductor`."""

import os

import pytest
import torch
import torch.nn.functional as F
import transformers

import torchext
from tests.inductor.families import build

FORCE = {"ext.force": True}


def attend(q):
    return F.scaled_dot_product_attention(q, q, q, is_causal=True) * 2


def test_inductor_swaps_only_while_it_is_patched(op_runs):
    """Each compile finds the caches that the one before left."""
    q, compiled = torch.randn(1, 2, 40, 16), torch.compile(attend, options={"max_autotune": False})

    def runs_our_op():
        op_runs.clear()
        torch.testing.assert_close(compiled(q), attend(q))
        return bool(op_runs)

    assert not runs_our_op()
    with torchext.patch_inductor(FORCE):
        assert runs_our_op()
    assert not runs_our_op()


def test_patches_may_be_removed_in_any_order(op_runs):
    first, second = torchext.patch_inductor(FORCE), torchext.patch_inductor(FORCE)
    first.remove()
    torch.compile(attend)(torch.randn(1, 2, 40, 16))
    assert len(op_runs) == 1
    second.remove()
    torch.compile(attend)(torch.randn(1, 2, 40, 16))
    assert len(op_runs) == 1


def test_inductors_options_are_refused():
    with pytest.raises(ValueError, match=r"only torchext's options, but got \['max_autotune'\]"):
        torchext.patch_inductor({"max_autotune": True})


def test_a_trainer(tmp_path, op_runs, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Trainer writes there
    rows = torch.randint(3, 100, (4, 24))
    data = [{"input_ids": row, "labels": row} for row in rows]

    def loss(compiles):
        options = {"max_steps": 2, "per_device_train_batch_size": 2, "save_strategy": "no"}
        options |= {"torch_compile": compiles, "use_cpu": True, "report_to": []}
        model = build("llama", "sdpa", generates=True)
        arguments = transformers.TrainingArguments(tmp_path, disable_tqdm=True, **options)
        return transformers.Trainer(model, arguments, train_dataset=data).train().training_loss

    expected = loss(compiles=False)
    with torchext.patch_inductor(FORCE):
        assert loss(compiles=True) == pytest.approx(expected, rel=1e-4)
    assert len(op_runs) == 2 * 2 * 2  # steps, layers, and directions
