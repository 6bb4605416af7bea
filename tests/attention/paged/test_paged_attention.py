"""`torchext.paged_attention` against the dense definition, with NaN in every unused slot."""

import random
from unittest import mock

import pytest
import torch

import torchext
from tests import kernels
from tests.attention import catalogue
from tests.attention.accuracy import assert_accurate
from tests.attention.packing import offsets_of
from tests.attention.paged.pool import FP8, Paged
from tests.attention.test_compiled_kernels import FEW_VALUES
from tests.attention.test_flex_attention import BACKENDS, compiled
from tests.planning import A100, B200, H100, L4, meta, plan_with
from torchext.attention.paged import op
from torchext.attention.paged.args import PagedArgs
from torchext.runtime import driver

# Decoding, a speculative step, prefills with and without earlier keys, and empty sequences.
MIXED = [1, 5, 140, 0, 17, 16, 1, 2], [700, 37, 300, 9, 17, 16, 0, 1]
GQA = {"heads": 4, "kv_heads": 2}


def check(paged, causal=True, batch_invariant=False, **options):
    results = torchext.paged_attention(
        *paged, causal=causal, batch_invariant=batch_invariant, return_lse=True, **options
    )
    paged.assert_accurate(results, causal=causal, **options)


@pytest.mark.parametrize("page_size", [1, 7, 16, 24, 256])
def test_decoding(device, dtype, page_size, guard_bands):
    check(Paged(device, [1] * 5, [1500, 1, 0, 33, 256], page_size=page_size, dtype=dtype, **GQA))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("page_size", [1, 8, 16, 48, 256])
def test_a_mixed_batch(device, causal, page_size, guard_bands):
    check(Paged(device, *MIXED, page_size=page_size, spare=(2, 20), **GQA), causal=causal)


@pytest.mark.parametrize("dims", [(64, 64), (192, 128), (256, 256), (80, 48), (7, 33)], ids=str)
def test_head_dims(device, dims, guard_bands):
    check(Paged(device, *MIXED, dim=dims[0], v_dim=dims[1], heads=3, kv_heads=1))


@pytest.mark.parametrize("heads", [7, 16, 40])
def test_large_groups(device, heads):
    check(Paged(device, [1, 3], [600, 50], heads=heads, kv_heads=1))


@pytest.mark.parametrize("page_size", [4, 16, 128])
@pytest.mark.parametrize("window", [(0, 0), (37, 0), (150, 3)], ids=str)
def test_keys_before_a_window_have_no_effect(device, window, page_size):
    q_lengths, kv_lengths = [1, 3, 150, 30], [700, 300, 460, 31]
    paged = Paged(device, q_lengths, kv_lengths, page_size=page_size, heads=1)
    first_seen = (torch.tensor(kv_lengths) - torch.tensor(q_lengths) - window[0]).to(device)
    paged.poison(paged.kv_position < first_seen[paged.kv_sequence])
    columns = torch.arange(paged.table.shape[1], device=device)
    paged.table[columns < first_seen[:, None] // page_size] = 2**30
    check(paged, causal=False, window=window)


@pytest.mark.parametrize("with_mod", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 208])
def test_an_fp8_cache(device, dtype, dim, with_mod, guard_bands):
    """Scales that are powers of two leave a 16-bit problem, which holds it to that rule."""
    paged = Paged(device, *MIXED, fp8=True, dim=dim, dtype=dtype, **GQA)
    k_scale = torch.tensor([0.5, 2.0], device=device)
    options = {"score_mod": (lambda s, b, h, q, kv: s + (kv - q) / 99) if with_mod else None}
    results = torchext.paged_attention(
        *paged, k_scale=k_scale, v_scale=4, return_lse=True, **options
    )
    q, k, v = paged.tensors
    paged.tensors = [q, (k * k_scale[:, None]).to(dtype), v * 4]
    paged.assert_accurate(results, causal=True, **options)


@pytest.mark.parametrize("size", [2.0**-60, 2.0**40])
def test_queries_beyond_fp16s_range_over_an_fp8_cache(device, size):
    paged = Paged(device, [1, 3, 2], [200, 40, 70], fp8=True, dim=80, **GQA)
    paged.tensors[0] *= size
    paged.tensors[0][1] /= 2**20  # each row has its own scale
    check(paged, scale=0.1 / size)


def test_every_fp8_code_is_widened_exactly(device, dtype):
    v = torch.arange(256, dtype=torch.uint8, device=device).view(FP8).view(2, 1, 1, 128)
    q, table = torch.ones(2, 1, 128, dtype=dtype, device=device), offsets_of([1], device=device)
    out = torchext.paged_attention(q, torch.zeros_like(v), v, table[:, None], table * 0 + 1)
    torch.testing.assert_close(out, v[:, 0].to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("heads", [5, 32, 100])
def test_mla(device, heads, fp8, guard_bands):
    sizes = {"dim": 576, "v_dim": 512, "heads": heads, "kv_heads": 1, "page_size": 64}
    check(Paged(device, [1, 2, 18], [300, 40, 20], mla=True, fp8=fp8, **sizes), scale=0.05)


MLA = {"dim": 576, "v_dim": 512, "kv_heads": 1, "mla": True}


@pytest.mark.parametrize("page_size", [1, 24, 64])
def test_mla_decoding_in_splits(device, dtype, page_size, guard_bands):
    lengths = [1500, 1, 0, 64, 65]
    paged = Paged(device, [1] * 5, lengths, heads=16, page_size=page_size, dtype=dtype, **MLA)
    check(paged, scale=0.05, sinks=torch.randn(16).to(device))


def test_mla_with_mods(device):
    bias = torch.randn(700).to(device)
    check(
        Paged(device, [3, 40, 0, 4], [700, 90, 9, 2], heads=3, spare=(2, 5), **MLA),
        score_mod=lambda s, b, h, q, kv: s + bias[kv] * (h + b) + (kv - q) / 99,
        mask_mod=lambda b, h, q, kv: (kv + h) % 5 > 0,
    )


@pytest.mark.parametrize(
    "dims", [(512, 512), (320, 384), (576, 128), (300, 72), (576, 64)], ids=str
)
def test_other_wide_heads(device, dims, guard_bands):
    paged = Paged(device, [1, 20, 2], [900, 45, 900], dim=dims[0], v_dim=dims[1])
    check(paged, window=(600, 0))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes", [MLA | {"heads": 70}, {"heads": 20, "kv_heads": 1}], ids=["MLA", "GQA"]
)
def test_top_k(device, sizes, causal, guard_bands):
    paged = Paged(device, [1, 3], [900, 30], spare=(0, 1), **sizes)
    # Some lie beyond the length, or the diagonal.
    indices = torch.stack([torch.randperm(1000)[:300] for _ in range(5)]).to(device)
    indices[:, ::7] = indices[1] = -1
    chosen = (indices[:, :, None] == paged.kv_position).any(1) & paged.visible(causal)
    paged.poison(~chosen.any(0))
    mod = {"score_mod": lambda s, b, h, q, kv: s + (kv + h) % 3}
    results = torchext.paged_attention(
        *paged, indices=indices, causal=causal, return_lse=True, **mod
    )
    score_mod = paged.by_token(mod["score_mod"])
    assert_accurate(results, *paged.tensors, score_mod, visible=chosen, is_packed=True)


@catalogue.every_mod
def test_mods(device, kind, name):
    mods = catalogue.make(kind, name, device)
    paged = Paged(device, [3, 70], [catalogue.LENGTH, 150], heads=catalogue.HEADS, kv_heads=1)
    results = torchext.paged_attention(*paged, causal=False, return_lse=True, **mods)
    paged.assert_accurate(results, tanh=name in catalogue.USES_TANH, **mods)


def test_a_tree_mask_and_sinks(device):
    paged = Paged(device, [7, 7, 30], [500, 20, 30], **GQA)
    ancestors = ((torch.rand(30, 30) < 0.5) | torch.eye(30).bool()).to(device)
    prefix = torch.tensor([493, 13, 0], device=device)

    def tree(b, h, q, kv):
        return (kv < prefix[b]) | ancestors[(q - prefix[b]) % 30, (kv - prefix[b]) % 30]

    check(paged, mask_mod=tree, sinks=torch.randn(4).to(device))


@pytest.mark.parametrize("seed", range(12))
def test_random_batches(device, seed, guard_bands):
    draw = random.Random(seed)
    count = draw.randint(1, 9)
    q_lengths = draw.choices([0, 1, 1, 1, 2, 4, 16, 17, 129], k=count)
    kv_lengths = [n + draw.choice([0, 1, 15, 16, 127, 300, 1100]) for n in q_lengths]
    sizes = {"page_size": draw.choice([1, 3, 16, 64]), "fp8": seed % 3 == 0, "spare": (0, 1)}
    paged = Paged(device, q_lengths, kv_lengths, heads=draw.choice([1, 5]), kv_heads=1, **sizes)
    check(paged, window=(draw.choice([20, 200, 2**40]), None), batch_invariant=seed % 2 == 1)


def test_long_sums_with_a_mean(device):
    paged = Paged(device, [1], [20000], heads=1, dim=64, page_size=256)
    paged.tensors[2] += 3
    paged.caches[1][paged.pages, paged.rows] = paged.tensors[2]
    check(paged)


@pytest.mark.parametrize("dim", [128, 512])
def test_bad_entries_and_lengths_touch_no_other_memory(device, dim, guard_bands):
    paged = Paged(device, [1, 40, 1, 1], [64, 64, 64, 64], dim=dim, heads=1, page_size=32)
    q, k_cache, v_cache, table, _, offsets = paged
    table[:2, 0] = torch.tensor([-7, 2**30], device=device)
    lengths = torch.tensor([64, 64, 2**40, -3], device=device)
    out = torchext.paged_attention(q, k_cache, v_cache, table[:, :2].long(), lengths, offsets)
    for each in paged.tensors[1:]:
        each[(paged.kv_sequence < 2) & (paged.kv_position < 32)] = 0
    paged.assert_accurate(out, causal=True, mask_mod=lambda b, h, q, kv: b < 3)


@pytest.mark.parametrize(
    "sizes", [{"dim": 64}, {"dim": 64, "fp8": True}, MLA], ids=["bf16", "FP8", "MLA"]
)
def test_batch_invariance(kernel_device, sizes):
    q_lengths, kv_lengths = [1, 3, 9, 40, 1], [2500, 1300, 1100, 200, 7]
    paged = Paged(kernel_device, q_lengths, kv_lengths, **sizes | {"kv_heads": 1})
    q, *caches, table, lengths, _ = paged
    options = {"batch_invariant": True, "return_lse": True}
    together = torchext.paged_attention(*paged, **options)
    paged.assert_accurate(together, causal=True)
    for index, count in enumerate(q_lengths):
        own, rows = paged.q_sequence == index, slice(index, index + 1)
        offsets = None if count == 1 else offsets_of([count], device=kernel_device)
        alone = torchext.paged_attention(
            q[own], *caches, table[rows], lengths[rows], offsets, **options
        )
        assert all(torch.equal(a, b[own]) for a, b in zip(alone, together, strict=True))


def test_any_pool_strides(device):
    paged = Paged(device, [1, 30], [100, 60], **GQA)
    q, k_cache, v_cache, *rest = paged
    interleaved = torch.stack([k_cache, v_cache], 1).unbind(1)
    head_major = [each.transpose(1, 2).contiguous().transpose(1, 2) for each in (k_cache, v_cache)]
    by_dim = [each.transpose(1, 3).contiguous().transpose(1, 3) for each in (k_cache, v_cache)]
    for caches in (interleaved, head_major, by_dim):
        out = torch.empty(31, 128, 4, dtype=q.dtype, device=device).mT
        assert torchext.paged_attention(q, *caches, *rest, out=out) is out
        paged.assert_accurate(out, causal=True)


@pytest.mark.only_on("sm80", "sm90")
def test_a_pool_beyond_32_bits(kernel_device):
    paged = Paged(kernel_device, [1, 20], [16, 32], heads=1, dim=64)
    q, k_cache, v_cache, *rest = paged
    pool = k_cache.new_empty(len(k_cache), 2**29 + 2048)[:, :2048].unflatten(1, (2, 16, 1, 64))
    pool.copy_(torch.stack([k_cache, v_cache], 1))
    paged.assert_accurate(torchext.paged_attention(q, *pool.unbind(1), *rest), causal=True)


@pytest.mark.parametrize("empty", ["tokens", "sequences", "width", "pool"])
def test_nothing_to_attend_to(device, empty):
    q, k, v, table, lengths, offsets = Paged(device, [2], [5], dim=64)
    arguments = {
        "tokens": (q[:0], k, v, table, lengths, offsets),
        "sequences": (q, k, v, table[:0], lengths[:0], offsets[:1]),
        "width": (q, k, v, table[:, :0], lengths, offsets),
        "pool": (q, k[:0], v[:0], table, lengths * 0, offsets),
    }[empty]
    out, lse = torchext.paged_attention(*arguments, return_lse=True)
    assert out.shape == arguments[0].shape and not out.any() and lse.isneginf().all()


def test_new_lengths_and_mixes_plan_nothing(kernel_device):
    check(Paged(kernel_device, [30, 1, 1], [90, 50, 20]))
    with mock.patch.object(driver, "make_ready", side_effect=AssertionError):
        check(Paged(kernel_device, [1, 1, 4, 200, 2], [900, 3, 70, 200, 40]))


@pytest.mark.only_on("gpu")
def test_a_graph_replays_with_another_mix():
    first, second = Paged("cuda", [1, 99], [400, 208]), Paged("cuda", [96, 4], [400, 208])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = torchext.paged_attention(*first)
    for captured, new in zip(first, second, strict=True):
        captured.copy_(new)
    graph.replay()
    second.assert_accurate(out, causal=True)


def planned(gpu, dims=(128, 128), cache_type=torch.bfloat16, pages=99, width=50, **options):
    k, v = (meta(cache_type, pages, 16, 2, dim) for dim in dims)
    lengths, offsets = meta(torch.int32, 8), meta(torch.int32, 9)
    q, table = meta(torch.bfloat16, 300, 8, dims[0]), meta(torch.int32, 8, width)
    args = PagedArgs(q, k, v, table, lengths, offsets, **options)
    return plan_with(op.RUNNERS[PagedArgs, dims[0] == 576, "lse"], args, gpu)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_the_workspace_ignores_the_pool_and_the_tables_width(batch_invariant):
    small, large = (
        [b.meta for b in planned(H100, pages=n, width=n, batch_invariant=batch_invariant).buffers]
        for n in (10, 10**6)
    )
    assert small == large


@pytest.mark.parametrize("gpu", [H100, B200, A100, L4], ids=lambda g: g.name)
@pytest.mark.parametrize("cache_type", [torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize(
    "dims", [(64, 64), (128, 128), (256, 256), (576, 512), (512, 512)], ids=str
)
def test_the_kernels_fit(gpu, cache_type, dims):
    for launch in planned(gpu, dims, cache_type, window_left=9).launches:
        spilled = kernels.spilled_bytes(launch.source)
        assert spilled <= (FEW_VALUES if launch.source.name.endswith("_sm80") else 0)
        assert launch.grid.shared_bytes <= gpu.shared_bytes


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiling_a_step(backend):
    slopes = torch.rand(2)
    options = {"score_mod": lambda s, b, h, q, kv: s + slopes[h] * (kv - q)}

    def step(k, v, slots, q, k_cache, v_cache, *rest):
        torchext.append_kv(k_cache, v_cache, k, v, slots)
        return torchext.paged_attention(q, k_cache, v_cache, *rest, **options)

    step = compiled(step, backend)
    for lengths in ([40, 70], [3, 100, 20]):
        paged = Paged("cpu", [2] * len(lengths), lengths, dim=16)
        paged.poison(paged.kv_position >= 0)
        out = step(*paged.tensors[1:], paged.pages * 16 + paged.rows, *paged)
        paged.assert_accurate(out, causal=True, **options)


def test_opcheck():
    q, k, v, *rest = Paged("cpu", [2, 3], [20, 9], dim=8, dtype=torch.float32)
    k, v = k.nan_to_num(), v.nan_to_num()
    torch.library.opcheck(torch.ops.ext.paged_attn, (q, k, v, *rest))
    torch.library.opcheck(torch.ops.ext.append_kv, (k, v, q, q, torch.arange(5)))


def test_a_gradient_is_refused():
    q, *rest = Paged("cpu", [1], [5], dim=8)
    out = torchext.paged_attention(q.requires_grad_(), *rest)
    with pytest.raises(NotImplementedError, match="no gradients; train with varlen_attention"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"dtype": torch.float32}, "not torch.float32"),
        ({"dim": 640}, "not 640 and 640"),
        ({"dim": 72, "fp8": True}, "multiples of 16, but are 72"),
    ],
)
def test_what_no_kernel_covers(kernel_device, sizes, message):
    with pytest.raises(NotImplementedError, match=message):
        torchext.paged_attention(*Paged(kernel_device, [1], [5], **sizes))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(1, 3, 4, 8)}, ValueError, r"q must be \[tokens, heads, dim\]"),
        ({"q": torch.zeros(3, 3, 8)}, ValueError, "3 heads must be a multiple of the cache's 2"),
        ({"k_cache": torch.zeros(5, 4, 2, 9)}, ValueError, "dim = 8"),
        ({"v_cache": torch.zeros(5, 8, 2, 8)}, ValueError, "page_size = 4"),
        ({"v_cache": torch.zeros(5, 4, 2, 8).half()}, TypeError, "v must be torch.float32"),
        ({"page_table": torch.zeros(3, 2)}, TypeError, "page_table must be torch.int32 or"),
        ({"page_table": torch.zeros(2, 2).int()}, ValueError, "sequences = 3"),
        ({"kv_lengths": [1, 1, 1]}, TypeError, "kv_lengths must be a tensor"),
        ({"cu_seqlens_q": torch.arange(3)}, ValueError, "offsets = 4"),
        ({"indices": torch.zeros(2, 5).int()}, ValueError, "tokens = 3, top_k"),
        ({"k_scale": 2.0}, ValueError, "k_scale is for a cache of torch.float8_e4m3fn"),
        ({"sinks": torch.zeros(2)}, ValueError, r"sinks must have shape \[4\]"),
        ({"out": torch.zeros(3, 4, 9)}, ValueError, r"out must be .* \[3, 4, 8\]"),
        ({"score_mod": lambda s, *at: torch.lgamma(s)}, NotImplementedError, "lgamma"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict.fromkeys(("k_cache", "v_cache"), torch.zeros(5, 4, 2, 8))
    arguments |= {"q": torch.zeros(3, 4, 8), "page_table": torch.zeros(3, 2).int()}
    with pytest.raises(error, match=message):
        torchext.paged_attention(**arguments | {"kv_lengths": torch.ones(3).int()} | change)
