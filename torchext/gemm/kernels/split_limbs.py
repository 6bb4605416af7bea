"""Copies integer operands into what the GEMMs read: a K-major matrix of bytes for each limb."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchext.gemm.examples import integer_operands
from torchext.gemm.integer_args import I8DotArgs, IntDotArgs
from torchext.runtime.checks import check_sizes
from torchext.runtime.kernel import CPP_TYPES, Example, Grid, Kernel
from torchext.runtime.params import I64, Pointer, Struct
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import ceil_div, maximum, minimum, round_up
from torchext.runtime.strided import coalesced, strided_params
from torchext.runtime.tensor_meta import TensorMeta, contiguous

_THREADS = 256
_MAX_USE_WORDS = 256  # as in LimbUse


class Limbs(NamedTuple):
    """An operand as a GEMM reads it."""

    lowest: TensorMeta  # [..., rows, K], in bytes
    dtype: torch.dtype  # of the operand, which has a limb for each byte
    limb_bytes: int = 0  # from one limb to the next
    use: Pointer | None = None  # words that say which limbs are needed
    use_words: int = 0

    def use_params(self) -> Struct:
        return {"found": self.use, "words": self.use_words}


class _Split:
    """The copy of one operand, which leaves out what is broadcast."""

    def __init__(self, operand: TensorMeta) -> None:
        self.operand, self.limbs = operand, operand.dtype.itemsize
        (*outer, k_size), strides = operand.shape, operand.broadcast_strides
        own = [size if stride else 1 for size, stride in zip(outer, strides, strict=False)]
        merged = coalesced({"source": operand.view([*own, k_size], strides)})
        self.source = merged["source"].batched()
        *self.batch, rows, _ = self.source.shape
        self.vectors = maximum(1, ceil_div(k_size, 16))
        self.limb = contiguous([*own, 16 * self.vectors], torch.uint8, operand.device)
        self.limb_bytes = math.prod(self.limb.shape)

        max_vectors = _THREADS
        if 0 < self.source.strides[-2] < self.source.strides[-1]:
            # Transposing, a warp reads and writes whole sectors, if the values are wide enough.
            max_vectors = 2 if self.limbs <= 2 else 4
        chunk_vectors = minimum(self.vectors, max_vectors)
        self.log2_chunk_vectors = next(n for n in range(9) if chunk_vectors <= 2**n)
        self.k_chunks = ceil_div(self.vectors, 2**self.log2_chunk_vectors)
        self.m_chunks = ceil_div(rows, _THREADS >> self.log2_chunk_vectors)
        self.chunks = math.prod(self.batch) * self.m_chunks * self.k_chunks
        self.use_words, self.ctas = 0, self.chunks
        if self.limbs > 1:  # each CTA reports in one byte
            self.use_words = minimum(ceil_div(self.chunks, 4), _MAX_USE_WORDS)
            self.ctas = 4 * self.use_words
        self.bytes = round_up(self.limbs * self.limb_bytes + 4 * self.use_words, 128)

    def params(self, target: Pointer) -> Struct:
        return {
            "batches": {"sizes": self.batch},
            "source": strided_params(self.source, len(self.batch)),
            "limbs": target,
            "limb_bytes": I64(self.limb_bytes),
            "rows": self.source.shape[-2],
            "k_size": self.source.shape[-1],
            "vectors": self.vectors,
            "log2_chunk_vectors": self.log2_chunk_vectors,
            "k_chunks": self.k_chunks,
            "m_chunks": self.m_chunks,
            "chunks": self.chunks,
            "ctas": self.ctas,
            "is_aligned": self.source.has_aligned_rows(),
        }

    def result(self, target: Pointer) -> Limbs:
        *outer, k_size = self.operand.shape
        lowest = self.limb._replace(slot=target.slot, offset=target.offset)
        return Limbs(
            lowest=lowest.expanded([*outer, maximum(k_size, 1)]),
            dtype=self.operand.dtype,
            limb_bytes=self.limb_bytes,
            use=Pointer(target.slot, target.offset + self.limbs * self.limb_bytes),
            use_words=self.use_words,
        )


@dataclass
class SplitLimbs(Kernel):
    name = "ext_split_limbs"
    summary = "Splits wide integers into bytes, and makes K contiguous"
    header, struct = "gemm/split_limbs.cuh", "SplitLimbs"

    splits: list[_Split]
    targets: list[Pointer]

    @classmethod
    def add_to(
        cls,
        plan: Plan,
        op: str,
        operands: Sequence[TensorMeta],
        can_read: Callable[[TensorMeta], bool],
    ) -> list[Limbs]:
        """Takes [..., rows, K] operands. They share a launch and a buffer, to spare the host."""
        results = [Limbs(each, each.dtype) for each in operands]
        splits = {i: _Split(each) for i, each in enumerate(operands) if not can_read(each)}
        if not splits:
            return results
        check_sizes(op, {"the number of chunks": sum(each.chunks for each in splits.values())})
        buffer = plan.workspace([sum(each.bytes for each in splits.values())], torch.uint8)
        target, targets = Pointer.to(buffer), []
        for i, split in splits.items():
            results[i] = split.result(target)
            targets.append(target)
            target = Pointer(target.slot, target.offset + split.bytes)
        plan.launch(cls(list(splits.values()), targets))
        return results

    def instantiation(self) -> str:
        operands = (
            f"SplitOperand<{CPP_TYPES[each.operand.dtype]}, {len(each.batch)}>"
            for each in self.splits
        )
        return f"{self.struct}<{', '.join(operands)}>"

    def params(self) -> Struct:
        first, *others = map(_Split.params, self.splits, self.targets)
        return {"first": first, "second": others[0]} if others else first

    def grid(self) -> Grid:
        return Grid(ctas=sum(each.ctas for each in self.splits), threads=_THREADS)

    @staticmethod
    def examples(sms: int) -> Iterator[Example]:
        a, b = integer_operands(torch.int8, m=70, n=90, k=160)
        yield Example("row-major b", "i8_dot", I8DotArgs(a, b.contiguous()))
        wide = integer_operands(torch.int64, m=70, n=90, k=50)
        yield Example("int64", "int_dot", IntDotArgs(*wide))
