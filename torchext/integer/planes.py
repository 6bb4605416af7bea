"""Gets operands into the form that the product kernels read: planes of bytes, K contiguous."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchext.integer.tiles import generation
from torchext.runtime import strided
from torchext.runtime.device import Gpu
from torchext.runtime.launch import NULL, Field, Pointer, i32, i64
from torchext.runtime.planning import TYPE_NAMES, Placed, PlanBuilder
from torchext.runtime.specs import ceil_div, contiguous, has_aligned_rows

_THREADS = 256
_MOST_USE_WORDS = 256  # as in LimbUse


class Planes(NamedTuple):
    lowest: Placed  # [..., rows, K], with strides in bytes
    dtype: torch.dtype  # of the operand, which has a plane for each byte
    plane_bytes: int = 0
    use: Field = (NULL, *i32(0))  # a LimbUse


def _is_readable(gpu: Gpu, operand: Placed) -> bool:
    spec = operand.spec
    if spec.dtype.itemsize > 1 or spec.shape[-1] == 0 or not has_aligned_rows(spec):
        return False
    if generation(gpu) == "sm80":  # cp.async takes six more instructions for a part of a piece
        return spec.shape[-1] % 16 == 0
    # TMA finds a batch by one 32-bit coordinate.
    batches = list(zip(spec.shape[:-2], operand.strides, strict=False))
    step = math.gcd(*(stride for _, stride in batches)) or 1
    return sum((size - 1) * stride for size, stride in batches) // step < 2**31


class _Split:
    """The copy of one operand, which leaves out what is broadcast."""

    def __init__(self, operand: Placed) -> None:
        self.operand, self.limbs = operand, operand.spec.dtype.itemsize
        *outer, depth = operand.spec.shape
        own = [size if stride else 1 for size, stride in zip(outer, operand.strides, strict=False)]
        source = strided.view(operand, [*own, depth], operand.strides)
        self.source = strided.as_stack(strided.merged({"source": source})["source"])
        *self.batches, rows, _ = self.source.spec.shape
        pieces = max(1, ceil_div(depth, 16))
        self.plane = contiguous([*own, 16 * pieces], torch.uint8, operand.spec.device)
        self.plane_bytes = math.prod(self.plane.shape)

        is_transposed = 0 < self.source.strides[-2] < self.source.strides[-1]
        # Transposing, a warp reads and writes whole sectors, if the values are wide enough.
        widest = _THREADS if not is_transposed else 2 if self.limbs <= 2 else 4
        log2_pieces = (min(pieces, widest) - 1).bit_length()
        across, down = ceil_div(pieces, 1 << log2_pieces), ceil_div(rows, _THREADS >> log2_pieces)
        self.chunks = math.prod(self.batches) * down * across
        self.use_words = min(ceil_div(self.chunks, 4), _MOST_USE_WORDS) * (self.limbs > 1)
        self.blocks = 4 * self.use_words or self.chunks
        self.sizes = i32(rows, depth, pieces, log2_pieces, across, down, self.chunks, self.blocks)
        self.bytes = ceil_div(self.limbs * self.plane_bytes + 4 * self.use_words, 128) * 128

    def kernel_type(self) -> str:
        return f"SplitOperand<{TYPE_NAMES[self.operand.spec.dtype]}, {len(self.batches)}>"

    def parameter(self, target: Pointer) -> Field:
        return (
            i32(*self.batches),
            strided.strided(self.source, len(self.batches)),
            target,
            *i64(self.plane_bytes),
            *self.sizes,
            *i32(has_aligned_rows(self.source.spec)),
        )

    def planes(self, target: Pointer) -> Planes:
        *outer, depth = self.operand.spec.shape
        lowest = Placed(target.slot, self.plane, target.offset)
        use = Pointer(target.slot, target.offset + self.limbs * self.plane_bytes)
        return Planes(
            strided.expanded(lowest, [*outer, max(depth, 1)]),
            self.operand.spec.dtype,
            self.plane_bytes,
            (use, *i32(self.use_words)),
        )


def planes_of(builder: PlanBuilder, op: str, operands: Sequence[Placed]) -> list[Planes]:
    """Each operand is [..., rows, K]. They share a launch and a buffer, to spare the host."""
    planes = [Planes(operand, operand.spec.dtype) for operand in operands]
    splits = {i: _Split(x) for i, x in enumerate(operands) if not _is_readable(builder.gpu, x)}
    if not splits:
        return planes
    strided.check_sizes(op, {"the number of chunks": sum(s.chunks for s in splits.values())})
    buffer = builder.workspace([sum(split.bytes for split in splits.values())], torch.uint8)
    offset, parameters = 0, []
    for i, split in splits.items():
        planes[i] = split.planes(Pointer(buffer.slot, offset))
        parameters.append(split.parameter(Pointer(buffer.slot, offset)))
        offset += split.bytes
    builder.launch(
        "ext_split_limbs",
        "common/split_limbs.cuh",
        f"SplitLimbs<{', '.join(split.kernel_type() for split in splits.values())}>",
        "",
        {},
        tuple(parameters),
        sum(split.blocks for split in splits.values()),
        _THREADS,
    )
    return planes
