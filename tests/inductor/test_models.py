"""Unmodified transformers models: every attention layer is swapped, and the results stay.

Meaning is tested in fp32 on the ops' definitions, where any mistake stands out. The kernels and
Inductor then join in bf16.
"""

import copy
from pydoc_data.topics import topics

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)

from tests import pretrained
from tests.conftest import NATIVE
from tests.inductor import families
from tests.inductor.families import CASES, GENERATORS, build, errors, inputs_for, layers_of, step
from tests.inductor.swapping import Swapped
from tests.sim import simulate

pytestmark = [
    pytest.mark.filterwarnings("ignore:Dynamo detected a call to"),
    pytest.mark.one_in(simulated=15),
]
transformers = families.transformers
# Each family once, by both routes in turn.
SOME_CASES = [
    [case for case in CASES if case[0] == name][-(turn % 2)]
    for turn, name in enumerate(families.FAMILIES)
]


@pytest.fixture(autouse=True)
def checkpoints_stay_in_the_graph():
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        yield


def checkpoint_layers(model):
    """T5's own way sets `requires_grad` inside a layer, which Dynamo cannot trace."""
    if model.config.model_type == "t5":
        apply_activation_checkpointing(model, check_fn=lambda m: type(m).__name__ == "T5Block")
    else:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()


def assert_swapped(swapped, name):
    """Only T5's bias has a value for each score."""
    assert len(swapped.calls()) == layers_of(name)
    assert all(name == "t5" and table.is_floating_point() for table in swapped.dense_captures())
    assert {call.k.shape[1] for call in swapped.calls()} == {4 if name in families.UNGROUPED else 2}


def assert_same_step(model, swapped, inputs):
    assert max(errors(step(model, swapped, inputs), step(model, model, inputs))) < 1e-5


@pytest.mark.parametrize(("name", "attention"), CASES)
def test_padding_on_either_side(name, attention):
    swapped = Swapped(model := build(name, attention))
    for side in ("left", "right"):
        assert_same_step(model, swapped, inputs_for(name, side))
    assert_swapped(swapped, name)


@pytest.mark.parametrize(("name", "attention"), [("llama", "sdpa"), ("gemma2", "eager")])
def test_packed_sequences(name, attention):
    swapped = Swapped(model := build(name, attention))
    positions = torch.cat([torch.arange(length) for length in (130, 40, 130)]).expand(3, -1)
    assert_same_step(model, swapped, inputs_for(name, "none", 300) | {"position_ids": positions})
    assert_swapped(swapped, name)
    assert len(swapped.nodes(torch.ops.ext.mask_blocks)) == 1 + (name == "gemma2")


@pytest.mark.parametrize(("name", "attention"), SOME_CASES)
@pytest.mark.one_in(3)
def test_dynamic_lengths(name, attention):
    swapped = Swapped(model := build(name, attention), dynamic=True)
    for length in (270, 44):
        assert_same_step(model, swapped, inputs_for(name, "left", length))
    assert_swapped(swapped, name)


@pytest.mark.parametrize(("name", "attention"), SOME_CASES)
@pytest.mark.one_in(3)
def test_checkpointing(name, attention):
    # In fp32, the backward of transformers 5.17's default experts cannot be traced.
    experts = {"experts_implementation": "batched_mm"} if name in ("qwen3_moe", "gpt_oss") else {}
    model = build(name, attention, **experts)
    checkpoint_layers(model)
    swapped = Swapped(model, functional=True)
    assert_same_step(model, swapped, inputs_for(name, "left"))
    assert_swapped(swapped, name)


@pytest.mark.parametrize(("name", "attention"), SOME_CASES)
@pytest.mark.one_in(3)
def test_autocast(name, attention):
    model, inputs = build(name, attention), inputs_for(name, "left")
    swapped, exact = Swapped(model), step(model, model, inputs)
    ours, eager = (
        errors(step(model, torch.autocast("cpu", torch.bfloat16)(run), inputs), exact)
        for run in (swapped, model)
    )
    assert all(a < 1.5 * b for a, b in zip(ours, eager, strict=True))
    assert_swapped(swapped, name)
    assert {call.q.dtype for call in swapped.calls()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("name", "attention"), [("gpt2", "eager"), ("bert", "sdpa"), ("t5", "eager")]
)
@pytest.mark.one_in(3)
def test_dropout_moves_into_the_op(name, attention):
    swapped = Swapped(model := build(name, attention, dropout=True))
    assert all(each.isfinite().all() for each in step(model, swapped, inputs_for(name, "right")))
    assert [call.dropout_p for call in swapped.calls()] == [0.1] * layers_of(name)


def test_returned_weights_are_declined():
    model, inputs = (
        build("llama", "eager"),
        inputs_for("llama", "left") | {"output_attentions": True},
    )
    expected = model(**inputs).attentions
    swapped = Swapped(model, strict=False, fullgraph=False)
    torch.testing.assert_close(swapped(**inputs).attentions, expected)
    assert swapped.graphs and not swapped.calls()


@pytest.mark.parametrize(
    ("name", "attention", "cache"),
    [(*case, "dynamic") for case in SOME_CASES if case[0] in GENERATORS]
    + [("llama", "sdpa", "static"), ("gemma2", "eager", "static")],
)
@pytest.mark.one_in(3)
def test_generate(name, attention, cache, op_runs):
    model = build(name, attention, generates=True)
    inputs = families.padded("left", 9)
    expected = families.generated(model, inputs, cache)
    model.forward = Swapped(model.forward, fullgraph=False).run
    torch.testing.assert_close(
        families.generated(model, inputs, cache), expected, atol=1e-4, rtol=1e-4
    )
    assert len(op_runs) == families.NEW_TOKENS * (4 if name == "t5" else 2)


def assert_as_accurate_as_eager(name, attention, device, lengths, prepare=None, **arguments):
    model = build(name, attention).bfloat16().to(device)
    in_fp32 = copy.deepcopy(model).float()
    if prepare:
        prepare(model)
    arguments = arguments or {"options": {"ext.strict": True}}
    compiled = torch.compile(model, backend="ext", fullgraph=True, **arguments)
    for side, length in zip(("left", "right") * 2, lengths, strict=False):
        inputs = inputs_for(name, side, length, device)
        torch.compiler.cudagraph_mark_step_begin()
        ours, eager = (
            errors(step(model, run, inputs), step(in_fp32, in_fp32, inputs))
            for run in (compiled, model)
        )
        assert all(a < 1.5 * b for a, b in zip(ours, eager, strict=True)), (ours, eager)


@pytest.mark.only_on("sm90")
@pytest.mark.parametrize(("name", "attention"), CASES)
def test_with_inductor_on_the_kernels(name, attention, kernel_device):
    with families.attention_launches() as launches:
        assert_as_accurate_as_eager(name, attention, kernel_device, [300, 300])
    assert launches() == 2 * layers_of(name)


@pytest.mark.only_on("sm90")
@pytest.mark.parametrize(("name", "attention"), [("gemma2", "eager"), ("gpt_oss", "eager")])
def test_reduce_overhead(name, attention, kernel_device):
    with families.attention_launches() as launches:
        assert_as_accurate_as_eager(
            name, attention, kernel_device, [270] * 4, mode="reduce-overhead"
        )
    assert launches() == (4 if NATIVE else 8)  # a GPU replays the last two steps


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize(("name", "attention"), [("mistral", "sdpa"), ("t5", "eager")])
def test_dynamic_and_checkpointed_on_the_kernels(name, attention):
    with families.attention_launches() as launches:
        assert_as_accurate_as_eager(
            name, attention, "cuda", [300, 530], checkpoint_layers, dynamic=True
        )
    assert launches() == 4 * layers_of(name)


@pytest.mark.skipif(bool(NATIVE), reason="needs a download, and tests the simulated kernels")
@pytest.mark.parametrize(
    ("name", "attention", "layers"),
    [("openai-community/gpt2", "eager", 12), ("HuggingFaceTB/SmolLM2-135M", "sdpa", 30)],
)
def test_pretrained_models_keep_their_perplexity(name, attention, layers):
    model = pretrained.load(
        transformers.AutoModelForCausalLM, name, dtype=torch.float32, attn_implementation=attention
    ).eval()
    text = " ".join(topics["execmodel"].split()[3:])
    tokens = pretrained.load(transformers.AutoTokenizer, name)(text, return_tensors="pt").input_ids
    tokens, real = tokens[:, :140], (torch.arange(140) >= 12).long()[None]

    positions = (real.cumsum(1) - 1).clamp(min=0)

    @torch.no_grad()
    def perplexity(run):
        logits = run(tokens, attention_mask=real, position_ids=positions).logits[0, 12:-1]
        return torch.nn.functional.cross_entropy(logits.float(), tokens[0, 13:]).exp().item()

    expected = perplexity(model)
    for module in model.modules():  # the CPU's fp16 product is slow unless the depth is contiguous
        if isinstance(module, transformers.Conv1D):
            module.weight.data = module.weight.T.contiguous().T
    with simulate("sm90") as simulation:
        found = perplexity(Swapped(model.half()))
    print(f"{name}: perplexity {found:.3f} in fp16 on the kernels, and {expected:.3f} in fp32")
    assert [launch.name for launch in simulation.launches] == ["ext_flex_attn_sm90"] * layers
    assert expected < 100 and abs(found / expected - 1) < 0.005


@pytest.mark.only_on("sm90")
@pytest.mark.parametrize("route", ["backend", "attn_implementation"])
@pytest.mark.one_in(2)
def test_gemma_4s_heads_of_dim_512_train_on_the_kernels(kernel_device, route):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "hidden_size_per_layer_input": 16}
    config = transformers.Gemma4TextConfig(
        **sizes,
        vocab_size=128,
        vocab_size_per_layer_input=128,
        num_hidden_layers=1,
        layer_types=["full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        use_cache=False,
    )
    eager = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).to(kernel_device)
    inputs = {"input_ids": torch.randint(1, 128, (2, 70), device=kernel_device)}
    in_fp32, ours = copy.deepcopy(eager).float(), copy.deepcopy(eager)
    run = ours
    if route == "backend":
        run = torch.compile(ours, backend="ext", options={"ext.force": kernel_device == "cpu"})
    else:
        ours.set_attn_implementation("ext")
    exact = step(in_fp32, in_fp32, inputs)
    with families.driver.watching() as kernels:
        found = errors(step(ours, run, inputs), exact)
    usual = errors(step(eager, eager, inputs), exact)
    assert all(a < 1.5 * b for a, b in zip(found, usual, strict=True))
    assert sum(name.endswith("_wide") for name in kernels) == 4
