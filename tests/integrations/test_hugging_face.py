"""`attn_implementation="ext"` and `experts_implementation="ext"`."""

import copy
import functools
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import masking_utils
from transformers.integrations import finegrained_fp8

from tests.inductor import families
from tests.inductor.families import FAMILIES, GENERATORS, build, errors, inputs_for, layers_of, step
from tests.sim import simulate
from torchext import flex_attention
from torchext.attention import plain
from torchext.integrations import hugging_face
from torchext.integrations.hugging_face import attention_layers

EXPERTS = ["qwen3_moe", "gpt_oss"]
sdpa = F.scaled_dot_product_attention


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


@pytest.mark.parametrize(
    ("name", "side", "needs_mask"),
    [("llama", "none", False), ("llama", "left", True), ("mistral", "none", True)],
)
def test_a_decoding_step_has_a_mod_only_if_it_may_hide_keys(name, side, needs_mask, monkeypatch):
    monkeypatch.setattr(attention_layers, "has_kernel", lambda *call: True)
    inputs = families.padded(side)
    models = (build(name, each, generates=True) for each in ("ext", "eager"))
    with mock.patch.object(attention_layers, "flex_attention", wraps=flex_attention) as attend:
        found, expected = (families.generated(model, inputs, "dynamic") for model in models)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    last_call = attend.call_args
    assert last_call.args[0].shape[2] == 1 and last_call.kwargs["score_mod"] is None
    assert ("mask_mod" in last_call.kwargs) == needs_mask


@pytest.mark.only_on("sm90")
@pytest.mark.parametrize(
    ("name", "side", "is_short"),
    [("llama", "none", True), ("llama", "left", False), ("gemma2", "none", False)],
)
def test_plain_steps_take_the_short_way(name, side, is_short, kernel_device):
    """The prompt's first layer looks for documents instead."""
    model = build(name, "ext", generates=True).to(kernel_device, torch.bfloat16)
    inputs = {name: each.to(kernel_device) for name, each in families.padded(side).items()}
    with mock.patch.object(plain, "_RUNNER", wraps=plain._RUNNER) as short_way:
        found = families.generated(model, inputs, "dynamic")
    assert short_way.call_count == is_short * (len(found) * layers_of(name) - 1)
    with mock.patch.object(plain, "try_attend", return_value=None):
        assert torch.equal(families.generated(model, inputs, "dynamic"), found)


@pytest.mark.only_on("sm90")
@pytest.mark.parametrize("name", ["llama", "mistral", "bert"])
@pytest.mark.parametrize("case", ["ones", "packed", "padded", "fp32", "autocast"])
def test_the_short_way_changes_no_forward(name, case, kernel_device):
    dtype = torch.float32 if case in ("fp32", "autocast") else torch.bfloat16
    model = build(name, "ext").to(kernel_device, dtype).eval()
    inputs = {
        "input_ids": torch.randint(3, 50, (1, 40)),
        "attention_mask": torch.ones(1, 40).long(),
    }
    if case == "packed":
        inputs["position_ids"] = torch.arange(40)[None] % 25
    inputs["attention_mask"][0, -1] = case != "padded"
    inputs = {name: each.to(kernel_device) for name, each in inputs.items()}
    with torch.no_grad(), torch.autocast(kernel_device, torch.bfloat16, enabled=case == "autocast"):
        found = model(**inputs).last_hidden_state
        with mock.patch.object(plain, "try_attend", return_value=None):
            assert torch.equal(model(**inputs).last_hidden_state, found)


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_mask_of_ones_needs_no_mod(is_padded):
    real = torch.ones(2, 9, dtype=torch.bool)
    real[1, 0] = not is_padded
    mask = hugging_face.mask(batch_size=2, q_length=9, kv_length=9, attention_mask=real)
    assert ("mask_mod" in mask.flex_options()) == is_padded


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
    assert kernels.count("ext_flex_attn_sm90") == 2 and kernels.count("ext_grouped_gemm_sm90") >= 8
    assert kernels.count("ext_moe_activated_gemm_sm90") == 2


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
    q, attention = torch.ones(1, 1, 4, 8), transformers.AttentionInterface()["ext"]
    with pytest.raises(ValueError, match=r"shape \[1, 4\]"):
        attention(torch.nn.Identity(), q, q, q, torch.ones(1, 4))


@pytest.mark.parametrize("kind", ["bloom", "gpt_neo", "sam"])
def test_a_model_with_attention_of_its_own_warns_and_takes_its_default(kind):
    config = transformers.AutoConfig.for_model(kind)
    with torch.device("meta"), pytest.warns(match='computes attention itself.*backend="ext"'):
        model = transformers.AutoModel.from_config(config, attn_implementation="ext")
    assert model.config._attn_implementation in ("eager", "sdpa")


def test_a_model_that_edits_its_mask_does_not_see_the_future(route):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "vocab_size": 100}
    config = transformers.DogeConfig(**sizes, initializer_range=0.3)
    model = transformers.AutoModel.from_config(config, attn_implementation="ext")
    first, second = (model(torch.tensor([[5, 6, 7, last]]))[0] for last in (8, 9))
    assert torch.equal(first[:, :3], second[:, :3]) and not torch.equal(first, second)


def causal_mask(**given):
    return hugging_face.mask(batch_size=1, q_length=6, kv_length=6, device="cpu", **given)


def attend(q, mask, **keywords):
    return hugging_face.attention(torch.nn.Identity(), q, q, q, mask, **keywords)[0].transpose(1, 2)


USES = {
    "handed on": lambda mask: mask.contiguous().detach().to("cpu"),
    "in place": lambda mask: (mask[..., 1].fill_(-1e9), mask)[1],
    "item assigned": lambda mask: (mask.__setitem__((..., 2), 3.0), mask)[1],
    "added to": lambda mask: torch.arange(6.0) + mask,
    "concatenated": lambda mask: torch.cat([mask[..., 3:], mask[..., :3]], -1),
    "converted": lambda mask: mask.to(torch.float64).float(),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_mask_behaves_as_eagers_does(use, compiled, route):
    def run(q):
        return attend(q, USES[use](causal_mask()))

    q, eagers = torch.randn(1, 2, 6, 8), masking_utils.eager_mask(1, 6, 6, device="cpu")
    run = torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
    torch.testing.assert_close(run(q), sdpa(q, q, q, USES[use](eagers)))


@pytest.mark.parametrize("how", ["plain", "checkpointed", "reentrant", "compiled by layer"])
def test_a_mask_that_is_only_handed_on_is_never_computed(how, monkeypatch):
    inputs, model = inputs_for("mistral", "left"), build("mistral", "ext")
    expected = real_positions(build("mistral", "eager"), inputs)
    if how in ("checkpointed", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    for layer in model.layers if how == "compiled by layer" else ():
        layer.compile(backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(attention_layers, "has_kernel", lambda *call: True)
    monkeypatch.delattr(masking_utils, "sdpa_mask")
    out = model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
    out.sum().backward()
    assert errors([out], expected[:1])[0] < 1e-5


@pytest.mark.parametrize("side", ["none", "left"])
@pytest.mark.parametrize(("name", "dtype"), [("bert", torch.float32), ("llama", torch.bfloat16)])
def test_what_no_kernel_covers_makes_the_calls_that_sdpa_makes(name, dtype, side, monkeypatch):
    """In bf16, it is for a head dim of 576."""
    calls = {"ext": [], "sdpa": []}

    def recording(each, *tensors, attn_mask, **options):
        layouts = [(t.shape, t.dtype) for t in (*tensors, attn_mask) if t is not None]
        calls[each].append((layouts, options))
        return sdpa(*tensors, attn_mask=attn_mask, **options)

    config, inputs = build(name, "eager").config, inputs_for(name, side)
    config.head_dim = 576
    for each in calls:
        model = transformers.AutoModel.from_config(config, attn_implementation=each).to(dtype)
        monkeypatch.setattr(F, "scaled_dot_product_attention", functools.partial(recording, each))
        with simulate("sm90"), warnings.catch_warnings():
            warnings.simplefilter("error")
            model(**inputs)
    assert calls["ext"] == calls["sdpa"] != []


def test_a_sink_for_each_query(route):
    q, sinks = torch.randn(1, 2, 6, 8), torch.randn(1, 2, 6, 1, requires_grad=True)
    scores = torch.cat([q @ q.mT + causal_mask(), sinks], 3)
    results = attend(q, causal_mask(), sinks=sinks, scaling=1.0), scores.softmax(3)[..., :6] @ q
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), sinks) for each in results))


def test_indices_choose_the_keys(route):
    q, indices = torch.randn(1, 2, 6, 8), torch.tensor([[[0, row, 5, -1] for row in range(6)]])
    visible = torch.eye(6).bool() | (torch.arange(6) == 0)
    torch.testing.assert_close(attend(q, causal_mask(), indices=indices), sdpa(q, q, q, visible))


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_window_without_a_mask(is_causal, route):
    q, near = torch.randn(1, 2, 6, 8), torch.ones(6, 6).triu(-2).tril(0 if is_causal else 2)
    found = attend(q, None, sliding_window=3, is_causal=is_causal)
    torch.testing.assert_close(found, sdpa(q, q, q, near.bool()))


def test_a_window_that_the_models_eager_attention_ignores(monkeypatch):
    def eager(module, query, key, value, attention_mask, **kwargs): ...

    monkeypatch.setattr(torch.nn.modules.linear, "eager_attention_forward", eager, raising=False)
    q = torch.randn(1, 2, 6, 8)
    with pytest.warns(match="sliding_window without a mask"):
        found = attend(q, None, sliding_window=3, is_causal=False)
    torch.testing.assert_close(found, sdpa(q, q, q, None))


@pytest.mark.parametrize("name", ["block_indices", "cache", "temperature"])
def test_a_keyword_with_a_meaning_is_refused(name, monkeypatch):
    def eager(module, query, key, value, attention_mask, temperature=1.0, **kwargs): ...

    monkeypatch.setattr(torch.nn.modules.linear, "eager_attention_forward", eager, raising=False)
    with pytest.raises(ValueError, match=f'keyword {name}; use attn_implementation="eager"'):
        attend(torch.ones(1, 1, 6, 8), None, **{name: torch.ones(1)})


def test_an_unknown_keyword_warns():
    with pytest.warns(match="does not know the keyword novelty"):
        attend(torch.ones(1, 1, 6, 8), None, novelty=2)


def test_a_mask_that_does_not_broadcast_is_refused():
    with pytest.raises(ValueError, match=r"shape \[1, 1, 6, 5\].*\[1, 1, 6, 6\]"):
        attend(torch.ones(1, 1, 6, 8), torch.ones(1, 1, 6, 5))


def test_the_experts_of_an_fp8_checkpoint_warn_and_take_their_own_route(monkeypatch):
    registry = finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS
    monkeypatch.setitem(registry._global_mapping, "grouped_mm", lambda *arguments: arguments)
    with pytest.warns(match='FP8 weights. Using "grouped_mm"'):
        assert registry.get_interface("ext", None)(1, 2, 3, 4) == (1, 2, 3, 4)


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
