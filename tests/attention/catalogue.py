"""Mods for a problem of SHAPE. Each entry makes one on a device."""

import math

import pytest
import torch
import torch.nn.functional as F

SHAPE = BATCH, HEADS, LENGTH, _ = (2, 4, 320, 320)
SCORE_MODS = {}
MASK_MODS = {}
USES_TANH = {"softcap", "gym_softcap", "gelu_tanh"}


def _entry(table):
    def register(make):
        table[make.__name__] = make
        return make

    return register


score, mask = _entry(SCORE_MODS), _entry(MASK_MODS)


def randn(device, *shape, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype)


def randint(device, high, *shape, dtype=torch.int64):
    return torch.randint(high, shape).to(device, dtype)


@score
def softcap(device):
    return lambda s, b, h, q, kv: 2 * torch.tanh(s / 2)


@score
def alibi(device):
    slopes = torch.exp2(-torch.arange(1, HEADS + 1, device=device) * 2.0)
    return lambda s, b, h, q, kv: s + slopes[h] * (kv - q)


@score
def dense_bias(device):
    bias = randn(device, *SHAPE, dtype=torch.bfloat16)
    return lambda s, b, h, q, kv: s + bias[b][h][q][kv]


@score
def two_padded_biases(device):
    first, second = randn(device, 2, HEADS, LENGTH, LENGTH + 8, dtype=torch.float16)
    return lambda s, b, h, q, kv: s * first[h, q // 2, kv].float().abs() + second[0, q, kv]


@score
def unaligned_bias(device):
    bias = randn(device, LENGTH**2 + 1, dtype=torch.bfloat16)[1:].view(LENGTH, LENGTH)
    return lambda s, b, h, q, kv: s + bias[q, kv]


@score
def strided_half_bias(device):
    bias = randn(device, LENGTH, 2 * LENGTH, dtype=torch.float16)[:, ::2].T
    return lambda s, b, h, q, kv: s + bias[q, kv]


@score
def negative_indices(device):
    table = randn(device, HEADS, LENGTH)
    return lambda s, b, h, q, kv: s + table[h, q - kv] + table[-1, -1 - kv]


@score
def embedded_distance(device):
    embedding = torch.nn.Embedding(2 * LENGTH, HEADS, device=device).requires_grad_(False)
    return lambda s, b, h, q, kv: s + embedding(q - kv + LENGTH)[h]


@score
def row_and_column_scales(device):
    rows, columns = randn(device, BATCH, LENGTH), randn(device, HEADS, LENGTH, dtype=torch.float64)
    return lambda s, b, h, q, kv: s * rows[b, q].sigmoid() / (1 + columns[h, kv].float().exp())


@score
def score_ignored(device):
    return lambda s, b, h, q, kv: -(q - kv).abs().float().sqrt()


@score
def gelu_tanh(device):
    return lambda s, b, h, q, kv: F.gelu(s, approximate="tanh")


@score
def activations(device):
    def mod(s, b, h, q, kv):
        gated = F.silu(s) + F.softplus(s) - F.relu(s) + F.leaky_relu(s, 0.1)
        return gated.clamp(-2, 3) + torch.log1p(s**2) * s.sign() + torch.expm1(-s.abs())

    return mod


@score
def reflected_operators(device):
    return lambda s, b, h, q, kv: (
        (1 - s) + 3 / (kv + 1) + 900 // (q + 9) % 2 + 17 % (h + 2) + 2 ** -s.abs()
    )


@score
def waves(device):
    return lambda s, b, h, q, kv: (
        s + torch.sin((q - kv) / 64) + torch.cos(kv / 128) * 0.9 ** (h + 1)
    )


@score
def log_buckets(device):
    table = randn(device, HEADS, 16)

    def mod(s, b, h, q, kv):
        bucket = torch.log2((q - kv).abs() + 1.5).floor().long()
        return s + table[h, torch.minimum(bucket, torch.full_like(bucket, 15))]

    return mod


@score
def hidden_by_score_mod(device):
    limit = torch.tensor(100)  # stays on the CPU
    return lambda s, b, h, q, kv: torch.where(q - kv > limit, -math.inf, s).masked_fill(kv == 3, -9)


@score
def float_floor_rules(device):
    def mod(s, b, h, q, kv):
        x = (q - kv) * 0.25
        return s + (x // -1.5) * 0.01 + x % 1.75 + torch.fmod(x, -2.0) + (x / 8).round() * 0.1

    return mod


@mask
def window(device):
    return lambda b, h, q, kv: (q >= kv) & (q - kv <= 70)


@mask
def documents(device):
    ids = randint(device, 5, BATCH, LENGTH).sort().values
    return lambda b, h, q, kv: (ids[b, q] == ids[b, kv]) & (q >= kv)


@mask
def by_head(device):
    return lambda b, h, q, kv: (kv < 90 * h) | (q + b == kv)


@mask
def dense(device):
    table = randint(device, 2, BATCH, 1, LENGTH, LENGTH, dtype=torch.bool)
    table[:, :, :128, 128:256] = False
    table[:, :, 128:256, :128] = True
    return lambda b, h, q, kv: table[b, 0, q, kv]


@mask
def python_floor_rules(device):
    return lambda b, h, q, kv: ((q - kv) // 7 % 3 == 1) ^ ((kv - q) % -5 == -2) ^ (q // -9 == -4)


@mask
def c_rules(device):
    def mod(b, h, q, kv):
        return torch.fmod(q - kv, 7) + torch.div(kv - q, 11, rounding_mode="trunc") > 0

    return mod


@mask
def hash_in_64_bits(device):
    return lambda b, h, q, kv: ((q * 6364136223846793005 + kv * 1442695040888963407) >> 40) & 3 != 0


@mask
def narrow_types_wrap(device):
    small = randint(device, 256, LENGTH, dtype=torch.uint8)
    large = randint(device, 2**31, LENGTH, dtype=torch.int32)
    return lambda b, h, q, kv: (small[q] - small[kv] > 99) ^ (large[q] * large[kv] < 0)


@mask
def bit_tricks(device):
    return lambda b, h, q, kv: ((~q ^ (kv << 2)) & (1 << h) == 0) | ((q * kv).to(torch.int8) < -99)


@mask
def exact_float_division(device):
    return lambda b, h, q, kv: (q / 7).floor() + (kv / 49).ceil() >= ((q + kv) / 21).trunc() * 2


@mask
def offsets_counted(device):
    offsets = torch.tensor([30, 31, 200, 290], device=device)
    return lambda b, h, q, kv: (offsets <= q).sum() == (kv >= offsets).sum()


@mask
def nothing(device):
    return lambda b, h, q, kv: q.new_zeros((), dtype=torch.bool)


def _gym(table, module, **makers):
    for name, make in makers.items():
        table[f"gym_{name}"] = lambda device, make=make: make(pytest.importorskip(module), device)


def _offsets(device):
    return torch.tensor([0, 17, 150, 151, 256, LENGTH], device=device)


_gym(
    SCORE_MODS,
    "attn_gym.mods",
    activation=lambda m, d: m.generate_activation_score_mod(),
    alibi=lambda m, d: m.generate_alibi_bias(HEADS * 4),
    softcap=lambda m, d: m.generate_tanh_softcap(3),
    sandwich=lambda m, d: m.generate_sandwich_bias(HEADS, LENGTH, device=d),
    mla_rope=lambda m, d: m.generate_mla_rope_score_mod(
        randn(d, BATCH, HEADS, LENGTH, 16), randn(d, BATCH, 1, LENGTH, 16), HEADS, 0.25
    ),
    graphormer_spatial=lambda m, d: m.generate_graphormer_spatial_bias(
        randn(d, HEADS, 6), randint(d, 6, BATCH, LENGTH, LENGTH, dtype=torch.int32)
    ),
    graphormer_edge=lambda m, d: m.generate_graphormer_edge_bias(
        randn(d, HEADS, 3, 5),
        randint(d, 5, BATCH, LENGTH, LENGTH, 3, dtype=torch.int32),
        randint(d, 4, BATCH, LENGTH, LENGTH, dtype=torch.int32),
    ),
)
_gym(
    MASK_MODS,
    "attn_gym.masks",
    causal=lambda m, d: m.causal_mask,
    batchify=lambda m, d: m.batchify_mask_mod(m.causal_mask, 50),
    block_diffusion=lambda m, d: m.generate_block_diffusion_mask(LENGTH // 2, 12),
    dilated=lambda m, d: m.generate_dilated_sliding_window(100, 3),
    documents=lambda m, d: m.generate_doc_mask_mod(m.causal_mask, _offsets(d)),
    packed_documents=lambda m, d: m.generate_packed_causal_doc_mask_mod(_offsets(d)),
    flamingo=lambda m, d: m.generate_vision_cross_attention_mask_mod(
        torch.tensor([[0, 100], [90, 250]], device=d), LENGTH // 2
    ),
    global_window=lambda m, d: m.generate_global_sliding_window(20, randint(d, 30, LENGTH) == 0),
    jetspec_training=lambda m, d: m.generate_jetspec_training_mask_mod(40, 16),
    jetspec_tree=lambda m, d: m.generate_jetspec_tree_causal_mask_mod(
        40, m.build_tree_ancestor_matrix([-1] + [i // 2 for i in range(LENGTH - 1)], d)
    ),
    natten=lambda m, d: m.generate_natten(20, 16, 5, 7),
    tiled_natten=lambda m, d: m.generate_tiled_natten(20, 16, 5, 7, 4, 4),
    morton_natten=lambda m, d: m.generate_morton_natten(32, 32, 5, 7),
    prefix_lm=lambda m, d: m.generate_prefix_lm_mask(150),
    shared_prefix=lambda m, d: m.generate_shared_prefix_mask_mod(
        _offsets(d), torch.tensor([0, 0, 2, 1, 1], device=d)
    ),
    sliding_window=lambda m, d: m.generate_sliding_window(33),
    sta_2d=lambda m, d: m.generate_sta_mask_mod_2d((16, 16), (8, 12), (4, 4), 30),
    sta_3d=lambda m, d: m.generate_sta_mask_mod_3d((4, 8, 8), (2, 4, 6), (2, 2, 2), 30),
    svg_spatial=lambda m, d: m.generate_spatial_head_mask_mod(20, 5, 60, 1, True, 16),
    svg_temporal=lambda m, d: m.generate_temporal_head_mask_mod(20, 5, 60, 1),
    vsa=lambda m, d: m.generate_vsa_mask_mod(
        randint(d, 10, BATCH, HEADS, 10, 3), 32, randint(d, 32, 10) + 1
    ),
    vsa_padding=lambda m, d: m.vsa.generate_vsa_padding_mask_mod(randint(d, 32, 10) + 1, 32),
)

NAMES = [("score", name) for name in SCORE_MODS] + [("mask", name) for name in MASK_MODS]
# Masks have no derivative, so the backward's tests take a sample of them.
_SAMPLED = ("window", "documents", "dense", "hash_in_64_bits", "gym_natten", "nothing")
BACKWARD_NAMES = [(kind, name) for kind, name in NAMES if kind == "score" or name in _SAMPLED]
every_mod = pytest.mark.parametrize(("kind", "name"), NAMES, ids=map("-".join, NAMES))


def make(kind, name, device):
    """The keyword argument for `flex_attention` and `assert_accurate`."""
    return {f"{kind}_mod": (SCORE_MODS if kind == "score" else MASK_MODS)[name](device)}
