"""The accuracy rule of docs/attention.md, against formulas that share no code with the package."""

import math

import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex


def random_qkv(
    device, q_len, kv_len=None, dim=64, v_dim=None, batch=2, heads=2, kv_heads=None, dtype=None
):
    kv_len = q_len if kv_len is None else kv_len
    shapes = [
        (batch, q_len, heads, dim),
        (batch, kv_len, kv_heads or heads, dim),
        (batch, kv_len, kv_heads or heads, dim if v_dim is None else v_dim),
    ]
    return [torch.randn(s).to(device, dtype or torch.bfloat16).transpose(1, 2) for s in shapes]


def few_heads(device):
    """Sizes for `random_qkv` where long rows matter, and a simulation's time too."""
    return {"batch": 1, "heads": 1} if device == "cpu" else {}


def poison_free_memory(device):
    """Makes it likely that the next tensors are allocated on top of NaN."""
    if torch.device(device).type == "cuda":
        sizes = [2**23] * 2 + [2**16] * 16 + [2**8] * 64
        blocks = [torch.full((size,), math.nan, device=device) for size in sizes]
        del blocks


def everywhere(mod, shape, device, *scores):
    for dim in (3, 2, 1, 0):
        mapped = tuple(0 if i == dim else None for i in range(4))
        mod = torch.vmap(mod, in_dims=(0,) * len(scores) + mapped)
    with TransformGetItemToIndex():
        return mod(*scores, *(torch.arange(size, device=device) for size in shape))


def causal(b, h, q, kv):
    return q >= kv


def _formula(q, k, v, score_mod, visible, scale, precision, working_type):
    k, v = (t.to(precision).repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scores = q.to(precision) @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if score_mod:
        scores = everywhere(score_mod, scores.shape, q.device, scores).to(precision)
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    nothing_visible = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill(nothing_visible, 0)
    out = (weights.to(working_type).to(precision) @ v).to(working_type)
    return out.double(), scores.logsumexp(-1), scores


def _largest(tensor):
    return tensor.nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def _error(result, exact):
    result = result.double()
    for special in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(special(result), special(exact)), f"{special.__name__} differs"
    return (result - exact)[exact.isfinite()].abs()


def assert_accurate(
    results, q, k, v, score_mod=None, mask_mod=None, scale=None, visible=None, tanh=False
):
    """`results` is out, or (out, lse). `tanh` says that the mod uses the hardware's."""
    out, lse = results if isinstance(results, tuple) else (results, None)
    if mask_mod:
        visible = everywhere(mask_mod, (*q.shape[:3], k.shape[2]), q.device)
    problem = (q, k, v, score_mod, visible, scale)
    exact, exact_lse, scores = _formula(*problem, torch.float64, torch.float64)
    plain, _, _ = _formula(*problem, torch.float32, q.dtype)
    assert out.shape == exact.shape and out.dtype == q.dtype
    roundoff = torch.finfo(q.dtype).eps / 2
    tanh_error = 2**-11 * _largest(scores) if tanh else 0
    error, plain_error = _error(out, exact), (plain - exact)[exact.isfinite()].abs()
    bound = 3 * _largest(plain_error) + (roundoff + tanh_error) * _largest(exact) + 1e-5
    assert _largest(error) <= bound
    if min(q.shape[2], k.shape[2]) >= 16 and error.numel():
        typical = exact[exact.isfinite()].abs().mean()
        assert error.mean() <= 1.5 * plain_error.mean() + tanh_error * typical + 1e-5
    if lse is not None:
        assert lse.dtype == torch.float32
        bound = tanh_error + 2**-18 * (1 + _largest(scores) + _largest(exact_lse))
        assert _largest(_error(lse, exact_lse)) <= bound
