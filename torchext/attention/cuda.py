"""Runs the attention ops on a GPU. A repeated call only allocates its results and launches."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchext.attention import outputs, reference, reference_backward
from torchext.attention.call import Call, Results, settings
from torchext.attention.plans import backward, forward, limits
from torchext.attention.problem import FP8, Problem, check, has_heads_inside
from torchext.runtime import device as devices
from torchext.runtime import driver, verdicts
from torchext.runtime.specs import (
    Spec,
    empty_like,
    has_aligned_rows,
    spec,
    spec_with_alignment,
    specs_of,
)


def _checked(call: Call) -> tuple[devices.Gpu, Problem]:
    problem = call.problem(spec_with_alignment)
    check(problem)
    gpu = devices.gpu_of(problem.q.device)
    assert gpu
    if reason := limits.limitation(gpu, problem.q.dtype, problem.q.shape[3], problem.v.shape[3]):
        raise NotImplementedError(f"ext::flex_attn: {reason}")
    return gpu, problem


def _has_no_scores(call: Call) -> bool:
    return 0 in (*call.q.shape, call.k.shape[2])


def _is_readable(tensor: Tensor) -> bool:
    return tensor.shape[3] > 0 and has_aligned_rows(spec_with_alignment(tensor))


def _has_whole_pieces(tensor: Tensor) -> bool:
    return tensor.shape[3] * tensor.element_size() % 16 == 0


def _padded(tensor: Tensor) -> Tensor:
    """A copy, widened with zeros to a multiple of 16 bytes."""
    if has_heads_inside(spec(tensor)):
        return _padded(tensor.transpose(1, 2)).transpose(1, 2)
    *outer, dim = tensor.shape
    copy = tensor.new_zeros((*outer, dim + -dim % (16 // tensor.element_size())))
    copy[..., :dim] = tensor
    return copy


def _with_readable_operands(call: Call) -> Call:
    q, k, v = (t if _is_readable(t) else _padded(t)[..., : t.shape[3]] for t in call[:3])
    if v.shape[3] == 0:  # only lse has a meaning, and any values will do
        v = torch.zeros_like(_padded(k))
    return call._replace(q=q, k=k, v=v)


def _key(signature: bytes, call: Call, variant: Any) -> tuple[Any, ...]:
    ints, floats = call.ints or (), call.floats or ()
    wide = limits.has_wide_ints(ints)
    return signature, settings(call), len(ints), len(floats), wide, variant


def _as_promised(found: Sequence[Tensor], promised: Sequence[Spec]) -> list[Tensor]:
    """Sums over a broadcast batch, drops stand-in values, and sets the type and the strides."""
    results = []
    for tensor, wanted in zip(found, promised, strict=True):
        if not math.prod(wanted.shape):
            tensor = empty_like(wanted)
        elif spec(tensor) != wanted:
            tensor = empty_like(wanted).copy_(tensor.sum_to_size(wanted.shape))
        results.append(tensor)
    return results


def attend(call: Call, count: int) -> list[Tensor]:
    """The first `count` of out, lse and max_scores."""
    signature, addresses = driver.signature(call.tensors())
    key = _key(signature, call, count)
    ready = driver.prepared.get(key)
    if ready is None:
        gpu, problem = _checked(call)
        promised = outputs.of_forward(problem)[:count]
        if _has_no_scores(call):
            results = list(map(empty_like, promised))
            reference.attend_to_nothing(call, results)
            return results
        if call.q.dtype == FP8 and not all(map(_has_whole_pieces, call[:3])):
            q, k, v = map(_padded, call[:3])
            out, *others = attend(
                call._replace(q=q, k=k, v=v, scale=reference.scale_of(call)), count
            )
            return _as_promised([out[..., : call.v.shape[3]], *others], promised)
        if not all(map(_is_readable, call[:3])):
            return _as_promised(attend(_with_readable_operands(call), count), promised)
        if call.q.dtype == FP8 and not _multiplies_fp8(gpu, problem):
            return _attend_widened(call, gpu, count)
        wide = limits.has_wide_ints(call.ints or ())
        plan = verdicts.safe_plan(
            "attention", gpu, call.q.device, lambda gpu: forward.plan(gpu, problem, wide, count)
        )
        ready = driver.remember(key, plan, call.q.device.index)
    return driver.run(ready, addresses, call.ints or (), call.floats or ())[:count]


def compile_ahead(problem: Problem, learned: tuple[int, ...] | None) -> None:
    """Starts on the kernels that such a call will need. `learned` is None without a backward."""
    gpu = devices.gpu_of(problem.q.device)
    if gpu and all(0 not in each.shape and has_aligned_rows(each) for each in problem[:3]):
        driver.compile_ahead(forward.plan(gpu, problem).launches)
        if learned is not None:
            out, lse, _ = outputs.of_forward(problem)
            deterministic = torch.are_deterministic_algorithms_enabled()
            plan = backward.plan(gpu, problem, False, [out, None, out, lse], learned, deterministic)
            driver.compile_ahead(plan.launches)


def _multiplies_fp8(gpu: devices.Gpu, problem: Problem) -> bool:
    if forward.has_sm100_kernel(gpu, problem):
        return verdicts.has_passed("attention", gpu, problem.q.device)
    return gpu.architecture == "sm90"


def _attend_widened(call: Call, gpu: devices.Gpu, count: int) -> list[Tensor]:
    """For a checked FP8 call. The sm80 kernel gets the same values in bf16, and the scales."""
    promised = outputs.of_forward(call.problem())[:count]
    q, k, v = (t.to(torch.bfloat16, memory_format=torch.contiguous_format) for t in call[:3])
    call = call._replace(q=q, k=k, v=v)
    signature, addresses = driver.signature(call.tensors())
    key = _key(signature, call, (count, FP8))
    if (ready := driver.prepared.get(key)) is None:
        portable = dataclasses.replace(gpu, portable=True)
        wide = limits.has_wide_ints(call.ints or ())
        plan = forward.plan(portable, call.problem(spec_with_alignment), wide, count)
        ready = driver.remember(key, plan, q.device.index)
    found = driver.run(ready, addresses, call.ints or (), call.floats or ())
    return _as_promised(found[:count], promised)


def _readable_results(call: Call, results: Results) -> Results:
    d_out, d_lse, out, lse, learned = results
    if out.shape[3] == 0:
        d_out = out = out.new_zeros(*out.shape[:3], call.v.shape[3])
    d_out, out = (
        t if _is_readable(t) and _has_whole_pieces(t) else _padded(t) for t in (d_out, out)
    )
    return Results(
        d_out, None if d_lse is None else d_lse.contiguous(), out, lse.contiguous(), learned
    )


def _promised_gradients(call: Call, results: Results) -> list[Spec]:
    """Checks a call the first time that it comes."""
    key = _key(driver.signature([*call.tensors(), *results[:4]])[0], call, tuple(results.learned))
    if (promised := driver.prepared.get(key)) is None:
        promised = driver.prepared[key] = outputs.of_backward(_checked(call)[1], results)
    return promised


def _run_backward(call: Call, results: Results, deterministic: bool) -> list[Tensor]:
    learned, ints = tuple(results.learned), call.ints or ()
    signature, addresses = driver.signature([*call.tensors(), *results[:4]])
    key = _key(signature, call, (deterministic, learned))
    ready = driver.prepared.get(key)
    if ready is None:
        readable = _with_readable_operands(call)
        readable_results = _readable_results(readable, results)
        pairs = zip((*readable[:3], *readable_results[:4]), (*call[:3], *results[:4]), strict=True)
        if any(copy is not given for copy, given in pairs):
            return _run_backward(readable, readable_results, deterministic)
        specs = specs_of(results[:4], with_alignment=True)
        plan = backward.plan(
            *_checked(call), limits.has_wide_ints(ints), specs, learned, deterministic
        )
        ready = driver.remember(key, plan, call.q.device.index)
    return driver.run(ready, addresses, ints, call.floats or ())


def differentiate(call: Call, results: Results) -> list[Tensor]:
    """The gradients of q, k and v, of the learned captures, and of any sinks."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    if deterministic and results.learned:
        torch._prims_common.alert_not_deterministic(
            "ext::flex_attn_backward, for the gradients of tensors that the score_mod captures,"
        )
    promised = _promised_gradients(call, results)
    if _has_no_scores(call):
        found = [empty_like(each).zero_() for each in promised[: 3 + len(results.learned)]]
        stats = None
    else:
        *found, stats = _run_backward(call, results, deterministic)[: 4 + len(results.learned)]
    if call.sinks is not None:
        q_len = call.q.shape[2]
        deltas = (
            reference_backward.row_deltas(results) if stats is None else -stats[:, :, :q_len, 1]
        )
        found.append(reference_backward.sink_gradient(call.sinks, results.lse, deltas))
    return _as_promised(found, promised)
