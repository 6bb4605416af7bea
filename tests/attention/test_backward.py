"""Gradients of q, k, v and captured tensors."""

import contextlib
import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

import torchext
from tests.attention import catalogue
from tests.attention.accuracy import (
    Formula,
    Rule,
    assert_accurate,
    causal,
    deterministic,
    few_heads,
    random_qkv,
    trainable,
)
from tests.attention.test_block_masks import uneven
from tests.attention.test_flex_attention import BACKENDS, compiled
from tests.attention.test_op import LAYOUTS
from tests.planning import A100
from tests.sim import simulate
from torchext.runtime.device import BLACKWELL

flex_attn = torch.ops.ext.flex_attn
either_mode = pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])


def check(tensors, is_causal=False, scale=None):
    tensors = trainable([tensor.detach() for tensor in tensors])
    results = flex_attn(*tensors, scale, is_causal)
    mask_mod = causal if is_causal else None
    assert_accurate(results, *tensors, mask_mod=mask_mod, scale=scale, gradients=True)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("dim", "dtype", "mode"),
    [
        *((dim, torch.bfloat16, contextlib.nullcontext) for dim in (64, 128, 256)),
        (64, torch.float16, deterministic),
        (128, torch.float16, contextlib.nullcontext),
        (128, torch.bfloat16, deterministic),
    ],
)
@pytest.mark.one_in(9)
def test_lengths_around_the_tiles(device, dim, dtype, mode, is_causal):
    lengths = [(1, 1), (1, 200), (63, 65), (127, 129), (128, 128), (200, 1), (129, 520), (520, 300)]
    with mode():
        for sizes in lengths:
            check(random_qkv(device, *sizes, dim, dtype=dtype, **few_heads(device)), is_causal)


@pytest.mark.parametrize(
    ("dim", "v_dim"), [(7, 7), (40, 40), (96, 96), (192, 128), (64, 256), (160, 160), (33, 3)]
)
def test_head_dims(device, dim, v_dim):
    check(random_qkv(device, 200, 270, dim, v_dim, **few_heads(device)))


@either_mode
def test_grouped_heads_and_a_broadcast_batch(device, mode):
    q, k, v = random_qkv(device, 200, 260, 128, heads=6, kv_heads=2)
    with mode():
        check((q, k, v[:1]), is_causal=True)


@pytest.mark.only_on("gpu")
@either_mode
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_many_tiles_for_each_thread_block(kernel_device, dim, mode):
    with mode():
        check(random_qkv("cuda", 900, dim=dim, batch=11, heads=12, kv_heads=6), is_causal=True)


@pytest.mark.parametrize("layout", ["length_first", "unaligned", "inside_nan", "expanded_rows"])
def test_strides(device, layout):
    tensors = trainable([LAYOUTS[layout](t) for t in random_qkv(device, 70, 130, dim=40)])
    check(tensors)
    out, _ = flex_attn(*tensors)
    d_out = LAYOUTS[layout](torch.randn_like(out))
    found = (
        torch.autograd.grad(out, tensors, d, retain_graph=True) for d in (d_out, d_out.contiguous())
    )
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("dim", [128, 256])
def test_the_larger_tiles_of_an_a100(dim):
    with simulate("sm80", shared_bytes=A100.shared_bytes):
        check(random_qkv("cpu", 200, 270, dim, batch=1, kv_heads=1), is_causal=True)


def test_the_sm80_kernels_with_blackwells_packed_arithmetic():
    """They stand in after a failed self-check."""
    with simulate("sm100") as simulation:
        simulation.gpu = dataclasses.replace(simulation.gpu, forces_sm80=True)
        check(random_qkv("cpu", 200, 270, 96, batch=1), is_causal=True)
    assert simulation.launches[0].name == "ext_flex_attn_sm80"
    assert "add.rn.f32x2" in simulation.launches[0].ptx


@pytest.mark.parametrize("scale", [0.0, -0.3, 2.0])
def test_scales(device, scale):
    check(random_qkv(device, 200, **few_heads(device)), is_causal=True, scale=scale)


@pytest.mark.parametrize(
    "sizes", [{"batch": 0}, {"heads": 0}, {"q_len": 0}, {"kv_len": 0}, {"v_dim": 0}], ids=str
)
def test_empty_tensors(device, sizes):
    q, k, v = tensors = trainable(random_qkv(device, **{"q_len": 5, "kv_len": 6} | sizes))
    out, lse = flex_attn(*tensors)
    found = torch.autograd.grad((out, lse), tensors, (torch.ones_like(out), torch.ones_like(lse)))
    expected = torch.autograd.grad((q.float() @ k.float().mT / 8).logsumexp(-1).sum(), (q, k))
    torch.testing.assert_close(found, (*expected, torch.zeros_like(v)), atol=0.01, rtol=0.02)


@pytest.mark.parametrize(
    ("block", "mode"),
    [
        *((block, contextlib.nullcontext) for block in (None, 128, (256, 128), 64, (100, 37))),
        *((block, deterministic) for block in (128, (100, 37))),
    ],
)
def test_block_sparsity(device, block, mode):
    tensors = trainable(random_qkv(device, 520, 600, 128, kv_heads=1))
    mask = {"mask_mod": uneven}
    if block:
        mask = {"block_mask": create_block_mask(uneven, 2, 2, 520, 600, device, block)}
    with mode():
        out = torchext.flex_attention(*tensors, enable_gqa=True, **mask)
        assert_accurate(out, *tensors, mask_mod=uneven, gradients=True)


@pytest.mark.parametrize(("kind", "name"), catalogue.BACKWARD_NAMES)
def test_mods(device, kind, name):
    mods = catalogue.make(kind, name, device)
    tensors = trainable(random_qkv(device, 130, 260, 128, batch=1))
    out = torchext.flex_attention(*tensors, **mods)
    assert_accurate(out, *tensors, **mods, tanh=name in catalogue.USES_TANH, gradients=True)


# The shapes of the learned tensors, and the mod.
LEARNED = {
    "by_head": (
        [(2,), ()],
        lambda slopes, t: lambda s, b, h, q, kv: s * t + slopes[h] * (kv - q) / 64,
    ),
    "by_query": ([(2, 200)], lambda t: lambda s, b, h, q, kv: s * t[b, q].sigmoid()),
    "by_key": ([(2, 260)], lambda t: lambda s, b, h, q, kv: s + t[h, kv]),
    "by_distance": ([(2, 520)], lambda t: lambda s, b, h, q, kv: s + t[h, q - kv + 260]),
    "buckets": ([(9, 2)], lambda t: lambda s, b, h, q, kv: s + t[((kv - q) // 16).clamp(-4, 4), h]),
    "dense": ([(2, 200, 260)], lambda t: lambda s, b, h, q, kv: s + t[h, q, kv]),
    "read_twice": (
        [(260,)],
        lambda t: lambda s, b, h, q, kv: s + t[q] * t[kv] + t[-1].detach() * s,
    ),
    "detached": (
        [(260,)],
        lambda t: lambda s, b, h, q, kv: s + t[kv] * (t[kv] * s).detach().sigmoid(),
    ),
    "costly_by_query": ([(200,)], lambda t: lambda s, b, h, q, kv: s + torch.sin(t[q] * kv / 64)),
    "costly": ([(2,)], lambda t: lambda s, b, h, q, kv: s + torch.sin(t[h] * (q - kv) / 64)),
}


@pytest.mark.parametrize("name", LEARNED)
def test_captured_tensors(device, name):
    shapes, mod = LEARNED[name]
    table_type = torch.bfloat16 if name == "dense" else torch.float32
    tables = trainable([torch.randn(shape).to(device, table_type) for shape in shapes])
    tensors = trainable(random_qkv(device, 200, 260, 128, kv_heads=1))
    options = {"causal": "bottom_right", "enable_gqa": True, "return_lse": True}
    results = torchext.flex_attention(*tensors, mod(*tables), **options)
    rule = {"mask_mod": lambda b, h, q, kv: kv <= q + 60, "tables": tables}
    assert_accurate(results, *tensors, mod, **rule, gradients=True)


def _arithmetic(t):
    def mod(s, b, h, q, kv):
        x, y = t[q] + s, t[kv].abs() + 0.5
        terms = [x / y, y**x, x % y, torch.fmod(x, y), torch.minimum(x, y), torch.maximum(x, y)]
        terms += [torch.where(x > 0, x * y, -y), x.floor() * y, (x.double() * 2).float()]
        terms += [getattr(torch, name)(y) for name in ("log", "log2", "log1p", "sqrt", "rsqrt")]
        names = ("exp", "exp2", "expm1", "tanh", "sigmoid", "erf", "sin", "cos")
        return sum([*terms, *(getattr(torch, name)(x) for name in names)]) / 20

    return mod


def test_the_derivative_of_every_operation():
    inputs = trainable([*random_qkv("cpu", 5, dim=4, dtype=torch.float64), torch.randn(5).double()])
    assert torch.autograd.gradcheck(
        lambda q, k, v, t: torchext.flex_attention(q, k, v, _arithmetic(t), return_lse=True),
        inputs,
        fast_mode=True,
    )


@pytest.mark.parametrize("dim", [128, 256])
def test_deterministic_mode_repeats_its_bits(kernel_device, dim):
    length, batch = (2000, 4) if kernel_device == "cuda" else (400, 1)
    tensors = trainable(random_qkv(kernel_device, length, dim=dim, batch=batch, kv_heads=1))
    out, _ = flex_attn(*tensors)
    with deterministic():
        first, *others = (
            torch.autograd.grad(out, tensors, out, retain_graph=True) for _ in range(3)
        )
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_deterministic_mode_names_what_it_cannot_do(kernel_device):
    bias = torch.randn(40, device=kernel_device, requires_grad=True)
    out = torchext.flex_attention(
        *random_qkv(kernel_device, 40), lambda s, b, h, q, kv: s + bias[kv]
    )
    with deterministic(), pytest.raises(RuntimeError, match="tensors that the score_mod captures"):
        out.sum().backward()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.only_on("sm90", *BLACKWELL)
def test_under_compile_and_checkpointing(device, backend, checkpointed, op_runs):
    (shape,), mod = LEARNED["by_distance"]
    table, sinks = trainable([torch.randn(s, device=device) for s in (shape, 2)])

    def attend(q, k, v):
        return torchext.flex_attention(q, k, v, mod(table), sinks=sinks, causal="top_left")

    function = (lambda *t: checkpoint(attend, *t, use_reentrant=False)) if checkpointed else attend
    tensors = trainable(random_qkv(device, 100))
    rule = {"mask_mod": causal, "tables": [table], "sinks": sinks}
    assert_accurate(compiled(function, backend)(*tensors), *tensors, mod, **rule, gradients=True)
    assert len(op_runs) == 2 + checkpointed


def test_autocast(device):
    wide = trainable(random_qkv(device, 100, dtype=torch.float32))
    narrow = trainable([tensor.detach().bfloat16() for tensor in wide])
    with torch.autocast(device, torch.bfloat16):
        torchext.flex_attention(*wide).sum().backward()
    F.scaled_dot_product_attention(*narrow).sum().backward()
    for ours, theirs in zip(wide, narrow, strict=True):
        assert ours.grad.dtype == torch.float32
        assert (ours.grad - theirs.grad).norm() < 0.02 * theirs.grad.norm()


@pytest.mark.only_on("gpu")
def test_a_training_step_replays_as_a_graph(kernel_device):
    (shape,), mod = LEARNED["by_distance"]
    inputs = trainable([*random_qkv("cuda", 250), torch.randn(shape, device="cuda")])

    def step():
        out = torchext.flex_attention(*inputs[:3], mod(inputs[3]), mask_mod=causal)
        return torch.autograd.grad(out, inputs, out.detach())

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(3):
        inputs[0].detach().normal_()
        graph.replay()
        torch.testing.assert_close(replayed, step(), atol=0.01, rtol=0.01)


@pytest.mark.only_on("gpu")
def test_training_at_length_131072_takes_linear_memory(kernel_device):
    tensors = trainable(random_qkv("cuda", 131072, batch=1, heads=2, dim=128))
    table = torch.randn(2, 2 * 131072, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = torchext.flex_attention(
        *tensors, lambda s, b, h, q, kv: s + table[h, q - kv + 131072], causal="top_left"
    )
    out.backward(out.detach())
    assert torch.cuda.max_memory_allocated() - before < 7 * out.nbytes
    assert all(t.grad.isfinite().all() and t.grad.any() for t in (*tensors, table))


def assert_eagers_gradients(tensors, score_mod=None, tolerance=0.01, **options):
    """Beside the plain formula in fp32, whose softmax subtracts each row's own maximum."""
    out = torchext.flex_attention(*tensors, score_mod, **options)
    found = torch.autograd.grad(out, tensors, d_out := torch.randn_like(out))
    rule = Rule(score_mod, causal if options.get("causal") else None, sinks=options.get("sinks"))
    formula = Formula(*tensors, rule, torch.float32, torch.float32)
    expected = [each for each, _ in formula.gradients(out.detach(), d_out, 0)]
    assert all(each.isfinite().all() for each in found)
    # Where one key has all of the weight, dQ and dK are rounding errors alone.
    for ours, right in list(zip(found, expected, strict=False))[0 if score_mod else 2 :]:
        assert (ours - right).norm() <= tolerance * right.norm()


@either_mode
@pytest.mark.parametrize("size", [1000, 30000])
@pytest.mark.parametrize(("lengths", "dim"), [((96, 96), 64), ((200, 300), 128), ((3, 300), 256)])
def test_huge_scores(device, lengths, dim, size, mode):
    q, k, v = random_qkv(device, *lengths, dim, batch=1)
    q[:, 0] *= size  # the other head's scores stay small
    k[:, 0] *= size
    with mode():
        assert_eagers_gradients(trainable([q, k, v]), causal=dim == 128)


def test_huge_scores_that_tie(device, dtype):
    q, k, v = random_qkv(device, 70, 200, batch=1, dtype=dtype)
    assert_eagers_gradients(trainable([q.fill_(300), k.fill_(300), v]))


@pytest.mark.parametrize("size", [1000, 30000])
def test_huge_scores_under_a_mod(device, size):
    q, k, v = random_qkv(device, 130, 200, 80, batch=1)
    tensors = trainable([q * size, k * size, v])
    out = torchext.flex_attention(*tensors, lambda s, b, h, q, kv: s * 0.7 + (q - kv))
    (d_v,) = torch.autograd.grad(out, tensors[2], d_out := torch.randn_like(out))
    weights = (tensors[0].double() @ tensors[1].double().mT).softmax(3)
    assert (d_v - weights.mT @ d_out.double()).norm() <= 0.01 * d_v.norm()


@either_mode
@pytest.mark.parametrize("fill", [torch.finfo(torch.bfloat16).min, -1e9, -1e4])
@pytest.mark.parametrize("sinks", [False, True])
def test_rows_that_a_finite_fill_hides_entirely(device, fill, sinks, mode):
    visible = torch.ones(2, 1, 200, 260, device=device).tril().bool()
    visible[1, :, :, :150] = False
    additive = torch.where(visible, 0, fill)
    options = {"sinks": torch.tensor([0.0, -1e4], device=device)} if sinks else {}
    with mode():
        assert_eagers_gradients(
            trainable(random_qkv(device, 200, 260)),
            lambda s, b, h, q, kv: s + additive[b, 0, q, kv],
            **options,
        )


@pytest.mark.parametrize("architecture", ["sm80", "sm90", "sm100"])
def test_a_costly_mods_parameter_by_head_takes_no_atomic_for_each_score(architecture):
    def counted(name, ptx):
        """Each atomic addition then adds one."""
        return re.sub(r"(red\.global\.add\.f32 \[%\w+\], )%\w+;( })", r"\g<1>0f3F800000;\2", ptx)

    slopes, powers = torch.tensor([0.1]), torch.tensor([0.5], requires_grad=True)
    tensors = random_qkv("cpu", 128, batch=1, heads=1)
    with simulate(architecture, edit=counted):
        torchext.flex_attention(
            *tensors, lambda s, b, h, q, kv: s - slopes[h] * abs(q - kv) ** powers[h]
        ).sum().backward()
    assert 0 < powers.grad.item() <= 128 * 128 / (16 * 32)
