"""Registers the ops that examine a mask once, for all the attention calls that share it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchext.attention import block_sources, reference
from torchext.attention.args import AttentionArgs, MaskArgs
from torchext.attention.checks import check_forward
from torchext.attention.kernels.block_sparsity import ListBlocks, Tile
from torchext.attention.mods import program
from torchext.attention.mods.evaluate import evaluate
from torchext.attention.problem import Problem
from torchext.runtime import device as devices
from torchext.runtime.args import T
from torchext.runtime.op import Op, define_composite
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Runner
from torchext.runtime.sizes import ceil_div
from torchext.runtime.tensor_meta import TensorMeta, contiguous

BLOCK = 128
_SPARE = 1  # row and column of blocks: a symbolic size that may be 1 costs a second graph
HUGE = -3e4  # a bias of twice this hides a score, as fp16's least number does


@dataclass(eq=False)
class BlockMaskArgs(MaskArgs[T]):
    """The arguments with which `create_block_mask` gets all eight lists, as PyTorch makes them."""

    q_block: int = BLOCK
    kv_block: int = BLOCK


def _as_attention(args: MaskArgs[TensorMeta], kind: str) -> AttentionArgs[TensorMeta]:
    """Checks the call as attention with that "score" or "mask" program. Nothing reads q, k or v."""
    if len(args.sizes) != 4 or any(size < 1 for size in args.sizes):
        raise ValueError(
            f"sizes must be the batch, heads, queries and keys, but is {list(args.sizes)}"
        )
    batch, heads, *lengths = args.sizes
    q, k = (contiguous((batch, heads, n, 1), torch.bfloat16, args.device) for n in lengths)
    mods: dict[str, Any] = {f"{kind}_program": args.program}
    attention = AttentionArgs(
        q=q, k=k, v=k, captures=args.captures, ints=args.ints, floats=args.floats, **mods
    )
    check_forward(attention)
    return attention


def _plan_lists(
    plan: Plan, args: MaskArgs[TensorMeta], block: Tile, padding_masks: bool, spare: int
) -> list[TensorMeta]:
    """Returns the counts and indices of the partial and the full blocks, by rows and by columns."""
    problem = Problem(plan, _as_attention(args, "mask"))
    rows = ceil_div(problem.q_len, block.rows) + spare
    columns = ceil_div(problem.kv_len, block.keys) + spare
    heads = problem.batch, problem.heads
    shapes = [(rows,), (rows, columns)] * 2 + [(columns,), (columns, rows)] * 2
    lists = [plan.workspace((*heads, *shape), torch.int32) for shape in shapes]
    blocks = block_sources.classify_blocks(
        problem, block, q_len=problem.q_len, padding_masks=padding_masks, spare=spare
    )
    plan.launch(ListBlocks(blocks, shape=(*heads, rows, columns), lists=lists))
    return lists


def _plan_block_mask(plan: Plan, args: BlockMaskArgs[TensorMeta]) -> list[TensorMeta]:
    return _plan_lists(plan, args, Tile(args.q_block, args.kv_block), padding_masks=True, spare=0)


def _plan_mask_blocks(plan: Plan, args: MaskArgs[TensorMeta]) -> list[TensorMeta]:
    return _plan_lists(plan, args, Tile(BLOCK, BLOCK), padding_masks=False, spare=_SPARE)[:4]


def _mask_blocks_results(args: MaskArgs[TensorMeta]) -> list[TensorMeta]:
    _as_attention(args, "mask")
    batch, heads, q_len, kv_len = args.sizes
    counts = batch, heads, ceil_div(q_len, BLOCK) + _SPARE
    shapes = [counts, (*counts, ceil_div(kv_len, BLOCK) + _SPARE)] * 2
    return [contiguous(shape, torch.int32, args.device) for shape in shapes]


def _at_every_position(args: MaskArgs[Tensor], kind: str) -> Tensor:
    """Evaluates the program at a score of zero. The result broadcasts to `args.sizes`."""
    at = reference.positions(args.sizes, args.device)
    score = at["q"].new_zeros((), dtype=torch.float32)
    if (parsed := program.parse(args.program, kind)) is None:
        return score if kind == "score" else score == 0
    captures = [table.detach() for table in args.captures or ()]
    inputs = at | {"score": score} if kind == "score" else at
    return evaluate(parsed, inputs, captures, args.ints or (), args.floats or ())


def _mask_blocks_reference(args: MaskArgs[Tensor]) -> Sequence[Tensor]:
    def in_blocks(mask: Tensor) -> Tensor:
        rows, keys = (-size % BLOCK + _SPARE * BLOCK for size in args.sizes[2:])
        padded = torch.nn.functional.pad(mask.expand(args.sizes), (0, keys, 0, rows))
        return padded.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK)).any(5).any(3)

    visible = _at_every_position(args, "mask")
    some_visible, some_masked = in_blocks(visible), in_blocks(~visible)
    results = []
    for listed in (some_visible & some_masked, some_visible & ~some_masked):
        order = listed.byte().argsort(dim=3, descending=True, stable=True)
        results += [listed.sum(3, dtype=torch.int32), order.int()]
    return results


def _hidden_row_fills(args: MaskArgs[Tensor]) -> Tensor:
    """Returns each row's largest bias if that is huge and negative, or else zero."""
    _as_attention(args.replace(device=devices.with_index(args.device)).described(), "score")
    bias = _at_every_position(args, "score")
    largest = bias[(None,) * (4 - bias.ndim)].amax(3)
    return torch.where(largest < HUGE, largest, 0.0)


list_blocks = Runner("mask_blocks", BlockMaskArgs, _plan_block_mask)
MASK_BLOCKS: Op[MaskArgs[Tensor]] = Op(
    name="mask_blocks",
    args=MaskArgs,
    returns="(Tensor, Tensor, Tensor, Tensor)",
    results=_mask_blocks_results,
    reference=_mask_blocks_reference,
    on_gpu=Runner("mask_blocks", MaskArgs, _plan_mask_blocks),
)
hidden_row_fills = define_composite("hidden_row_fills", MaskArgs, _hidden_row_fills)
