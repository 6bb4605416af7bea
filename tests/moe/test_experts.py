import pytest
import torch
import torch.nn.functional as F

from tests.gemm.grouped.accuracy import ops
from torchext import MXExperts
from torchext.runtime import device as devices
from torchext.runtime import driver
from torchext.runtime.device import BLACKWELL

E, H, INNER = 4, 96, 64


def routed(device, tokens=9, dtype=torch.bfloat16):
    weights, ids = torch.randn(tokens, E, device=device).softmax(1).topk(2)
    return torch.randn(tokens, H, device=device).to(dtype), ids, weights.to(dtype)


def gpt_oss_tensors(device):
    tensors = {}
    for name, n, k in (("gate_up_proj", 2 * INNER, H), ("down_proj", H, INNER)):
        tensors[f"{name}_blocks"] = torch.randint(256, (E, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(122, 126, (E, n, k // 32), dtype=torch.uint8)
        tensors[f"{name}_bias"] = torch.randn(E, n).bfloat16()
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def error(found, exact):
    return (found.float() - exact).norm() / exact.norm()


def test_gpt_oss_tensors_give_what_transformers_gives(device, op_runs):
    gpt_oss = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    config = gpt_oss.GptOssConfig(hidden_size=H, intermediate_size=INNER, num_local_experts=E)
    config._experts_implementation = "eager"
    tensors, theirs = gpt_oss_tensors(device), gpt_oss.GptOssExperts(config).to(device)
    for name in ("gate_up_proj", "down_proj"):
        weights = convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"])
        getattr(theirs, name).data.copy_(weights)
        getattr(theirs, f"{name}_bias").data.copy_(tensors[f"{name}_bias"])
    experts, (x, ids, weights) = MXExperts.from_gpt_oss(tensors), routed(device)
    op_runs.clear()
    ours, exact = experts(x, ids, weights), theirs(x.float(), ids, weights.float())
    assert len(op_runs) == (1 if devices.gpu_of(x.device) else 2)
    assert error(ours, exact) <= error(theirs.bfloat16()(x, ids, weights), exact)


def plain_layer(gate_up, down, x, ids, weights):
    gate, up = torch.einsum("th,tkih->tki", x.float(), gate_up[ids]).chunk(2, -1)
    return torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, down[ids], weights.float())


def random_weights(device, format):
    """As given, and as the format holds them."""
    given = [torch.randn(E, *shape, device=device) / 8 for shape in ((2 * INNER, H), (H, INNER))]
    return given, [ops.mx_dequantize(*ops.mx_quantize(w, format), torch.float32) for w in given]


@pytest.mark.only_on("reference", "sm90", *BLACKWELL)
@pytest.mark.parametrize(("format", "fast"), [("mxfp4", False), ("mxfp8", True)])
def test_from_float(device, format, fast):
    (given, held), inputs = random_weights(device, format), routed(device, 60 if fast else 9)
    found = MXExperts.from_float(*given, format, fast=fast)(*inputs)
    assert error(found, plain_layer(*held, *inputs)) < (0.06 if fast else 2**-8)


def test_gradients_reach_the_tokens_and_the_router():
    (given, held), (x, ids, weights) = random_weights("cpu", "mxfp4"), routed("cpu")
    learned = x.requires_grad_(), weights.requires_grad_()
    results = MXExperts.from_float(*given)(x, ids, weights), plain_layer(*held, x, ids, weights)
    for ours, right in zip(*(torch.autograd.grad(y.sum(), learned) for y in results), strict=True):
        assert error(ours, right.float()) < 2**-6


def test_an_id_that_names_no_expert_adds_nothing():
    experts, (x, ids, weights) = MXExperts.from_gpt_oss(gpt_oss_tensors("cpu")), routed("cpu")
    expected = experts(x, ids[:, :1], weights[:, :1])
    ids[:5, 1], ids[5:, 1] = E, -1
    assert torch.equal(experts(x, ids, weights), expected)
    assert experts(x[:0], ids[:0], weights[:0]).shape == (0, H)


def test_a_state_dict_has_the_standard_bytes_and_survives_a_cast():
    tensors, inputs = gpt_oss_tensors("cpu"), routed("cpu")
    experts, other = (MXExperts.from_gpt_oss(each) for each in (tensors, gpt_oss_tensors("cpu")))
    state = experts.state_dict()
    assert list(state) == [
        f"{p}.{n}" for p in ("gate_up", "down") for n in ("data", "scales", "bias")
    ]
    assert torch.equal(state["down.data"], tensors["down_proj_blocks"].flatten(2))
    assert torch.equal(state["down.scales"], ops.swizzle_scales(tensors["down_proj_scales"]))
    other.load_state_dict(state)
    assert torch.equal(other.float()(*inputs), experts(*inputs))


@pytest.mark.only_on("sm90", *BLACKWELL)
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_it_compiles_as_one_graph(device, format):
    experts, inputs = (
        MXExperts.from_float(*random_weights(device, format)[0], format),
        routed(device),
    )
    compiled = torch.compile(experts, backend="ext", fullgraph=True)
    assert error(compiled(*inputs), experts(*inputs).float()) < 2**-8


def test_bad_input():
    tensors, (x, ids, weights) = gpt_oss_tensors("cpu"), routed("cpu")
    with pytest.raises(ValueError, match=r"\['down_proj_bias'\] are missing"):
        MXExperts.from_gpt_oss(dict(list(tensors.items())[:-1]))
    with pytest.raises(ValueError, match=r"must be torch.uint8 of shape \[E, N, K / 32, 16\]"):
        MXExperts.from_gpt_oss(tensors | {"down_proj_scales": tensors["gate_up_proj_scales"]})
    with pytest.raises(ValueError, match=r"must be \[E, 2 \* I, H\] and \[E, H, I\]"):
        MXExperts.from_float(torch.ones(E, 64, 32), torch.ones(E, 32, 64))
    with pytest.raises(ValueError, match=r"must be \[T, H\], \[T, top_k\]"):
        MXExperts.from_gpt_oss(tensors)(x, ids[1:], weights[1:])


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("has_spare_counters", [True, False])
def test_a_graph_replays_with_other_routing(has_spare_counters, monkeypatch):
    experts, inputs = (
        MXExperts.from_gpt_oss(gpt_oss_tensors("cuda"), fast=True),
        routed("cuda", 200),
    )
    experts(*inputs)
    if not has_spare_counters:
        monkeypatch.setitem(driver._spare_counters, 0, [])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = experts(*inputs)
    for most in (1, E, E + 1):
        inputs[1].random_(most)
        graph.replay()
        assert torch.equal(out, experts(*inputs))
