"""The shapes, strides and types of what the attention ops return."""

import torch

from torchext.attention.call import Results
from torchext.attention.problem import FP8, Problem, has_heads_inside
from torchext.runtime.specs import Spec, contiguous


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == FP8 else dtype


def rows_like(tensor: Spec, dim: int, batch: int | None = None) -> Spec:
    """Dense, with heads inside positions if `tensor` has them so: callers transpose for free."""
    _, heads, length, _ = tensor.shape
    shape = (tensor.shape[0] if batch is None else batch, heads, length, dim)
    inner = (dim, heads * dim) if has_heads_inside(tensor) else (length * dim, dim)
    return Spec(shape, (heads * length * dim, *inner, 1), output_dtype(tensor.dtype), tensor.device)


def of_forward(problem: Problem) -> list[Spec]:
    """out, lse and max_scores."""
    q = problem.q
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    return [rows_like(q, problem.v.shape[3]), *[contiguous(q.shape[:3], dtype, q.device)] * 2]


def _check_results(problem: Problem, results: Results) -> None:
    if problem.q.dtype == FP8:
        raise NotImplementedError("ext::flex_attn has no gradients for FP8 inputs")
    out, lse, _ = of_forward(problem)
    for name, wanted in (("d_out", out), ("d_lse", lse), ("out", out), ("lse", lse)):
        given = getattr(results, name)
        kind = wanted.shape, wanted.dtype, wanted.device
        if given is not None and (tuple(given.shape), given.dtype, given.device) != kind:
            raise ValueError(
                f"ext::flex_attn_backward: {name} must be {wanted.dtype} of shape "
                f"{list(wanted.shape)} on {wanted.device}, but is {given.dtype} of shape "
                f"{list(given.shape)} on {given.device}"
            )
    real = [slot for slot, table in enumerate(problem.captures) if table.dtype.is_floating_point]
    if list(results.learned) != [slot for slot in real if slot in results.learned]:
        raise ValueError(
            f"ext::flex_attn_backward: learned must be some of the floating-point captures, "
            f"{real}, in order, but is {list(results.learned)}"
        )


def of_backward(problem: Problem, results: Results) -> list[Spec]:
    """The gradients of q, k and v, of the learned captures, and of any sinks."""
    _check_results(problem, results)
    others = [*(problem.captures[slot] for slot in results.learned), problem.sinks]
    return [
        *(rows_like(tensor, tensor.shape[3]) for tensor in problem[:3]),
        *(contiguous(t.shape, t.dtype, t.device) for t in others if t is not None),
    ]
