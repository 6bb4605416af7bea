"""Plans `i8_dot`, `i8_scaled_dot` and `int_dot`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchext.gemm.integer_args import (
    COLUMN_VECTORS,
    I8DotArgs,
    IntegerArgs,
    ScaledDotArgs,
    integer_results,
)
from torchext.gemm.kernels.integer import FEW, IntegerGemm, IntegerProblem
from torchext.gemm.kernels.integer_sm80 import IntegerGemmSm80
from torchext.gemm.kernels.integer_sm90 import IntegerGemmSm90
from torchext.gemm.kernels.integer_sm100 import IntegerGemmSm100
from torchext.gemm.kernels.split_limbs import SplitLimbs
from torchext.runtime.checks import check_sizes
from torchext.runtime.kernel import choose_kernel
from torchext.runtime.op import run_by_name
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome
from torchext.runtime.sizes import maximum
from torchext.runtime.strided import coalesced
from torchext.runtime.tensor_meta import TensorMeta

KERNELS: list[type[IntegerGemm]] = [IntegerGemmSm100, IntegerGemmSm90, IntegerGemmSm80]


def _with_column_sums(args: ScaledDotArgs[Tensor]) -> Sequence[Tensor]:
    ones = args.b.new_ones(1, args.b.shape[-2], dtype=torch.int8)
    (b_sums,) = run_by_name("i8_dot", I8DotArgs(ones, args.b))
    return run_by_name(args.op, args.replace(b_sums=b_sums))


def _as_matrices(out: TensorMeta, given: dict[str, TensorMeta]) -> dict[str, TensorMeta]:
    """Makes a vector operand a row or a column, and gives the other tensors the result's shape."""
    a, b = given.pop("a"), given.pop("b")
    tensors = {name: each.expanded(out.shape) for name, each in ({"out": out} | given).items()}
    for operand, dim in ((b, -1), (a, -2)):
        if operand.ndim == 1:
            tensors = {name: each.unsqueezed(dim) for name, each in tensors.items()}
    return tensors | {"a": a, "b": b.unsqueezed(-1) if b.ndim == 1 else b}


def _merge_batches(tensors: dict[str, TensorMeta]) -> dict[str, TensorMeta]:
    """Merges batches with each other and, where they share b, with the rows."""
    tensors = coalesced(tensors)
    of_b = [tensors[name] for name in ("b", *COLUMN_VECTORS) if name in tensors]
    if any(each.ndim == 1 or each.broadcast_strides[-2] for each in of_b):
        tensors = {name: each.unsqueezed(-2) for name, each in tensors.items()}
    return {name: each.batched() for name, each in tensors.items()}


def plan_gemm(plan: Plan, args: IntegerArgs[TensorMeta]) -> Outcome:
    (out,) = map(plan.buffer, integer_results(args))
    if isinstance(args, ScaledDotArgs) and args.a_zero_point and not args.b_sums:
        return _with_column_sums
    if 0 in out.shape:
        return [out]
    tensors = _as_matrices(out, args.tensors())
    *batch, m, n = tensors["out"].shape
    k = args.a.shape[-1]
    check_sizes(args.op, {"M": m, "N": n, "K": k})
    kernel = choose_kernel(args.op, KERNELS, plan.gpu, args)
    k_major = (
        tensors["a"].expanded([*batch, m, k]),
        tensors["b"].transposed().expanded([*batch, n, k]),
    )
    a, b = SplitLimbs.add_to(plan, args.op, k_major, can_read=kernel.can_read)

    # While batches are merged, b stands in as a matrix of the result's shape.
    *batch_strides, n_stride, _ = b.lowest.broadcast_strides
    b_columns = b.lowest.view([*batch, m, n], [*batch_strides, 0, n_stride])
    tensors = _merge_batches(tensors | {"a": a.lowest, "b": b_columns})
    *batch, m, _ = tensors["out"].shape
    *batch_strides, _, n_stride = tensors.pop("b").strides
    a = a._replace(lowest=tensors.pop("a"))
    b = b._replace(lowest=b.lowest.view([*batch, n, maximum(k, 1)], [*batch_strides, n_stride, 1]))

    if m <= FEW and n > m:
        transposed = {name: each.transposed() for name, each in tensors.items()}
        problem = IntegerProblem(plan.gpu, args.op, a=b, b=a, epilogue=transposed, is_swapped=True)
    else:
        problem = IntegerProblem(plan.gpu, args.op, a=a, b=b, epilogue=tensors, is_swapped=False)
    plan.launch(kernel.for_problem(problem))
    return [out]
