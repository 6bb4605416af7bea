"""Whole expert layers, which become `ext::moe`."""

import copy
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torchext
from tests.inductor import families
from tests.inductor.swapping import Swapped
from tests.inductor.written_experts import SPELLINGS, grouped_mm, written_layer
from tests.moe.eager import outcome, random_operands
from tests.sim import simulate
from torchext.inductor import decisions
from torchext.runtime import driver

MOE = torch.ops.ext.moe
EVERY_SPELLING = [(step, name) for step, names in SPELLINGS.items() for name in names]


def operands(activate="silu", device="cpu", **options):
    """Every id names an expert, since `_grouped_mm` leaves the other rows undefined."""
    found = random_operands(device, gated="ungated" not in activate, **options)
    return found | {"expert_ids": found["expert_ids"] % 4}


def assert_as_accurate(swapped, layer, inputs):
    """Results and gradients are as near those in fp32 as the written layer's are."""
    wide = {
        name: each.detach().float().requires_grad_() if each.is_floating_point() else each
        for name, each in inputs.items()
    }
    runs = outcome(swapped, inputs), outcome(layer, inputs), outcome(layer, wide)
    for ours, written, exact in zip(*runs, strict=True):
        assert ours.dtype == written.dtype and ours.shape == written.shape
        assert (ours - exact).norm() <= 1.5 * (written - exact).norm() + 2**-9 * exact.norm()


def assert_swapped(layer, inputs, count=1, **options):
    swapped = Swapped(layer, functional=True, **options)
    with decisions.listening() as made:
        assert_as_accurate(swapped, layer, inputs)
    assert len(swapped.nodes(MOE)) == count, made
    return swapped


def spelled(**names):
    return written_layer(**{step: SPELLINGS[step][name] for step, name in names.items()})


@pytest.mark.parametrize(("step", "name"), EVERY_SPELLING)
@pytest.mark.one_in(2)
def test_each_spelling(step, name):
    assert_swapped(spelled(**{step: name}), operands(name))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.one_in(4)
def test_mixed_spellings_with_biases_and_dynamic_sizes(seed):
    draw = random.Random(seed)
    names = {step: draw.choice(list(spellings)) for step, spellings in SPELLINGS.items()}
    layer, top_k = spelled(**names), draw.choice([1, 2, 3])
    first, second = (
        operands(names["activate"], tokens=n, top_k=top_k, biases=True) for n in (50, 21)
    )
    swapped = assert_swapped(layer, first, dynamic=True)
    assert_as_accurate(swapped, layer, second)


def test_two_layers_in_a_row_of_which_one_is_checkpointed():
    layer = spelled(combine="index_add")

    def twice(x, **others):
        x = layer(layer(x, **others) / 4, **others) / 4
        return checkpoint(
            layer,
            x,
            *(others[n] for n in ("gate_up", "down", "expert_ids", "expert_weights")),
            use_reentrant=False,
        )

    assert_swapped(twice, operands(), count=3)


def _swapped_halves(inputs):
    up, gate = inputs.chunk(2, 1)
    return F.silu(gate) * up


def _gate_changed_in_place(inputs):
    inputs[:, :8] = 0
    return SPELLINGS["activate"]["silu"](inputs)


def _only_the_gate_clamped(inputs):
    gate, up = inputs.chunk(2, 1)
    return F.silu(gate.clamp(max=1)) * up


def _detached_up(inputs):
    gate, up = inputs.chunk(2, 1)
    return F.silu(gate) * up.detach()


def _activated_without_gradients(inputs):
    gate, up = inputs.chunk(2, 1)
    with torch.no_grad():
        gate = F.silu(gate)
    return gate * up


def _clamped_ids(ids):
    ids, order = ids.sort()
    return ids.clamp_(max=2), order


def _combine(
    weigh=lambda w, order: w.flatten()[order], unsort=torch.argsort, total=lambda t: t.sum(1)
):
    def combine(rows, order, weights, x):
        return total(
            (rows * weigh(weights, order)[:, None])[unsort(order)].view(*weights.shape, -1)
        )

    return combine


def _weights_changed_later(rows, order, weights, x):
    weights = weights.clone()
    rows = rows * weights.view(-1)[order][:, None]
    weights.zero_()
    return rows[order.argsort()].view(*weights.shape, -1).sum(1)


def _rows_used_again(rows, order, weights, x):
    return _combine()(rows, order, weights, x) + rows.mean()


def _scaled_index_add(rows, order, weights, x):
    rows = rows * weights.flatten()[order][:, None]
    return torch.zeros(x.shape).index_add(0, order // 2, rows, alpha=0.5)


# Each is one step from a layer, and means something else.
NEAR_MISSES = {
    "a falling sort": {"sort": lambda ids: (ids.sort()[0], ids.argsort(descending=True))},
    "clamped ids": {"sort": _clamped_ids},
    "tokens by remainder": {"gather": lambda x, order, k: x[order % len(x)]},
    "another divisor": {"gather": lambda x, order, k: x[order // (2 * k)]},
    "tiled tokens": {"gather": lambda x, order, k: x.repeat(k, 1)[order]},
    "tokens in fp16": {"gather": lambda x, order, k: (x * 2**-22)[order // k].half().bfloat16()},
    "masked tokens": {
        "gather": lambda x, order, k: x[order // k].masked_fill(order[:, None] >= 4, 0)
    },
    "wider bins": {
        "offsets": lambda ids, n: ids.float().histc(n, 0, 2 * n).cumsum(0, dtype=torch.int32)
    },
    "a last bin of two": {
        "offsets": lambda ids, n: ids.float().histc(n, 0, n).cumsum(0, dtype=torch.int32)
    },
    "other ids": {
        "offsets": lambda ids, n: (ids // 2).float().histc(n, 0, n - 1).cumsum(0, dtype=torch.int32)
    },
    "up first": {"activate": _swapped_halves},
    "tanh": {"activate": lambda inputs: inputs[:, :64].tanh() * inputs[:, 64:]},
    "the gate twice": {"activate": lambda inputs: F.silu(inputs[:, :64]) * inputs[:, :64]},
    "a shifted up": {"activate": lambda inputs: F.silu(inputs[:, :64]) * inputs[:, 32:96]},
    "a scaled result": {"activate": lambda inputs: F.silu(inputs[:, :64]) * inputs[:, 64:] * 2},
    "a changed gate": {"activate": _gate_changed_in_place},
    "one clamp": {"activate": _only_the_gate_clamped},
    "a detached up": {"activate": _detached_up},
    "no_grad inside": {"activate": _activated_without_gradients},
    "a scaled GEMM": {"multiply": lambda *operands: grouped_mm(*operands).mul_(2)},
    "unsorted weights": {"combine": _combine(weigh=lambda w, order: w.flatten())},
    "sorted twice": {"combine": _combine(unsort=lambda order: order)},
    "a mean": {"combine": _combine(total=lambda rows: rows.mean(1))},
    "ranks outermost": {"combine": _combine(total=lambda rows: rows.view(2, -1, 96).sum(0))},
    "weights changed later": {"combine": _weights_changed_later},
    "rows used again": {"combine": _rows_used_again},
    "alpha": {"combine": _scaled_index_add},
}
REASONS = {
    "sort": "its rows are not the tokens|its offsets",
    "gather": "its rows are not the tokens|it masks rows",
    "offsets": "its offsets",
    "activate": "its activation|its gate|more than each expert's bias|grad mode",
    "multiply": "its gate|more than each expert's bias",
    "combine": "a sum that the router weights|changed in place|uses a result",
}


@pytest.mark.parametrize("name", NEAR_MISSES)
@pytest.mark.one_in(2)
def test_near_misses_are_left_with_a_reason(name):
    layer, inputs = written_layer(**NEAR_MISSES[name]), operands()
    swapped = Swapped(layer)
    with decisions.listening() as made:
        assert torch.equal(swapped(**inputs), layer(**inputs))
    (decision,) = made
    (step,) = NEAR_MISSES[name]
    assert not swapped.nodes(MOE) and re.search(REASONS[step], str(decision.outcome))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_count_of_tokens_that_the_data_decides_breaks_no_strict_compile():
    def of_some(x, expert_ids, expert_weights, **weights):
        kept = (x[:, 0] > 0).nonzero()[:, 0]
        return written_layer()(
            x[kept], **weights, expert_ids=expert_ids[kept], expert_weights=expert_weights[kept]
        )

    assert_as_accurate(Swapped(of_some), of_some, operands())


def test_the_spelling_that_the_near_misses_change_is_swapped():
    assert_swapped(written_layer(combine=_combine()), operands())


def test_the_last_bin_may_be_wider_after_a_top_k():
    layer = written_layer(**NEAR_MISSES["a last bin of two"])

    def routed(expert_ids, expert_weights, x, **weights):
        scores, ids = x[:, :4].float().softmax(1).topk(2)
        return layer(x, **weights, expert_ids=ids, expert_weights=scores * expert_weights)

    assert_swapped(routed, operands())


@pytest.mark.only_on("sm90", "sm80")
@pytest.mark.one_in(simulated=2)
def test_inductor_runs_the_layers_own_launches(kernel_device):
    inputs = operands(device=kernel_device, tokens=9)
    with torch.device(kernel_device):
        compiled = torch.compile(written_layer(), backend="ext", fullgraph=True)
        outcome(compiled, inputs)
        with driver.watching() as through_inductor:
            found = outcome(compiled, inputs)
    with driver.watching() as direct:
        expected = outcome(torchext.moe, inputs)
    assert all(map(torch.equal, found, expected)) and sorted(through_inductor) == sorted(direct)


def test_blackwell_keeps_pytorchs_gemms_until_it_is_tuned(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHEXT_CACHE_DIR", str(tmp_path))
    with simulate("sm100"), torch.no_grad():
        report = torchext.explain(written_layer(), **operands())
    assert not report.swapped and all("never timed" in each.reason for each in report.declined)


def test_explain_tells_a_whole_layer_from_its_gemms():
    def swaps(layer):
        forced = torch.compile(
            layer, backend="ext", options={"ext.force": True, "ext.strict": True}
        )
        with torch.no_grad():
            report = torchext.explain(forced, **operands())
        return [each.op for each in report.swapped], [each.reason for each in report.declined]

    assert swaps(written_layer()) == (["ext::moe"], [])
    swapped, (reason,) = swaps(written_layer(**NEAR_MISSES["tanh"]))
    assert swapped == ["ext::ragged_matmul"] * 2 and "its activation is none of those" in reason


MODELS = {
    "Mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
    "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 4, "head_dim": 16},
    "DeepseekV3": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 32,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
    },
}


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "autocast"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.one_in(4)
def test_transformers_models(name, dtype):
    """Every token takes every expert, so that rounding cannot change the routing."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 100}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = getattr(families.transformers, f"{name}Config")(**sizes, **heads, **MODELS[name])
    config.initializer_range = 0.1
    exact = families.transformers.AutoModel.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    plain = copy.deepcopy(exact).to({"bf16": torch.bfloat16, "fp16": torch.float16}.get(dtype))
    model = copy.deepcopy(plain)
    model.set_experts_implementation("grouped_mm")
    swapped, inputs = (
        Swapped(model, functional=True),
        families.padded("none", 12) | {"use_cache": False},
    )
    expected = families.step(exact, exact, inputs)

    def errors(model, run):
        return families.errors(
            families.step(model, torch.autocast("cpu", enabled=dtype == "autocast")(run), inputs),
            expected,
        )

    found, allowed = errors(model, swapped), errors(plain, plain)
    assert len(swapped.nodes(MOE)) == 2
    assert all(ours < 2 * theirs for ours, theirs in zip(found, allowed, strict=True))
