"""What only Blackwell's kernels do. The other tests reach them through the device fixtures."""

import pytest
import torch

import torchext
from tests.attention.accuracy import assert_accurate, causal, random_qkv
from tests.attention.planning import empty_call, planned
from tests.attention.test_fp8 import FP8, assert_close
from tests.gemm.integer import accuracy as integers
from tests.planning import B300
from tests.sim import probes, simulate
from tests.sim.driver import COMPLETIONS
from torchext.runtime.compiler import KernelSource
from torchext.runtime.params import Pointer

ops = torch.ops.ext
both = pytest.mark.parametrize("architecture", ["sm100", "sm103"])
every_completion = pytest.mark.parametrize("completion", COMPLETIONS)


def last_launch(simulation, name, *instructions):
    launch = simulation.launches[-1]
    assert launch.name == name and all(each in launch.ptx for each in instructions)
    assert ("tcgen05.mma" in launch.ptx) == name.endswith("sm100") != ("mma.sync" in launch.ptx)
    return launch


@both
@every_completion
@pytest.mark.parametrize(
    ("dtype", "dim"), [(torch.bfloat16, 128), (torch.float16, 64), (FP8, 64)], ids=str
)
@pytest.mark.one_in(3)
def test_attention(architecture, completion, dtype, dim):
    """Keys are walked last to first, so that the maxima grow and the sums are rescaled."""
    q, k, v = random_qkv("cpu", 600, 700, dim, batch=1, heads=2, kv_heads=1, dtype=torch.float32)
    q[..., 0], k[..., 0] = 8, torch.arange(700) // 128 * -6
    q, k, v = (each.to(dtype) for each in (q, k, v))
    with simulate(architecture, completion=completion, sms=2) as simulation:
        results = ops.flex_attn(q, k, v, causal=True)
    (assert_close if dtype == FP8 else assert_accurate)(results, q, k, v, mask_mod=causal)
    launch = last_launch(simulation, "ext_flex_attn_sm100", "tcgen05.st")
    assert ("tcgen05.ld.red" in launch.ptx) == (architecture == "sm103")


@both
@pytest.mark.parametrize("key", [0, 1, 2, 89, 96, 127])
def test_every_kind_of_exponential_keeps_nan_and_infinities(architecture, key):
    """On sm_100, keys 0, 1 and 89 take the polynomial."""
    q, k, v = random_qkv("cpu", 32, 128, 64, batch=1, heads=1)
    bias = torch.zeros(32, 128)
    bias[:4, key] = torch.tensor([torch.nan, -torch.inf, 1e30, -1e30])
    mod = lambda s, b, h, q, kv: s + bias[q, kv]  # noqa: E731
    with simulate(architecture):
        out, lse = torchext.flex_attention(q, k, v, mod, return_lse=True)
    assert out[0, 0, 0].isnan().all() and lse[0, 0, 0].isnan()
    assert torch.equal(out[0, 0, 2], v[0, 0, key])
    bias = bias[1:]
    assert_accurate((out[:, :, 1:], lse[:, :, 1:]), q[:, :, 1:], k, v, score_mod=mod)


def test_the_polynomials_error():
    code = """
        #include "sm100/exp2.cuh"
        struct Params { const float2* x; float2* out; };
        extern "C" __global__ void probe(Params p) {
          for (int i = threadIdx.x; i < 8192; i += 128)
            p.out[i] = ext::sm100::polynomial_exp2(p.x[i]);
        }"""
    x = torch.cat([torch.arange(-126.0, 128), torch.linspace(-125, 127, 16384 - 254)])
    with simulate("sm100"):
        found = probes.launch(
            KernelSource("probe", code, "sm_100a"), [Pointer(0), Pointer(1)], x, x.shape
        )
    errors = (found / x.double().exp2() - 1).abs()
    assert not errors[:254].any() and errors.max() < 3e-6


_SLOPES = torch.tensor([2.0, -3.0])
MONOTONE = {
    "softcap": lambda s, b, h, q, kv: 30 * torch.tanh(s / 30),
    "negated": lambda s, b, h, q, kv: 1 - s,
    "by head": lambda s, b, h, q, kv: s * _SLOPES[h] + h,
    "two terms": lambda s, b, h, q, kv: s.clamp(min=-5) - (-s).sigmoid(),
}
NOT_MONOTONE = {
    "position": lambda s, b, h, q, kv: s + kv / 8,
    "square": lambda s, b, h, q, kv: s * s,
    "magnitude": lambda s, b, h, q, kv: s.abs(),
    "opposed terms": lambda s, b, h, q, kv: s - s.tanh(),
    "reciprocal": lambda s, b, h, q, kv: 1 / s,
    "wrapped": lambda s, b, h, q, kv: s.to(torch.int8).float(),
}


@pytest.mark.parametrize("scale", [0.25, -0.25])
@pytest.mark.parametrize("name", [None, *MONOTONE])
@pytest.mark.one_in(3)
def test_load_reduce_gives_the_largest_new_score(name, scale):
    q, k, v = random_qkv("cpu", 40, 256, 64, batch=1, heads=2)
    mod = MONOTONE.get(name)
    with simulate("sm103") as simulation:
        request = torch.nn.attention.flex_attention.AuxRequest(max_scores=True)
        _, found = torchext.flex_attention(q, k, v, mod, scale=scale, return_aux=request)
    last_launch(simulation, "ext_flex_attn_sm100", "tcgen05.ld.red")
    scores = q.float() @ k.float().mT * scale
    scores = mod(scores, 0, torch.arange(2)[:, None, None], 0, 0) if mod else scores
    torch.testing.assert_close(found.max_scores, scores.amax(3), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", NOT_MONOTONE)
def test_load_reduce_is_not_used_where_it_would_mislead(name):
    assert (
        "kMonotone = false"
        in planned(empty_call(score_mod=NOT_MONOTONE[name]), B300).launches[0].source.code
    )


@both
def test_each_half_of_a_tile_obeys_its_own_blocks(architecture):
    """The mask is false everywhere, so only full blocks are seen."""
    q, k, v = random_qkv("cpu", 384, 384, batch=1, heads=1)
    indices = torch.tensor([[[[0, 0, 0], [1, 0, 0], [2, 0, 0]]]], dtype=torch.int32)
    ones = torch.ones(1, 1, 3, dtype=torch.int32)
    mask = torch.nn.attention.flex_attention.BlockMask.from_kv_blocks(
        ones, (indices + 2) % 3, ones, indices, mask_mod=lambda b, h, q, kv: kv < 0
    )
    with simulate(architecture):
        results = torchext.flex_attention(q, k, v, block_mask=mask, return_lse=True)
    assert_accurate(results, q, k, v, mask_mod=lambda b, h, q, kv: q // 128 == kv // 128)


@every_completion
@pytest.mark.parametrize(("m", "n"), [(257, 520), (129, 127), (3, 300), (33, 300)])
def test_int8(completion, m, n):
    a, b, *_ = layer = integers.random_layer("cpu", m, n, 1040)
    with simulate("sm100", completion=completion, sms=2) as simulation:
        found = ops.i8_dot(a, b), ops.i8_scaled_dot(*layer)
    assert torch.equal(found[0], a.int() @ b.int())
    integers.assert_scaled_is_accurate(found[1], *layer)
    last_launch(simulation, "ext_integer_gemm_sm100", "kind::i8")


@pytest.mark.parametrize(("architecture", "name"), [("sm100", "sm100"), ("sm103", "sm80")])
@pytest.mark.parametrize("dtype", [torch.int16, torch.int64], ids=str)
def test_wide_integers(architecture, name, dtype):
    a, b = (integers.random_integers("cpu", dtype, *shape) for shape in ((130, 200), (200, 136)))
    with simulate(architecture) as simulation:
        found = ops.int_dot(a, b)
    assert torch.equal(found, a @ b)
    last_launch(simulation, f"ext_integer_gemm_{name}")
