"""The accuracy rule of docs/attention.md, against formulas that share no code with the package."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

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


@dataclass
class Rule:
    """What a call computes, beyond q, k and v."""

    score_mod: Callable | None = None
    mask_mod: Callable | None = None
    scale: float | None = None
    visible: torch.Tensor | None = None
    tanh: bool = False  # the mod uses the hardware's
    sinks: torch.Tensor | None = None
    kept: torch.Tensor | float = 1.0  # dropout's factor for each weight
    tables: Sequence = ()  # if given, score_mod(*tables) is the mod


class Formula:
    def __init__(self, q, k, v, rule, precision, working_type):
        self.rule, self.rounded = rule, lambda x: x.to(working_type).to(precision)
        self.shapes = k.shape, v.shape
        self.q, self.k, self.v = (
            t.detach().to(precision).repeat_interleave(q.shape[1] // t.shape[1], 1)
            for t in (q, k, v)
        )
        self.scale = q.shape[3] ** -0.5 if rule.scale is None else rule.scale
        self.products = (self.q @ self.k.mT * self.scale).requires_grad_()
        self.tables = [table.detach().to(precision).requires_grad_() for table in rule.tables]
        self.modified = self.modify(self.tables)
        scores, visible = self.modified.detach(), rule.visible
        if rule.mask_mod:
            visible = everywhere(rule.mask_mod, scores.shape, q.device)
        self.scores = scores if visible is None else scores.masked_fill(~visible, -math.inf)
        logits = self.scores
        if rule.sinks is not None:
            sinks = rule.sinks.detach().to(precision).view(-1, 1, 1)
            logits = torch.cat([logits, sinks.expand(*logits.shape[:3], 1)], -1)
        self.lse = logits.logsumexp(-1)
        weights = logits.softmax(-1).masked_fill(self.lse[..., None] == -math.inf, 0)
        self.weights, self.sink_weights = weights.tensor_split([k.shape[2]], -1)
        self.kept = torch.as_tensor(rule.kept).to(q.device, precision)
        self.out = self.rounded(self.rounded(self.weights * self.kept) @ self.v)

    def modify(self, tables):
        mod = self.rule.score_mod(*tables) if tables else self.rule.score_mod
        if mod is None:
            return self.products
        return everywhere(mod, self.products.shape, self.q.device, self.products).to(self.q.dtype)

    def back(self, inputs, d_scores):
        if not self.modified.requires_grad:
            return [torch.zeros_like(each) for each in inputs]
        options = {"retain_graph": True, "allow_unused": True, "materialize_grads": True}
        return torch.autograd.grad(self.modified, inputs, d_scores, **options)

    def gradients(self, out, d_out, d_lse):
        """Each with the sum of its terms' magnitudes, where the rule allows for that."""
        d_out = d_out.to(self.q.dtype)
        deltas = ((d_out * out).sum(-1) - d_lse)[..., None]
        d_scores = self.weights * (d_out @ self.v.mT * self.kept - deltas)
        d_products, *d_tables = self.back([self.products, *self.tables], d_scores)
        d_products = self.rounded(d_products) * self.scale
        by_head = d_products.mT @ self.q, self.rounded(self.weights * self.kept).mT @ d_out
        d_k, d_v = (
            each.unflatten(1, (shape[1], -1)).sum(2).sum_to_size(shape)
            for each, shape in zip(by_head, self.shapes, strict=True)
        )
        found = [(self.rounded(each), 0) for each in (d_products @ self.k, d_k, d_v)]
        for table, d_table in zip(self.tables, d_tables, strict=True):
            raised = self.modify([each + 1e-3 * (each is table) for each in self.tables])
            signs = (raised - self.modified).detach().sign().nan_to_num()
            found.append((d_table, self.back([table], d_scores.abs() * signs)[0].abs()))
        if self.rule.sinks is not None:
            terms = -self.sink_weights * deltas
            found.append((terms.sum((0, 2, 3)), terms.abs().sum((0, 2, 3))))
        return found


def _largest(tensor):
    return tensor.nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def _error(result, exact):
    result = result.double()
    for special in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(special(result), special(exact)), f"{special.__name__} differs"
    return (result - exact)[exact.isfinite()].abs()


def _assert_close(name, result, exact, plain, roundoff, tanh_error, is_long, slack=0):
    assert result.shape == exact.shape, name
    error, plain_error = _error(result, exact), (plain - exact)[exact.isfinite()].abs()
    slack = slack[exact.isfinite()] if isinstance(slack, torch.Tensor) else torch.zeros_like(error)
    bound = 3 * _largest(plain_error) + (roundoff + tanh_error) * _largest(exact) + 1e-5
    assert _largest((error - slack).clamp(min=0)) <= bound, name
    if is_long and error.numel():
        typical = exact[exact.isfinite()].abs().mean()
        bound = 1.5 * plain_error.mean() + tanh_error * typical + 1e-5 + slack.mean()
        assert error.mean() <= bound, name


def _as_dense(packed):
    return None if packed is None else packed.transpose(0, 1)[None]


def assert_accurate(results, q, k, v, *args, gradients=False, is_packed=False, **kwargs):
    """`results` is out, or (out, lse). The other arguments are a Rule's.

    With `gradients`, q, k, v, the tables and the sinks are differentiated too. With `is_packed`,
    those three and the results are [tokens, heads, ...], and count as one sequence.
    """
    rule = Rule(*args, **kwargs)
    out, lse = results if isinstance(results, tuple) else (results, None)
    inputs = [q, k, v, *rule.tables, *[rule.sinks] * (rule.sinks is not None)]
    if is_packed:
        q, k, v, out, lse = map(_as_dense, (q, k, v, out, lse))
    exact = Formula(q, k, v, rule, torch.float64, torch.float64)
    plain = Formula(q, k, v, rule, torch.float32, q.dtype)
    assert out.dtype == q.dtype
    roundoff = torch.finfo(q.dtype).eps / 2
    tanh_error = 2**-11 * _largest(exact.scores) if rule.tanh else 0
    terms = roundoff, tanh_error, min(q.shape[2], k.shape[2]) >= 16
    _assert_close("out", out.detach(), exact.out, plain.out, *terms)
    if lse is not None:
        assert lse.dtype == torch.float32
        bound = tanh_error + 2**-18 * (1 + _largest(exact.scores) + _largest(exact.lse))
        assert _largest(_error(lse.detach(), exact.lse)) <= bound
    if not gradients:
        return
    d_out = torch.randn(out.shape).to(out)
    d_lse = 0 if lse is None else torch.randn(lse.shape).to(lse)
    poison_free_memory(q.device)
    results, d_results = (out, d_out) if lse is None else ((out, lse), (d_out, d_lse))
    found = torch.autograd.grad(results, inputs, d_results)
    if is_packed:
        found = [*map(_as_dense, found[:3]), *found[3:]]
    references = (
        exact.gradients(exact.out, d_out, d_lse),
        plain.gradients(out.detach(), d_out, d_lse),
    )
    for i, (result, (right, sizes), (usual, _)) in enumerate(zip(found, *references, strict=True)):
        assert result.dtype == inputs[i].dtype
        _assert_close(
            f"gradient {i}", result, right, usual.to(result.dtype), *terms, roundoff / 8 * sizes
        )


def trainable(tensors):
    return [tensor.requires_grad_() for tensor in tensors]


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
