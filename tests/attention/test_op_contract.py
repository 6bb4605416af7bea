"""What the op promises beyond its numbers: errors, tracing, streams, graphs and memory."""

import contextlib
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask

import torchext
from tests.attention import catalogue
from tests.attention.accuracy import (
    assert_accurate,
    causal,
    deterministic,
    poison_free_memory,
    random_qkv,
    trainable,
)
from tests.attention.planning import block_lists, traced_call
from tests.planning import H100
from torchext.attention import limits
from torchext.runtime import driver
from torchext.runtime.device import BLACKWELL, Gpu

flex_attn = torch.ops.ext.flex_attn


def full_call(device):
    mods = catalogue.make("score", "alibi", device) | catalogue.make("mask", "window", device)
    mask = create_block_mask(mods["mask_mod"], None, None, 320, 320, device)
    blocks = (mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)
    q, k, v = random_qkv(device, 320, heads=4, kv_heads=2)
    return traced_call(q, k, v, scale=0.1, **block_lists(*blocks), **mods)


@pytest.mark.only_on("reference", "sm90", *BLACKWELL)
def test_opcheck(device):
    torch.library.opcheck(flex_attn, random_qkv(device, 70, 90, 32, 48), {"causal": True})
    call = full_call(device)
    torch.library.opcheck(flex_attn, tuple(call))
    sinks = torch.randn(4, device=device)
    trainable([call.q, call.k, call.v, sinks])
    with deterministic():  # opcheck compares two runs
        torch.library.opcheck(torch.ops.ext.flex_attn_with_max, tuple(call.replace(sinks=sinks)))


def test_opcheck_on_the_backward(device):
    q, k, v = random_qkv(device, 70, 90, 64, 40)
    out, lse = flex_attn(q, k[:1], v)
    torch.library.opcheck(torch.ops.ext.flex_attn_backward, (out, lse, out, lse, [], q, k[:1], v))
    with pytest.raises(
        ValueError, match=r"d_out must be .* \[2, 2, 70, 40\], but is .* \[2, 2, 70, 64\]"
    ):
        torch.ops.ext.flex_attn_backward(q, None, out, lse, [], q, k, v)
    with pytest.raises(ValueError, match=r"floating-point captures, \[\], in order, but is \[0\]"):
        torch.ops.ext.flex_attn_backward(out, None, out, lse, [0], q, k, v)


BAD_CALLS = {
    r"q must be \[batch, heads, length, dim\], but is \[4, 320, 64\]": lambda c: {"q": c.q[0]},
    "one floating-point type, but have torch.bfloat16, torch.float16": lambda c: {"k": c.k.half()},
    "one floating-point type": lambda c: {"q": c.q.int(), "k": c.k.int(), "v": c.v.int()},
    "k has batch 2; it must be q's, 1, or 1": lambda c: {"q": c.q[:1]},
    "same heads and length": lambda c: {"v": c.v[:, :, 1:]},
    "same dim, above 0, but have 64 and 32": lambda c: {"k": c.k[..., :32]},
    "3 heads must be a multiple of k's 2": lambda c: {"q": c.q[:, :3]},
    r"reads captures\[0\], but 0 were given": lambda c: {"captures": None},
    r"reads ints\[0\], but 0 were given": lambda c: {"ints": None},
    r"as f32 with 1 indices, but it is torch.int64": lambda c: {"captures": [c.captures[0].long()]},
    r"shape \[0\], so it cannot be indexed": lambda c: {"captures": [c.captures[0][:0]]},
    "is torch.complex64; accepted are": lambda c: {"captures": [c.captures[0].cfloat()]},
    "kv_indices must be torch.int32": lambda c: {"kv_indices": c.kv_indices.long()},
    "320 queries in blocks of 64 need": lambda c: {"q_block": 64},
    "block sizes must be positive": lambda c: {"kv_block": 0},
    "give the first two of": lambda c: {"kv_indices": None},
    "so it needs causal=True": lambda c: {"bottom_right": True},
    "dropout_p needs a seed": lambda c: {"dropout_p": 0.5},
    r"kv_lengths must have shape \[2\], but has \[4\]": lambda c: {"kv_lengths": c.captures[0]},
    "kv_lengths must be torch.int32 or torch.int64": lambda c: {"kv_lengths": c.captures[0][:2]},
    "q_scale is for torch.float8_e4m3fn inputs": lambda c: {"q_scale": c.captures[0]},
    "v is on meta": lambda c: {"v": c.v.to("meta")},
}


@pytest.mark.parametrize("message", BAD_CALLS)
@pytest.mark.only_on("reference", "sm90", *BLACKWELL)
def test_bad_input_raises_before_any_work(device, message, op_runs):
    call = full_call(device)
    with pytest.raises((ValueError, TypeError), match=message):
        flex_attn(*call.replace(**BAD_CALLS[message](call)))
    assert not op_runs


def test_what_the_kernels_lack_raises(kernel_device):
    with pytest.raises(NotImplementedError, match=r"dims up to 512, not 64 .* and 520"):
        flex_attn(*random_qkv(kernel_device, 8, v_dim=520))
    with pytest.raises(NotImplementedError, match=r"not torch\.float32"):
        flex_attn(*random_qkv(kernel_device, 8, dtype=torch.float32))


@pytest.mark.only_on("gpu")
def test_tensors_on_two_devices_raise():
    q, k, v = random_qkv("cuda", 8)
    with pytest.raises(ValueError, match="k is on cpu, but must be with q on cuda"):
        flex_attn(q, k.cpu(), v)


def test_the_released_schema_still_holds():
    released = (
        "ext::flex_attn(Tensor q, Tensor k, Tensor v, float? scale=None, bool causal=False, "
        'str score_program="", str mask_program="", Tensor[]? captures=None, SymInt[]? ints=None, '
        "float[]? floats=None, Tensor? kv_num_blocks=None, Tensor? kv_indices=None, "
        "Tensor? full_kv_num_blocks=None, Tensor? full_kv_indices=None, SymInt q_block=128, "
        "SymInt kv_block=128) -> (Tensor out, Tensor lse)"
    )
    assert flex_attn.default._schema.is_backward_compatible_with(torch._C.parse_schema(released))


def test_other_gpus_are_named():
    assert "up to 256 in torch.float8" in limits.limitation(H100, torch.float8_e4m3fn, 272, 64)
    assert "T4 is sm_75" in limits.limitation(Gpu("T4", (7, 5), 40), torch.bfloat16, 64, 64)
    reason = limits.limitation(Gpu("A100", (8, 0), 108), torch.float8_e4m3fn, 64, 64)
    assert "A100 runs those for sm80" in reason


def test_a_second_order_gradient_raises(device):
    q, k, v = random_qkv(device, 8)
    out, _ = flex_attn(q, k.requires_grad_(), v)
    (d_k,) = torch.autograd.grad(out.sum(), k, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second-order gradients"):
        d_k.sum().backward()


def test_forward_mode_raises(device):
    q, k, v = random_qkv(device, 8)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        torchext.flex_attention(torch.autograd.forward_ad.make_dual(q, q), k, v)


def test_modes_and_the_profiler_see_the_op(device):
    tensors = random_qkv(device, 8)
    graph = make_fx(lambda *t: torchext.flex_attention(*t))(*tensors).graph
    assert graph.find_nodes(op="call_function", target=flex_attn.default)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torchext.flex_attention(*tensors)
    assert "ext::flex_attn" in [event.name for event in profile.events()]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.only_on("reference", "sm90", *BLACKWELL)
def test_export_with_a_dynamic_length(device, strict, tmp_path):
    call = full_call(device)
    programs, ints = (call.score_program, call.mask_program), call.ints

    class Model(torch.nn.Module):
        def forward(self, q, k, v, slopes):
            return flex_attn(q, k, v, None, False, *programs, [slopes], ints)[0]

    length = {2: torch.export.Dim("length", min=2, max=4096)}
    inputs = (call.q, call.k, call.v, *call.captures)
    shapes = (length, length, length, None)
    exported = torch.export.export(Model(), inputs, dynamic_shapes=shapes, strict=strict)
    torch.export.save(exported, tmp_path / "model.pt2")
    longer = (*random_qkv(device, 500, heads=4, kv_heads=2), *call.captures)
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    assert torch.equal(loaded(*longer), Model()(*longer))


@pytest.mark.only_on("gpu")
def test_cuda_graph_replays_with_new_data():
    q, k, v = random_qkv("cuda", 1000, batch=8, heads=4)
    mods = catalogue.make("score", "alibi", "cuda") | {"mask_mod": causal}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # also the first call of this problem
        out = torchext.flex_attention(q, k, v, **mods)
    for _ in range(3):
        q.normal_()
        graph.replay()
        assert torch.equal(out, torchext.flex_attention(q, k, v, **mods))


@pytest.mark.only_on("gpu")
def test_threads_on_their_own_streams():
    problems = [random_qkv("cuda", 1000 + 50 * i, batch=8, heads=8) for i in range(4)]
    expected = [flex_attn(*problem, causal=True)[0] for problem in problems]
    torch.cuda.synchronize()

    def repeat(problem):
        with torch.cuda.stream(torch.cuda.Stream()):
            outputs = [flex_attn(*problem, causal=True)[0] for _ in range(30)]
            torch.cuda.current_stream().synchronize()
        return outputs

    with ThreadPoolExecutor(4) as pool:
        for outputs, right in zip(pool.map(repeat, problems), expected, strict=True):
            assert all(torch.equal(out, right) for out in outputs)


@pytest.mark.only_on("gpu")
def test_threads_on_the_per_thread_default_stream():
    """Its handle is the same in both threads."""
    q, k, v = random_qkv("cuda", 128, 32768, batch=1, heads=140)
    expected, together = flex_attn(q, k, v), threading.Barrier(2)
    torch.cuda.synchronize()
    poison_free_memory("cuda")

    def repeat(_):
        with torch.cuda.stream(torch.cuda.ExternalStream(2)):
            together.wait()
            results = [flex_attn(q, k, v) for _ in range(20)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(2) as pool:
        for results in list(pool.map(repeat, range(2))):
            torch.testing.assert_close(results, [expected] * 20, atol=0, rtol=0)


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("by_stream", [False, True])
def test_a_call_in_a_green_context_follows_the_work_before_it(by_stream):
    q, k, v = random_qkv("cuda", 1000, heads=8)
    expected, late = flex_attn(q, k, v)[0], torch.zeros_like(v)
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    torch.cuda.synchronize()
    with contextlib.ExitStack() as stack:
        if by_stream:
            stack.enter_context(torch.cuda.stream(green.Stream()))
        else:
            green.set_context()
            stack.callback(green.pop_context)
        torch.cuda._sleep(2 * 10**8)
        assert torch.equal(flex_attn(q, k, late.copy_(v))[0], expected)


@pytest.mark.only_on("gpu")
def test_a_call_never_waits_for_the_device():
    call = full_call("cuda")
    flex_attn(*call)
    torch.cuda._sleep(2 * 10**9)
    flex_attn(*call)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.only_on("gpu")
@pytest.mark.parametrize("v_dim", [3, 40, 128])
def test_nothing_is_written_around_the_results(v_dim, monkeypatch):
    q, k, v = (t.contiguous() for t in random_qkv("cuda", 130, v_dim=v_dim))
    band, buffers = 2**16, []

    def guarded(shape, strides, dtype, device):
        size = math.prod(shape)
        buffers.append(torch.full((size + 2 * band,), -7, dtype=dtype, device=device))
        return buffers[-1][band:-band].view(shape)

    monkeypatch.setattr(driver, "empty", guarded)
    assert_accurate(flex_attn(q, k, v), q, k, v)
    assert len(buffers) == 2
    assert all((b[:band] == -7).all() and (b[-band:] == -7).all() for b in buffers)


@pytest.mark.only_on("gpu")
def test_length_131072_needs_only_its_outputs():
    q, k, v = random_qkv("cuda", 131072, batch=1, heads=2, dim=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = flex_attn(q, k, v, causal=True)
    assert torch.cuda.max_memory_allocated() - before == out.nbytes + lse.nbytes
    first = 131072 - 130
    last_rows = (out[:, :, first:], lse[:, :, first:])
    assert_accurate(last_rows, q[:, :, first:], k, v, mask_mod=lambda b, h, i, j: i + first >= j)


@pytest.mark.only_on("gpu")
def test_more_than_2_to_the_31_elements():
    q, k, v = random_qkv("cuda", 128, batch=1, heads=1, dim=128)
    out, _ = flex_attn(q.expand(2**17 + 1, -1, -1, -1), k, v)
    assert out.numel() > 2**31
    assert_accurate(out[-1:], q, k, v)
