"""`attn_implementation="ext"` and `experts_implementation="ext"`."""

import copy
import subprocess
import sys

import pytest
import torch

from tests.inductor import families
from tests.inductor.families import FAMILIES, GENERATORS, build, errors, inputs_for, layers_of, step
from torchext.integrations.hugging_face import attention_layers

EXPERTS = ["qwen3_moe", "gpt_oss"]


@pytest.fixture(params=["op", "sdpa"])
def route(request, monkeypatch):
    """On a CPU the op is its definition, and is used only for what SDPA cannot take."""
    if request.param == "op":
        monkeypatch.setattr(attention_layers, "has_kernel", lambda *call: True)
    return request.param


def real_positions(model, inputs):
    """Where a query sees no key, eager attention gives the mean of the values, and ours zeros."""
    real = inputs.get("decoder_attention_mask", inputs.get("attention_mask"))

    def run(**inputs):
        out = model(**inputs)
        if real is not None:
            out.last_hidden_state = out.last_hidden_state * real[..., None]
        return out

    return step(model, run, inputs)


@pytest.mark.parametrize("side", ["left", "right", "none"])
@pytest.mark.parametrize("name", FAMILIES)
def test_attention_means_what_eager_does(name, side, route, op_runs):
    inputs = inputs_for(name, side)
    found, expected = (real_positions(build(name, each), inputs) for each in ("ext", "eager"))
    assert max(errors(found, expected)) < 1e-5
    uses_op = route == "op" or name in ("gemma2", "gpt_oss")
    assert len(op_runs) == 2 * layers_of(name) * uses_op


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", GENERATORS)
def test_generate(name, cache, route):
    inputs = families.padded("left", 14)
    models = (build(name, each, generates=True) for each in ("ext", "eager"))
    found, expected = (families.generated(model, inputs, cache) for model in models)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [torch.bool, torch.float32])
def test_a_mask_of_the_users_own(kind, route):
    visible = (torch.rand(3, 1, 40, 40) < 0.5) | torch.eye(40).bool()
    additive = torch.where(visible, 0.0, -1e9)
    inputs = inputs_for("llama", "none")
    found = build("llama", "ext")(
        **inputs, attention_mask=visible if kind == torch.bool else additive
    )
    expected = build("llama", "eager")(**inputs, attention_mask=additive)
    torch.testing.assert_close(found[0], expected[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["gemma2", "t5", "gpt_oss"])
@pytest.mark.one_in(3)
def test_it_compiles_into_one_graph(name, route):
    options = {"experts_implementation": "ext"} if name in EXPERTS else {}
    model, inputs = build(name, "ext", **options).bfloat16(), inputs_for(name, "left")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert max(errors(step(model, compiled, inputs), step(model, model, inputs))) < 0.01


@pytest.mark.only_on("sm90")
@pytest.mark.hopper_only
@pytest.mark.parametrize("name", EXPERTS)
def test_both_on_the_kernels(name, kernel_device):
    inputs = inputs_for(name, "right", device=kernel_device)
    ours = build(name, "ext", experts_implementation="ext").to(kernel_device, torch.bfloat16)
    eager = build(name, "eager", experts_implementation="eager").to(kernel_device, torch.bfloat16)
    in_fp32 = copy.deepcopy(eager).float()
    exact = step(in_fp32, in_fp32, inputs)
    with families.driver.watching() as kernels:
        found = errors(step(ours, ours, inputs), exact)
    assert all(
        a < 1.5 * b for a, b in zip(found, errors(step(eager, eager, inputs), exact), strict=True)
    )
    assert (
        kernels.count("ext_flex_attn_sm90") == 2 and kernels.count("ext_grouped_product_sm90") >= 12
    )


def test_experts_follow_the_routing_and_skip_those_of_other_ranks():
    ours, theirs = (
        build("gpt_oss", "eager", experts_implementation=each).layers[0].mlp.experts
        for each in ("ext", "eager")
    )
    for experts in (ours, theirs):
        experts.down_proj_bias.data += torch.arange(4.0)[:, None]
    x, ids, weights = torch.randn(50, 64), torch.rand(50, 5).argsort()[:, :2], torch.rand(50, 2)
    with torch.autocast("cpu", torch.bfloat16):
        found = ours(x, ids, weights)
    expected = theirs(x, ids.clamp(max=3), weights * (ids < 4))
    assert found.dtype == torch.float32 and errors([found], [expected])[0] < 0.01
    with pytest.warns(UserWarning, match="takes bf16 and fp16, not torch.float32"):
        torch.testing.assert_close(ours(x, ids % 4, weights), theirs(x, ids % 4, weights))


def test_weights_cannot_be_returned():
    with pytest.raises(ValueError, match='use attn_implementation="eager"'):
        build("llama", "ext")(**inputs_for("llama", "none"), output_attentions=True)


def test_a_mask_of_two_dimensions_is_refused():
    q, attention = torch.ones(1, 1, 4, 8), families.transformers.AttentionInterface()["ext"]
    with pytest.raises(ValueError, match=r"shape \[1, 4\]"):
        attention(torch.nn.Identity(), q, q, q, torch.ones(1, 4))


def test_a_model_with_attention_of_its_own_fails_loudly():
    config = families.transformers.BloomConfig(vocab_size=100, hidden_size=32, n_head=2)
    with pytest.raises((TypeError, ValueError), match=r"BlockMask|ext"):
        model = families.transformers.AutoModel.from_config(config, attn_implementation="ext")
        model(**inputs_for("bloom", "none"))


@pytest.mark.parametrize(
    "imports",
    [
        "import torchext; assert 'transformers' not in sys.modules",
        "import transformers.modeling_utils, torchext",
    ],
)
def test_either_order_of_imports_registers_them(imports):
    script = f"""import sys; {imports}
from transformers import AttentionInterface
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
assert "ext" in AttentionInterface() and "ext" in ALL_EXPERTS_FUNCTIONS
"""
    subprocess.run([sys.executable, "-c", script], check=True)
