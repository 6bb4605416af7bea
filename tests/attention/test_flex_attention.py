"""`torchext.flex_attention`, called directly and inside `torch.compile`."""

import itertools
import math
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask

import torchext
from tests.attention import catalogue
from tests.attention.accuracy import (
    assert_accurate,
    causal,
    poison_free_memory,
    random_qkv,
    trainable,
)
from torchext.attention import fallback
from torchext.inductor import compile as our_backend
from torchext.runtime.device import BLACKWELL

pytestmark = pytest.mark.filterwarnings("error:torchext")
BACKENDS = [None, "ext", "inductor"]


def compiled(function, backend, **options):
    return (
        torch.compile(function, backend=backend, fullgraph=True, **options) if backend else function
    )


def catalogue_qkv(device, **sizes):
    return random_qkv(
        device, catalogue.LENGTH, batch=catalogue.BATCH, heads=catalogue.HEADS, **sizes
    )


@catalogue.every_mod
def test_every_mod(device, kind, name, op_runs):
    mods = catalogue.make(kind, name, device)
    tensors = catalogue_qkv(device, dim=128)
    poison_free_memory(device)
    results = torchext.flex_attention(*tensors, return_lse=True, **mods)
    assert len(op_runs) == 1
    assert_accurate(results, *tensors, **mods, tanh=name in catalogue.USES_TANH)


@catalogue.every_mod
@pytest.mark.one_in(3)
def test_every_mod_under_dynamo(kind, name, op_runs):
    mods = catalogue.make(kind, name, "cpu")
    tensors = catalogue_qkv("cpu", dim=8)

    def attend(q, k, v):
        return torchext.flex_attention(q, k, v, **mods)

    assert_accurate(compiled(attend, "aot_eager")(*tensors), *tensors, **mods)
    assert len(op_runs) == 1


@catalogue.every_mod
def test_every_mod_in_the_plain_definition(kind, name):
    mods = catalogue.make(kind, name, "cpu")
    tensors = catalogue_qkv("cpu", dim=8)
    assert_accurate(
        fallback.attend(dict(zip("qkv", tensors, strict=True)), **mods)[0], *tensors, **mods
    )


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("name", ["softcap", "alibi", "row_and_column_scales", "dense_bias"])
@pytest.mark.one_in(15)
def test_score_and_block_mask_together(device, dtype, name, dim):
    mods = catalogue.make("score", name, device) | catalogue.make("mask", "documents", device)
    tensors = catalogue_qkv(device, dim=dim, dtype=dtype)
    mask = create_block_mask(mods["mask_mod"], 2, None, 320, 320, device)
    results = torchext.flex_attention(*tensors, mods["score_mod"], mask, return_lse=True)
    assert_accurate(results, *tensors, **mods, tanh=name in catalogue.USES_TANH)


def test_column_values_over_a_long_row(device):
    bias, keep = torch.randn(3, 5000, device=device), torch.rand(3, 5000, device=device) < 0.9
    mods = {
        "score_mod": lambda s, b, h, q, kv: s + bias[b, kv],
        "mask_mod": lambda b, h, q, kv: keep[b, kv] | (kv // 512 % 2 == 0),
    }
    tensors = random_qkv(device, 200, 5000, batch=3)
    assert_accurate(torchext.flex_attention(*tensors, **mods), *tensors, **mods)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("kv_len", [8, 1000, 1003])
def test_a_dense_bias_over_a_long_row(device, dtype, kv_len, dim):
    bias = torch.randn(2, 150, kv_len, device=device).to(dtype)
    tensors = random_qkv(device, 150, kv_len, dim, dtype=dtype)

    def mod(s, b, h, q, kv):
        return s + bias[b, q, kv]

    assert_accurate(torchext.flex_attention(*tensors, mod), *tensors, mod)


def test_a_wide_dense_bias_beside_a_tile_that_sees_nothing(device):
    bias = torch.randn(300, 2048, device=device).bfloat16()
    mods = {
        "score_mod": lambda s, b, h, q, kv: s + bias[q, kv],
        "mask_mod": lambda b, h, q, kv: q >= 128,
    }
    tensors = random_qkv(device, 300, 1003)
    assert_accurate(torchext.flex_attention(*tensors, **mods), *tensors, **mods)


def test_a_parameter_that_is_only_compared_needs_no_gradient(op_runs):
    gate = torch.nn.Parameter(torch.randn(40))

    def mod(b, h, q, kv):
        return gate[kv] > 0

    tensors = random_qkv("cpu", 40)
    out = compiled(lambda *t: torchext.flex_attention(*t, mask_mod=mod), "aot_eager")(*tensors)
    assert op_runs and not out.requires_grad
    assert_accurate(out, *tensors, mask_mod=mod)


@pytest.mark.only_on("sm90", *BLACKWELL)
def test_numbers_of_every_kind_take_turns(device):
    """Tracing takes shortcuts through programs that it has seen, whatever their numbers were."""
    tensors = random_qkv(device, 40)
    for number in (3, 0.5, 2, 2.5, -math.inf, True, 4, 2**40, 1.5):

        def mod(s, b, h, q, kv, x=number):
            return torch.where(kv * x > 50, s.abs() ** min(abs(x), 4), s + (q + 1) / (abs(x) + 1))

        assert_accurate(torchext.flex_attention(*tensors, mod), *tensors, mod)


def test_one_mask_beside_score_mods_with_other_numbers():
    """The mask's number follows the score_mod's, however many that has."""
    tensors = random_qkv("cpu", 40)

    def near(b, h, q, kv):
        return (q - kv).abs() < 9

    for mod in (None, lambda s, b, h, q, kv: s + kv % 3, lambda s, b, h, q, kv: s + kv // 2 % 5):
        out = torchext.flex_attention(*tensors, mod, mask_mod=near)
        assert_accurate(out, *tensors, mod, near)


def test_tracing_keeps_no_tensor_alive():
    table = torch.randn(8)
    alive = weakref.ref(table)
    torchext.flex_attention(*random_qkv("cpu", 8), lambda s, b, h, q, kv: s + alive()[kv])
    del table
    assert alive() is None


def test_threads_trace_at_once():
    tensors, together = random_qkv("cpu", 16), threading.Barrier(4)

    def attend(window):
        def mod(b, h, q, kv):
            near = (q - kv).abs()
            together.wait(60)
            return near < window

        return torchext.flex_attention(*tensors, mask_mod=mod)

    with ThreadPoolExecutor(4) as pool:
        for window, out in enumerate(pool.map(attend, range(1, 9)), 1):
            assert_accurate(out, *tensors, mask_mod=lambda b, h, q, kv, w=window: abs(q - kv) < w)


def test_the_gyms_hardware_tanh(device):
    gym = pytest.importorskip("attn_gym.mods")
    tensors = random_qkv(device, 200)
    out = torchext.flex_attention(*tensors, gym.generate_tanh_softcap(3, approx=True))
    assert_accurate(out, *tensors, gym.generate_tanh_softcap(3), tanh=True)


WINDOW = 10


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.only_on("sm90", *BLACKWELL)
def test_a_result_is_never_stale(device, backend, monkeypatch, op_runs):
    settings = types.SimpleNamespace(table=torch.randn(200, device=device), negate=False)
    temperature, shift = 1.0, 2

    def score_mod(s, b, h, q, kv):
        return (-s if settings.negate else s) / temperature + settings.table[kv]

    def mask_mod(b, h, q, kv):
        return (q - kv + shift).abs() < WINDOW

    attend = compiled(lambda *t: torchext.flex_attention(*t, score_mod, mask_mod=mask_mod), backend)
    tensors = random_qkv(device, 200)

    def check():
        assert_accurate(attend(*tensors), *tensors, score_mod, mask_mod)

    check()
    for step in range(10):  # more values than Dynamo would recompile for
        temperature, shift = 1.25 + step / 4, 3 + step
        check()
    monkeypatch.setitem(globals(), "WINDOW", 20)
    check()
    settings.table.neg_()
    check()
    settings.table = torch.randn(200, device=device)
    check()
    settings.negate = True
    check()
    assert len(op_runs) == 15


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.only_on("sm90", *BLACKWELL)
def test_a_block_mask_and_dynamic_lengths_under_compile(device, backend, op_runs):
    slopes = torch.tensor([0.1, 0.02], device=device)

    def alibi(s, b, h, q, kv):
        return s + slopes[h] * (kv - q)

    def attend(q, k, v, mask):
        return torchext.flex_attention(q, k, v, alibi, mask, scale=0.1, return_lse=True)

    attend = compiled(attend, backend, dynamic=True)
    for length, stance in ((300, "default"), (700, "fail_on_recompile")):
        tensors = random_qkv(device, length)
        mask = create_block_mask(causal, None, None, length, length, device)
        with torch.compiler.set_stance(stance):
            results = attend(*tensors, mask)
        assert_accurate(results, *tensors, alibi, causal, scale=0.1)
    assert len(op_runs) == 2


def test_an_unsupported_operation_under_compile_names_its_line():
    def attend(q):
        return torchext.flex_attention(q, q, q, lambda s, b, h, q, kv: torch.lgamma(s))

    with pytest.warns(UserWarning, match=r"`lgamma` is not supported.*test_flex_attention.py"):
        compiled(attend, "inductor")(random_qkv("cpu", 8)[0])


def test_a_mod_that_breaks_the_graph(op_runs):
    def mod(s, b, h, q, kv):
        torch._dynamo.graph_break()
        return s * 2

    tensors = random_qkv("cpu", 40)
    out = torch.compile(lambda *t: torchext.flex_attention(*t, mod), backend="ext")(*tensors)
    assert len(op_runs) == 1
    assert_accurate(out, *tensors, scale=2 / 8)


def test_a_tensor_is_no_block_mask():
    with pytest.raises(TypeError, match="block_mask must be a BlockMask, but is a Tensor"):
        torchext.flex_attention(*random_qkv("cpu", 8), block_mask=torch.ones(8, 8))


def test_return_forms_match_pytorchs(device):
    tensors = random_qkv(device, 40)
    out, lse = torchext.flex_attention(*tensors, return_lse=True)
    assert torch.equal(torchext.flex_attention(*tensors, kernel_options={"BLOCK_M": 64}), out)
    _, aux = torchext.flex_attention(*tensors, return_aux=AuxRequest(lse=True))
    assert torch.equal(aux.lse, lse) and aux.max_scores is None
    assert torchext.flex_attention(*tensors, return_aux=AuxRequest())[1].lse is None


@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.only_on("sm90", *BLACKWELL)
def test_autocast(device, backend, op_runs):
    tensors = random_qkv(device, 40, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        out = compiled(lambda *t: torchext.flex_attention(*t), backend)(*tensors)
    assert op_runs
    assert_accurate(out, *(tensor.bfloat16() for tensor in tensors))


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("query has 4 heads and key has 2; pass enable_gqa=True", {"enable_gqa": False}),
        ("cannot both be given", {"return_lse": True, "return_aux": AuxRequest()}),
        ("causal must be .* or 'bottom_right', but is 'top'", {"causal": "top"}),
        ("dropout_p must be between 0 and 1", {"dropout_p": 2.0}),
        (r"sinks must have shape \[4\], but has \[2\]", {"sinks": torch.zeros(2)}),
    ],
)
def test_bad_arguments(message, arguments):
    tensors = random_qkv("cpu", 8, heads=4, kv_heads=2)
    with pytest.raises(ValueError, match=message):
        torchext.flex_attention(*tensors, **{"enable_gqa": True} | arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"kv_lengths": [3]},
        {"sinks": 1.0},
        {"q_scale": 0.5},
        {"mask_mod": torch.ones(8, 8)},
        {"score_mod": "softcap"},
        {"scale": "1"},
        {"dropout_p": "0.1"},
        {"return_aux": True},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_an_argument_of_the_wrong_type_is_named(arguments):
    ((name, value),) = arguments.items()
    with pytest.raises(TypeError, match=f"{name} must be .*, but is a {type(value).__name__}"):
        torchext.flex_attention(*random_qkv("cpu", 8), **arguments)


@pytest.mark.parametrize("flag", [False, True])
def test_causal_may_be_a_bool(flag):
    tensors = random_qkv("cpu", 8, 12)
    out = torchext.flex_attention(*tensors, causal=flag)
    assert_accurate(out, *tensors, mask_mod=causal if flag else None)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_the_output_is_laid_out_as_pytorchs(order):
    q = torch.randn([(2, 3, 40, 16)[dim] for dim in order])
    q = q.permute([order.index(dim) for dim in range(4)])
    out, expected = torchext.flex_attention(q, q, q), torch_flex.flex_attention(q, q, q)
    torch.testing.assert_close(out, expected, check_stride=True)


@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.only_on("sm90", *BLACKWELL)
def test_a_length_first_output_can_be_viewed(device, backend):
    def attend(q):
        return torchext.flex_attention(q, q, q).permute(2, 0, 1, 3).view(-1, 192)

    q = torch.randn(40, 2, 3, 64).to(device, torch.bfloat16).permute(1, 2, 0, 3)
    out = compiled(attend, backend, dynamic=True)(q)
    assert_accurate(out.view(40, 2, 3, 64).permute(1, 2, 0, 3), q, q, q)


def test_dynamic_sizes_are_traced_once(monkeypatch):
    def counting(*args, **kwargs):
        traces.append(None)
        return swap_attention(*args, **kwargs)

    traces, swap_attention = [], our_backend.swap_attention
    monkeypatch.setattr(our_backend, "swap_attention", counting)
    compiled(lambda *t: torchext.flex_attention(*t), "ext", dynamic=True)(*random_qkv("cpu", 40))
    assert len(traces) == 1


def with_one_warning(reason, function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args, **kwargs)
    (message,) = [str(w.message) for w in caught if "torchext" in str(w.message)]
    assert reason in message
    return result


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_fp32_goes_to_pytorch(backend, op_runs):
    tensors = random_qkv("cuda", 128, dtype=torch.float32)
    attend = compiled(lambda *t: torchext.flex_attention(*t, return_lse=True), backend)
    out, lse = with_one_warning("not torch.float32. Using PyTorch's", attend, *tensors)
    assert not op_runs
    expected, aux = torch_flex.flex_attention(*tensors, return_aux=AuxRequest(lse=True))
    torch.testing.assert_close((out, lse), (expected, aux.lse), atol=1e-4, rtol=1e-4)


def test_a_large_dim_with_an_extra_keyword_goes_to_the_reference(kernel_device):
    tensors = random_qkv(kernel_device, 100, dim=576)
    out = with_one_warning("up to 512", torchext.flex_attention, *tensors, mask_mod=causal)
    assert_accurate(out, *tensors, mask_mod=causal)


@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.parametrize("trains", [False, True])
def test_an_unsupported_operation_takes_a_slower_route(backend, trains, op_runs):
    tensors, bias = [t.requires_grad_(trains) for t in random_qkv("cpu", 40)], torch.randn(40)

    def mod(s, b, h, q, kv):
        return torch.asinh(s) + bias[kv]

    attend = compiled(lambda *t: torchext.flex_attention(*t, mod, mask_mod=causal), backend)
    with pytest.warns(UserWarning, match="`asinh` is not supported.* Using the plain reference"):
        out = attend(*tensors)
    assert_accurate(out, *tensors, mod, causal, gradients=trains)
    assert not op_runs


def test_torch_func_takes_a_slower_route():
    q, k, v = random_qkv("cpu", 40, dtype=torch.float64)

    def loss(q):
        return torchext.flex_attention(q, k, v).square().sum()

    found = with_one_warning("torch.func", torch.func.grad(loss), q)
    torch.testing.assert_close(found, torch.autograd.grad(loss(q.requires_grad_()), q)[0])


def test_lengths_and_sinks_of_any_type():
    tensors, lengths, sinks = random_qkv("cpu", 40), torch.tensor([7, 33]), torch.tensor([1, 3])
    out = torchext.flex_attention(*tensors, kv_lengths=lengths.to(torch.uint8), sinks=sinks)
    assert_accurate(out, *tensors, mask_mod=lambda b, h, q, kv: kv < lengths[b], sinks=sinks)


def test_the_plain_definition_takes_every_option(kernel_device):
    q, k, v = trainable(random_qkv(kernel_device, 20, 30, dtype=torch.float32))
    sinks, lengths = (torch.tensor(x, device=kernel_device) for x in ([0.5, 3.0], [30, 7]))
    extras = {"sinks": sinks.requires_grad_(), "kv_lengths": lengths, "causal": "bottom_right"}
    out = with_one_warning("plain reference", torchext.flex_attention, q, k, v, **extras)

    def visible(b, h, q, kv):
        return kv <= q + lengths[b] - 20

    assert_accurate(out, q, k, v, mask_mod=visible, sinks=sinks, gradients=True)
