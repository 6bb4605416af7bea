"""Plans and runs attention's backward on a GPU."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torchext.attention import batch_slices, limits, operands, reference_backward
from torchext.attention.args import BackwardArgs, backward_results
from torchext.attention.checks import check_backward
from torchext.attention.kernels.backward import BackwardKernel, BackwardProblem
from torchext.attention.kernels.backward_postprocess import BackwardPostprocess
from torchext.attention.kernels.backward_preprocess import BackwardPreprocess
from torchext.attention.kernels.backward_sm80 import BackwardSm80
from torchext.attention.kernels.backward_sm90 import BackwardSm90
from torchext.attention.kernels.backward_sm100 import BackwardSm100
from torchext.attention.kernels.row_statistics import RowStatistics, RowStatisticsSm100
from torchext.attention.kernels.sum_splits import SumSplits
from torchext.attention.kernels.wide_backward import WideBackward
from torchext.runtime import torch_private
from torchext.runtime.copies import Copies, unless_dense
from torchext.runtime.kernel import choose_kernel
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome, Runner
from torchext.runtime.tensor_meta import TensorMeta, allocate

_KERNELS: list[type[BackwardKernel]] = [BackwardSm100, WideBackward, BackwardSm90, BackwardSm80]
_STATISTICS_KERNELS: list[type[RowStatistics]] = [RowStatisticsSm100, RowStatistics]


def _add_launches(
    plan: Plan, args: BackwardArgs[TensorMeta], deterministic: bool
) -> list[TensorMeta]:
    """Returns dQ, dK and dV, the captures' gradients in fp32, and with sinks the deltas.

    Those of shared keys may still have an entry for each of the batch's.
    """
    plan.gpu = limits.gpu_for_heads(plan.gpu, args.q.shape[3], args.v.shape[3])
    problem = BackwardProblem(plan, args, deterministic)
    kernel = choose_kernel("flex_attn_backward", _KERNELS, plan.gpu, problem)
    passes = kernel.passes(problem, deterministic)
    if any(each.gradients.fuses_dq for each in passes):
        problem.dq_acc = plan.workspace((problem.padded_queries, problem.dq_acc_dim), torch.float32)
    problem.split_keys_tiles(next(p.tiling.rows for p in passes if p.gradients.kv_stationary))
    for one_pass in passes:
        if problem.is_packed:  # no launch that makes a table may come between two passes
            problem.tile_table(one_pass.tile.rows, one_pass.tile.by_keys)
    statistics = choose_kernel("flex_attn_backward", _STATISTICS_KERNELS, plan.gpu, problem)
    for each in (BackwardPreprocess(problem), statistics(problem), *passes):
        plan.launch(each)
    if problem.dq_acc:
        plan.launch(BackwardPostprocess(problem))
    if problem.splits:
        plan.launch(SumSplits(problem))
    deltas = [problem.deltas] if problem.deltas else []
    return [problem.d_q, problem.d_k, problem.d_v, *problem.table_gradients, *deltas]


def _result_copies(args: BackwardArgs[TensorMeta]) -> Copies:
    """O and dO must have zeros up to a whole vector, and lse and its gradient be contiguous."""
    padded = {
        name: operands.zero_padded
        for name, each in (("out", args.out), ("d_out", args.d_out))
        if not (each.has_aligned_rows() and operands.has_whole_vectors(each))
    }
    return Copies(lse=unless_dense(args.lse), d_lse=unless_dense(args.d_lse), **padded)


def _plan_launches(plan: Plan, args: BackwardArgs[TensorMeta], deterministic: bool) -> Outcome:
    """Plans a checked call that has scores and values."""
    copies = operands.qkv_copies(args) or _result_copies(args)
    return copies or _add_launches(plan, args, deterministic)


def _plan(plan: Plan, args: BackwardArgs[TensorMeta], deterministic: bool) -> Outcome:
    check_backward(args)
    limits.require_kernels(plan.gpu, args.q.dtype, args.q.shape[3], args.v.shape[3])
    if not args.has_scores:
        return _differentiate_nothing
    has_batch = args.k.shape[0] == args.v.shape[0] == args.q.shape[0]
    needs_more = args.learned or args.sinks or not has_batch or args.v.shape[3] == 0
    if needs_more or operands.qkv_copies(args) or _result_copies(args):
        return functools.partial(_differentiate_and_finish, deterministic=deterministic)
    return _add_launches(plan, args, deterministic)


RUNNERS, LAUNCH_RUNNERS = (
    {
        deterministic: Runner(
            "flex_attn_backward",
            BackwardArgs,
            functools.partial(planner, deterministic=deterministic),
        )
        for deterministic in (False, True)
    }
    for planner in (_plan, _plan_launches)
)


def _differentiate_nothing(args: BackwardArgs[Tensor]) -> list[Tensor]:
    gradients = [allocate(each).zero_() for each in backward_results(args.described())]
    if args.sinks is not None:
        deltas = reference_backward.row_deltas(args)
        gradients[-1].copy_(reference_backward.sink_gradient(args.sinks, args.lse, deltas))
    return gradients


def _differentiate_and_finish(args: BackwardArgs[Tensor], deterministic: bool) -> list[Tensor]:
    """Runs the kernels, on copies if need be, and finishes the gradients in PyTorch."""
    launched = args
    if args.v.shape[3] == 0:
        v, out = map(operands.zero_values, (args.v, args.out))
        launched = args.replace(v=v, out=out, d_out=out)
    run, shared = LAUNCH_RUNNERS[deterministic], [len(t) < len(args.q) for t in (args.k, args.v)]
    keeps_each_entry = any(shared) and (deterministic or not all(shared))
    gradients = list(
        batch_slices.differentiate(launched, run) if keeps_each_entry else run(launched)
    )
    if args.sinks is not None:
        gradients[-1] = reference_backward.sink_gradient(args.sinks, args.lse, gradients[-1])
    return operands.conformed(gradients, backward_results(args.described()))


def differentiate(args: BackwardArgs[Tensor]) -> Sequence[Tensor]:
    """Returns the gradients of `args.differentiated()`."""
    deterministic = args.must_be_deterministic
    if deterministic and args.learned:
        torch_private.alert_not_deterministic(
            "ext::flex_attn_backward, for the gradients of tensors that the score_mod captures,"
        )
    return RUNNERS[deterministic](args)
