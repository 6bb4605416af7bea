"""What FlashAttention-2 documents for one sequence of [length, heads, dim], in float64."""

import math

import torch


def attend(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, slopes=None
):
    """Returns out, and lse as [heads, length]."""
    q, k, v = (t.double().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (q, k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    i, j = torch.arange(len(q), device=q.device)[:, None], torch.arange(len(k), device=q.device)
    ahead = j - (i + len(k) - len(q))
    if slopes is not None:
        scores = scores - slopes[:, None, None] * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    visible = (ahead >= -left) & (ahead <= (0 if causal else right))
    sees = visible.any(1)
    scores = scores.masked_fill(~visible, -math.inf).masked_fill(~sees[:, None], 0)
    out = torch.einsum("hij,jhd->ihd", scores.softmax(2) * sees[:, None], v)
    return out, scores.logsumexp(2).masked_fill(~sees, math.inf)


def rotate(x, cos, sin, positions, is_interleaved):
    rotated, pairs = x.double().clone(), cos.shape[1]
    for pair in range(pairs):
        a, b = (2 * pair, 2 * pair + 1) if is_interleaved else (pair, pair + pairs)
        turn = torch.complex(cos[positions, pair].double(), sin[positions, pair].double())
        point = torch.complex(x[..., a].double(), x[..., b].double()) * turn[:, None]
        rotated[..., a], rotated[..., b] = point.real, point.imag
    return rotated.to(x.dtype)


def assert_close(found, exact):
    """To within the rounding of fp16 results and probabilities."""
    assert found.shape == exact.shape and torch.equal(found.isinf(), exact.isinf())
    found, exact = (each.double().nan_to_num(math.nan, 0, 0) for each in (found, exact))
    torch.testing.assert_close(found, exact, rtol=4e-3, atol=4e-3)
