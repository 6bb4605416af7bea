"""The kernels that test_mutants.py breaks, the calls that expose them, and the harmless mutants."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import torch

import torchext
from tests.attention.accuracy import deterministic, random_qkv
from tests.attention.paged.pool import Paged
from tests.attention.planning import block_lists, traced_call
from tests.gemm.grouped import accuracy as mx
from tests.gemm.grouped.token_rounding import in_fp8_blocks, rounded_tokens
from tests.gemm.integer.accuracy import random_integers, random_layer
from tests.moe.eager import random_operands
from torchext.gemm.kernels import mx_sm90
from torchext.moe.args import SILU
from torchext.quant.standard import quantize_weight

ops = torch.ops.ext


def _call(q_len, kv_len, dim=64, heads=1, dtype=None, length=None, **options):
    tensors = random_qkv("cpu", q_len, kv_len, dim, batch=1, heads=heads, kv_heads=1, dtype=dtype)
    call = traced_call(*tensors, **options)
    if length is None:
        return call
    call.k[:, :, length:] = call.v[:, :, length:] = torch.nan
    return call.replace(kv_lengths=torch.tensor([length]))


def _forward(*calls):
    return [functools.partial(ops.flex_attn, *call) for call in calls]


def _backward(*calls):
    def differentiate(call):
        out, lse = ops.flex_attn(*call)
        return functools.partial(
            ops.flex_attn_backward, torch.randn_like(out), None, out, lse, [], *call
        )

    return list(map(differentiate, calls))


def _rising(call):
    """Keys are walked last to first, so that each block then forces a rescale."""
    call.q[..., 0], call.k[..., 0] = 8, torch.arange(call.k.shape[2]) * -0.2
    return call


# A pipeline is only stressed by many short tiles, or else by one long one.


def forward_with_double_buffered_p():
    def before(end):
        return lambda b, h, q, kv: (kv < end) & (kv != 200)

    long, short = (
        _call(64, 1300, 128, mask_mod=before(1290)),
        _call(1300, 300, 128, mask_mod=before(9)),
    )
    spiked = _call(64, 1300, 128, mask_mod=before(1290))
    spiked.q[..., 0], spiked.k[:, :, 1100, 0] = 8, 30  # in a step that writes the other P
    return _forward(_rising(long), spiked, short)


def forward_with_tables():
    def call(q_len, kv_len, last):
        bias, ids, ends = torch.randn(kv_len), torch.arange(kv_len), torch.full((q_len,), last)
        ids[[5, 200]] = 10**6
        mods = {
            "score_mod": lambda s, b, h, q, kv: s + bias[kv],
            "mask_mod": lambda b, h, q, kv: ids[kv] <= ends[q],
        }
        return _call(q_len, kv_len, length=kv_len - 20, **mods)

    return _forward(call(64, 1500, 1500), call(1300, 300, 9), call(800, 890, 1500))


def forward_in_fp8():
    """Values this wide stay in FP8."""
    long, short = (
        _call(*lengths, 256, dtype=torch.float8_e4m3fn) for lengths in ((64, 1300), (1300, 100))
    )
    return _forward(long, short)


def forward_with_a_sparse_mask():
    """Only one warp of a tile sees a visible score, or a hidden one."""
    ends = torch.full((64,), 200)
    return _forward(_call(64, 400, mask_mod=lambda b, h, q, kv: (kv < ends[q]) | (kv == 370)))


def forward_in_odd_blocks():
    """Every block is in a list, and some are in both, which makes them full."""
    indices = torch.arange(160, dtype=torch.int32).view(1, 1, 1, 160)
    counts = torch.tensor([[[160]]], dtype=torch.int32)
    lists = counts, indices.flip(3), counts - 96, (indices + 96) % 160
    blocks = block_lists(*lists, q_block=64, kv_block=4)
    return _forward(_call(64, 640, mask_mod=lambda b, h, q, kv: kv < 300, **blocks))


def packed_forward():
    """The schedule's threads take these sequences in two rounds, and the first 201 in one."""
    lengths = torch.zeros(1100, dtype=torch.int64)
    lengths[[1, 40, 200, 900, 1030, 1060, 1090]] = torch.tensor([3, 140, 9, 30, 1, 70, 20])
    offsets = lengths.cumsum(0), lengths[:201].cumsum(0)
    return _forward(*(_call(int(each[-1]), int(each[-1]), cu_seqlens_q=each) for each in offsets))


def _paged(q_lengths, kv_lengths, **sizes):
    call = Paged("cpu", q_lengths, kv_lengths, heads=2, kv_heads=1, **sizes)
    return [lambda: ops.paged_attn(*call)[:1]]


def paged_decoding():
    """Its schedule has tiles in its first warps, and in its second round."""
    lengths = [0] * 1100
    lengths[0] = lengths[40] = lengths[1030] = lengths[1060] = 1
    mixed = _paged(lengths, [2100, *(90 * n for n in lengths[1:])], dim=64)
    return mixed + _paged([1] * 40, [600] + [9] * 39, dim=64)


def paged_decoding_in_many_splits():
    """It has more rows than splits, so a CTA combines two rows."""
    call = Paged("cpu", [1], [8300], heads=16, kv_heads=1, dim=64)
    return [lambda: ops.paged_attn(*call, batch_invariant=True)[:1]]


def paged_decoding_in_pairs():
    return _paged([1, 2], [500, 100], dim=576, v_dim=512, mla=True)


def wide_paged():
    """One call has long tiles, and the other many short ones."""
    sizes = {"dim": 320, "v_dim": 128, "mla": True}
    return _paged([1, 2], [700, 100], **sizes) + _paged([1] * 9, [30] * 9, **sizes)


def wide_forward():
    calls = _call(64, 600, 264, length=590), _call(600, 64, 264, length=50)
    return _forward(_rising(calls[0]), calls[1])


def wide_backward():
    lengths = (450, 60), (60, 450)
    return _backward(*(_call(q, kv, 264, length=kv - 20) for q, kv in lengths))


def paged_prefill_in_fp8():
    return _paged([130], [400], dim=64, fp8=True)


def decoding():
    return _forward(_call(2, 1500, heads=8))


def backward():
    def call(q_len, kv_len):
        bias = torch.randn(q_len)
        return _call(
            q_len, kv_len, 64, length=kv_len - 20, score_mod=lambda s, b, h, q, kv: s + bias[q]
        )

    return _backward(call(450, 100), call(64, 1300))


def backward_with_huge_scores():
    """Only one warp of a tile has such a row. In the second call it is a sink's, with no keys."""

    def call(length, sink):
        fills, bias = torch.zeros(500), torch.randn(200)
        fills[[5, 200, 390]] = -2e4
        call = _call(
            500, 200, length=length, score_mod=lambda s, b, h, q, kv: s + fills[q] + bias[kv]
        )
        return call.replace(sinks=torch.tensor([sink]))

    return _backward(call(190, -torch.inf), call(0, 2e4))


def backward_in_pairs():
    return _backward(_call(700, 100, 128))


def _deterministic(runs):
    def in_order(run):
        with deterministic():
            return run()

    return [functools.partial(in_order, run) for run in runs]


def backward_of_queries():
    return _deterministic(_backward(_call(100, 700, length=690), _call(1300, 64, length=50)))


def backward_of_keys():
    return _deterministic(backward())


def _listed(op, *calls):
    return [functools.partial(lambda *args: [op(*args)], *call) for call in calls]


def scaled_with_multicast():
    return _listed(ops.i8_scaled_dot, random_layer("cpu", 256, 1024, 1536))


def split_k():
    return _listed(ops.i8_dot, random_layer("cpu", 16, 64, 8192)[:2])


def gemm_of_limbs():
    """Only one warp that splits them sees a value that needs the higher limbs."""

    def operands(large):
        a, b = (random_integers("cpu", torch.int8, 64, 1536).int() for _ in range(2))
        a[0, 600] = b[0, 600] = large
        return a, b.T

    return _listed(ops.int_dot, operands(30000), operands(3000000))


def sorting_choices():
    x, ids = torch.randn(1100, 8).bfloat16(), torch.randint(-1, 200, (1100, 2))
    return [functools.partial(ops.moe_dispatch, x, ids, 199)]


def quantizing():
    return [functools.partial(ops.i8_quantize, torch.randn(3, 2048) * torch.arange(2048))]


def _in_one_width(*args):
    """Each width of a tile has a copy of the same loop. One is enough, and is soon compiled."""
    make_tile = mx_sm90.make_tile

    def narrowed(problem, *, align_n, **options):
        return make_tile(problem, **options | {"tokens": 2 * align_n, "align_n": 2 * align_n})

    with mock.patch.object(mx_sm90, "make_tile", narrowed):
        return ops.ragged_matmul(*args)


def _ragged(sizes, x_kind, w_kind, fast=False):
    """One call has long tiles, and the other many short ones. Some warps have no columns."""
    shapes = (sizes, 8, 2304), (3 * sizes, 264, 32)
    layers = (mx.random_layer("cpu", *shape, x_kind, w_kind, bias=True) for shape in shapes)
    return _listed(_in_one_width, *((*each.arguments(), None, fast) for each in layers))


def ragged_with_few_tokens():
    return _ragged([3, 5, 9, 1, 2, 2], torch.bfloat16, "mxfp4")


def ragged_with_reordering():
    return _ragged([9, 12, 16], torch.bfloat16, "mxfp4")


def ragged_requantized():
    return _ragged([30, 32, 20], "mxfp8", "mxfp8", fast=True)


def _quantized(sizes, n, k):
    """The input gradient's form, which quantises rows and columns. Warps see unlike magnitudes."""
    a = torch.randn(sum(sizes), k) * 2 ** torch.linspace(0, 5, k)
    b = torch.randn(len(sizes), k, n) * 2 ** torch.linspace(0, 5, k)[:, None]
    return a.bfloat16(), b.bfloat16(), mx.offsets(sizes), True


def quantizing_rowwise():
    return _listed(ops.mx_quantized_product, _quantized([96], 32, 1280))


def rowwise_gemm():
    calls = _quantized([200, 62], 32, 1280), _quantized([400, 9, 70], 288, 32)
    return _listed(ops.mx_quantized_product, *calls, _quantized([200, 62], 256, 384))


def ragged_in_bf16():
    """Hopper has a loop for each of three widths."""
    layer = mx.random_layer("cpu", [70, 9, 70], 72, 320, torch.bfloat16, torch.bfloat16, bias=True)
    return [*_ragged([70, 9, 70], torch.bfloat16, torch.bfloat16), lambda: [layer.run()]]


def _splitting_k(w_kind, columns):
    layer = mx.random_layer("cpu", [9, 3], columns, 4128, torch.bfloat16, w_kind, bias=True)
    return _listed(_in_one_width, layer.arguments())


def ragged_splitting_k():
    return _splitting_k("mxfp4", columns=40)


def bf16_splitting_k():
    """A whole tile and a narrow one."""
    return _splitting_k(torch.bfloat16, columns=168)


def ragged_in_slices():
    """K ends before the second slice. Short tiles let that slice run ahead of the first."""
    layers = (
        mx.random_layer("cpu", [9], columns, k_size, torch.bfloat16, "mxfp4", tail=1)
        for columns, k_size in ((300, 1632), (1300, 160))
    )
    return _listed(_in_one_width, *(each.arguments() for each in layers))


def ragged_in_order():
    return _ragged([250, 140], torch.bfloat16, "mxfp4")


def wgrad_in_pairs():
    """The empty groups' tiles have no stages to keep a pair in step."""

    def call(sizes, columns):
        a, b = (torch.randn(sum(sizes), width).bfloat16() for width in (320, columns))
        return a.T, b, mx.offsets(sizes)

    calls = call([600, 100], 320), call([9, 0, 0, 0, 3, 20, 0, 0, 5], 128)
    return _listed(ops.ragged_outer, *calls)


def _expert_layers(format=None):
    """One call has long tiles, and the other many short ones. Some warpgroups have no rows."""

    def call(tokens, hidden, inner):
        operands = random_operands("cpu", tokens, top_k=1, experts=3, hidden=hidden, inner=inner)
        x, gate_up, down, shares, ids = (each.detach() for each in operands.values())
        ids[:9], ids[9:] = 0, ids[9:].clamp(1, 2)
        if format is None:
            return lambda: [torchext.moe(x, gate_up, down, ids, shares)]
        experts = torchext.QuantizedExperts.from_float(gate_up, down, format)
        x = in_fp8_blocks(x).bfloat16()
        return lambda: [experts(x, ids, shares)]

    return [call(590, 768, inner=160), call(740, 32, inner=192)]


def gathering():
    return _expert_layers()


def gathering_in_fp8():
    return _expert_layers("fp8_block")


def activation_backward():
    def call(sizes, n, k):
        layer = mx.random_layer("cpu", sizes, n, k, torch.bfloat16, torch.bfloat16)
        rows = sum(sizes)
        activation = torch.randn(rows, 2 * n).bfloat16(), "silu", "split", SILU
        return *layer.arguments()[:3], *activation, torch.rand(rows, 1), torch.randperm(rows).int()

    calls = call([70, 9], 264, 576), call([70, 9, 70], 328, 32)
    return [functools.partial(ops.moe_activated_matmul_backward, *each) for each in calls]


def forward_on_blackwell():
    calls = _call(300, 1500, 128, length=1450), _call(2100, 130, 128, length=100)
    return _forward(_rising(calls[0]), calls[1])


def masked_dropout_on_blackwell():
    """Every step passes through tensor memory for its mask, and again for dropout."""
    calls = (
        _call(*sizes, 128, mask_mod=lambda b, h, q, kv: kv != 5)
        for sizes in ((600, 250), (2100, 100))
    )
    return _forward(
        *(_rising(call).replace(dropout_p=0.1, seed=torch.tensor([1])) for call in calls)
    )


def wide_forward_on_blackwell():
    calls = _call(128, 700, 256, length=650), _call(1300, 130, 256, length=100)
    return _forward(_rising(calls[0]), calls[1])


def _backward_on_blackwell(dim, **options):
    """One call streams many blocks past each tile, and the other has many tiles."""
    lengths = (650, 60), (60, 800)
    return _backward(*(_call(q, kv, dim, length=kv - 20, **options) for q, kv in lengths))


def backward_on_blackwell():
    return _backward_on_blackwell(128)


def narrow_backward_on_blackwell():
    """dQ has its own columns, and the mod's cost makes a step one phase."""
    return _backward_on_blackwell(64, score_mod=lambda s, b, h, q, kv: s + s.sin() / 2)


def wide_backward_on_blackwell():
    return _backward_on_blackwell(256)


def scaled_on_blackwell():
    calls = random_layer("cpu", 256, 128, 1536), random_layer("cpu", 768, 128, 128)
    return _listed(ops.i8_scaled_dot, *calls)


def ragged_on_blackwell():
    return _ragged([256, 9, 250], "mxfp8", "mxfp8")


def block_fp8():
    """Its sums are promoted. One call has long tiles, and the other many short ones."""

    def call(sizes, n, k):
        weights = quantize_weight(torch.randn(len(sizes), 1, n, k), "fp8_block")
        data, format, scale, row_scale = weights.for_gemms()
        x = rounded_tokens(torch.randn(sum(sizes), k), "fp8_block").bfloat16()
        options = {"w_scale": scale, "format": format, "row_scale": row_scale, "quantize_x": True}
        return lambda: [ops.ragged_matmul(x, data.mT, mx.offsets(sizes), **options)]

    return [call([256, 130], 8, 1152), call([700, 9, 60], 264, 32), call([256, 130], 256, 384)]


def wgrad_on_blackwell():
    """One call has long tiles, and the other many short ones."""

    def call(sizes, width):
        a, b = (torch.randn(sum(sizes), width).bfloat16() for _ in range(2))
        return a.T, b, mx.offsets(sizes)

    return _listed(ops.ragged_outer, call([600, 500], 136), call([9, 0, 3, 20, 5], 256))


@dataclass
class Target:
    generation: str
    kernel: str
    workload: Callable  # gives functions that all launch that one kernel
    # Each key names instructions by parts of their text and of the source lines that lead to them.
    # A part that starts with ! must be absent.
    harmless: dict = field(default_factory=dict)
    sms: int = 3


_INIT = {
    ("fence_barrier_init();",): "only other CTAs of a cluster depend on it, and there are none"
}
_CLUSTER_INIT = {("fence_barrier_init();",): "a relaxed cluster barrier orders everything here"}
_PING_PONG = _INIT | {
    ("@p bar.sync", "if (!is_second_) ping_pong_wait();"): "its guard is false there"
}
_SINGLE_P = {("wgmma_wait<0>();", "plain_step(", "!await_pv"): "that step has waited already"}
_NEVER_IDLE = {("pass_over(tile);",): "a tile of one warpgroup always has columns for it"}
_OWN_REGISTERS = {
    ("for the operand's registers",): "it lets ptxas reuse registers that PTX keeps apart"
}
_ONE_TILE = _CLUSTER_INIT | {("tile_pipeline.wait_empty(",): "a cluster has one tile at most"}
_ONE_WARPGROUP = {("wait_full(n), release();",): "a tile always has rows for its one warpgroup"}
_PAIR = _CLUSTER_INIT | {
    ("wait_empty(end + i);",): "here the last of them implies the others, since arrivals keep order"
}
_MMA_WARP = _INIT | {("await_last_commit(",): "the simulator lets MMAs outlive their thread"}
_MULTICAST = _CLUSTER_INIT | {
    (
        "wait_empty(n + i);",
    ): "here the cluster barrier at the end orders the arrivals, relaxed or not",
    ("cluster.wait", "may still reach"): "without split-K, the producer's last waits do the same",
}
_EQUAL_PIPELINES = {
    ("shared.v_pipeline.wait_empty(n);",): "with pipelines of one depth, v is free as soon as qk is"
}
_FP8 = {
    ("write_constant_rows();", "bar.sync"): "ping-pong also puts those rows before the first P·V",
    ("ptxas would serialise the MMAs",): "it is there for ptxas, and the scores' own wait follows",
    ("await_scores<", "FollowsAnother=*/false"): "a tile's first step has waited already",
}
_FUSED_DQ = {
    ("ordinary loads of the stats",): "with fused dQ the consumers fence after those loads anyway"
}
_ONE_K_BUFFER = {("q_pipeline.wait_empty(",): "with one buffer of K, Q is free as soon as K is"}
_ONE_ROW_BUFFER = {
    ("row_pipeline.wait_full(", "&& scores_first)"): "a tile's first S is then never issued early"
}
_ROWS_END_WITH_V = {("row_pipeline.wait_empty(",): "dP is their last use, and frees the one v"}
_STATS = {("for the QueryStats",): "here they reach the warps through the MMA warp's own wait too"}
_DQ_LAST = _FUSED_DQ | {
    ("acc_pipeline.wait_full(tile)",): "the epilogue has awaited dQ, whose MMA is a tile's last",
    ("fence_after_barrier();", "store_tile("): "it has fenced after that wait too",
}
_ONE_PHASE = {
    ("wait::ld", "load(scores, "): "the load of dP has the same wait",
    ("fence::before", "hand_over(shared.d_probs_pipeline"): "P's hand-over has just fenced",
    ("fence::after", "accumulate(tmem + kQkAccColumn"): "dS came with P, before dV's fence",
}
_TMEM_BACKWARD = _MMA_WARP | _STATS
_PAIRS = {("__syncthreads();  // before",): "a pair's first round starts with one too"}
_ONE_QK_BUFFER = {
    ("wait_empty(n);", "handoff.send("): "a step's qk comes only once the partner has used the last"
}
_OTHER_SCANS = {
    ("before this scan's next use", "Division division"): "two other scans' barriers come first"
}
_IN_STEP = {("tmem.free();",): "each block ends with a __syncthreads"}

TARGETS = [
    Target("sm90", "ext_flex_attn_sm90", forward_with_double_buffered_p, _PING_PONG),
    Target("sm90", "ext_flex_attn_sm90", forward_with_tables, _PING_PONG | _SINGLE_P),
    Target("sm90", "ext_flex_attn_sm90", forward_in_fp8, _PING_PONG | _FP8),
    Target("sm90", "ext_row_statistics", backward_with_huge_scores),
    Target("sm90", "ext_transpose_values", forward_in_fp8),
    Target("sm90", "ext_classify_blocks", forward_with_a_sparse_mask),
    Target("sm80", "ext_make_tile_table", packed_forward),
    Target("sm90", "ext_expand_lists", forward_in_odd_blocks),
    Target(
        "sm90", "ext_flex_attn_dqdkdv_sm90", backward, _PING_PONG | _EQUAL_PIPELINES | _FUSED_DQ
    ),
    Target("sm90", "ext_flex_attn_dkdv_sm90", backward_of_keys, _INIT | _EQUAL_PIPELINES),
    Target("sm90", "ext_flex_attn_dq_sm90", backward_of_queries, _INIT | _EQUAL_PIPELINES),
    Target("sm80", "ext_flex_attn_sm80", forward_with_tables),
    Target("sm80", "ext_flex_attn_dqdkdv_sm80", backward),
    Target("sm80", "ext_flex_attn_dqdkdv_sm80", backward_in_pairs),
    Target("sm80", "ext_flex_attn_decode", decoding),
    Target("sm80", "ext_make_split_table", paged_decoding, _OTHER_SCANS),
    Target("sm80", "ext_paged_combine", paged_decoding_in_many_splits),
    Target("sm80", "ext_paged_attn_decode", paged_decoding, sms=2),
    Target("sm100", "ext_paged_attn_decode", paged_decoding_in_pairs, _PAIRS, sms=1),
    Target("sm90", "ext_paged_attn_wide", wide_paged, sms=1),
    Target("sm90", "ext_flex_attn_wide", wide_forward, sms=1),
    Target("sm90", "ext_flex_attn_dk_wide", wide_backward, _ONE_QK_BUFFER, sms=1),
    Target("sm90", "ext_flex_attn_dq_wide", wide_backward, _ONE_QK_BUFFER, sms=1),
    Target("sm90", "ext_flex_attn_dv_wide", wide_backward, sms=1),
    Target("sm80", "ext_paged_attn_sm80", paged_prefill_in_fp8),
    Target("sm80", "ext_split_kv_combine", decoding),
    Target("sm90", "ext_integer_gemm_sm90", scaled_with_multicast, _MULTICAST, sms=2),
    Target("sm90", "ext_integer_gemm_sm90", split_k, _INIT),
    Target("sm80", "ext_integer_gemm_sm80", gemm_of_limbs),
    Target("sm80", "ext_split_limbs", gemm_of_limbs),
    Target("sm80", "ext_moe_count_choices", sorting_choices),
    Target("sm80", "ext_moe_sort_choices", sorting_choices),
    Target("sm80", "ext_quantize_rows", quantizing),
    Target(
        "sm90",
        "ext_mx_gemm_sm90",
        ragged_with_few_tokens,
        _INIT | _NEVER_IDLE,
        sms=1,
    ),
    Target(
        "sm90",
        "ext_mx_gemm_sm90",
        ragged_with_reordering,
        _INIT | _OWN_REGISTERS,
        sms=1,
    ),
    Target("sm90", "ext_mx_fast_gemm_sm90", ragged_requantized, _INIT, sms=1),
    Target("sm90", "ext_grouped_gemm_sm90", ragged_in_bf16, _INIT, sms=1),
    Target("sm90", "ext_mx_gemm_sm90", ragged_in_order, _INIT, sms=1),
    Target("sm90", "ext_mx_gemm_sm90", ragged_in_slices, _INIT, sms=1),
    Target("sm90", "ext_mx_gemm_sm90", ragged_splitting_k, _ONE_TILE | _NEVER_IDLE, sms=4),
    Target("sm90", "ext_grouped_gemm_sm90", bf16_splitting_k, _ONE_TILE | _ONE_WARPGROUP, sms=8),
    Target("sm90", "ext_grouped_gemm_sm90", wgrad_in_pairs, _PAIR, sms=2),
    Target("sm90", "ext_moe_activated_gemm_sm90", gathering, _INIT, sms=1),
    Target("sm90", "ext_moe_activated_fp8_gemm_sm90", gathering_in_fp8, _INIT, sms=1),
    Target("sm90", "ext_moe_activated_gemm_backward_sm90", activation_backward, _INIT, sms=1),
    Target("sm90", "ext_rowwise_gemm_sm90", rowwise_gemm, _INIT, sms=1),
    Target("sm90", "ext_fp8_gemm_sm90", block_fp8, _INIT, sms=1),
    Target("sm90", "ext_mx_quantize_rowwise", quantizing_rowwise),
    Target("sm90", "ext_mx_quantize_columnwise", quantizing_rowwise),
    Target("sm80", "ext_mx_gemm_sm80", ragged_with_few_tokens, sms=1),
    Target("sm80", "ext_grouped_gemm_sm80", ragged_in_bf16, sms=1),
    Target("sm100", "ext_flex_attn_sm100", forward_on_blackwell, _MMA_WARP, sms=1),
    Target("sm103", "ext_flex_attn_sm100", masked_dropout_on_blackwell, _MMA_WARP, sms=1),
    Target(
        "sm100", "ext_flex_attn_sm100", wide_forward_on_blackwell, _MMA_WARP | _ONE_K_BUFFER, sms=1
    ),
    Target(
        "sm100",
        "ext_flex_attn_dqdkdv_sm100",
        backward_on_blackwell,
        _TMEM_BACKWARD | _DQ_LAST | _ONE_ROW_BUFFER,
        sms=1,
    ),
    Target(
        "sm103",
        "ext_flex_attn_dqdkdv_sm100",
        narrow_backward_on_blackwell,
        _TMEM_BACKWARD | _DQ_LAST | _ONE_PHASE,
        sms=1,
    ),
    Target(
        "sm100",
        "ext_flex_attn_dv_sm100",
        wide_backward_on_blackwell,
        _TMEM_BACKWARD | _ONE_ROW_BUFFER | _EQUAL_PIPELINES,
        sms=1,
    ),
    Target(
        "sm100",
        "ext_flex_attn_dk_sm100",
        wide_backward_on_blackwell,
        _TMEM_BACKWARD | _ONE_ROW_BUFFER | _ROWS_END_WITH_V,
        sms=1,
    ),
    Target(
        "sm100",
        "ext_flex_attn_dq_sm100",
        wide_backward_on_blackwell,
        _MMA_WARP | _ONE_ROW_BUFFER | _ROWS_END_WITH_V,
        sms=1,
    ),
    Target("sm100", "ext_row_statistics_sm100", backward_with_huge_scores, _IN_STEP),
    Target("sm100", "ext_integer_gemm_sm100", scaled_on_blackwell, _MMA_WARP, sms=1),
    Target("sm100", "ext_integer_gemm_sm100", gemm_of_limbs, _MMA_WARP, sms=1),
    Target("sm100", "ext_mx_gemm_sm100", ragged_on_blackwell, _CLUSTER_INIT, sms=2),
    Target("sm100", "ext_mx_gemm_sm100", block_fp8, _CLUSTER_INIT, sms=2),
    Target("sm100", "ext_grouped_gemm_sm100", ragged_in_bf16, _CLUSTER_INIT, sms=2),
    Target("sm103", "ext_grouped_gemm_sm100", wgrad_on_blackwell, _CLUSTER_INIT, sms=2),
]
