"""Plans `i8_dot`, `i8_scaled_dot` and `int_dot`."""

import math

import torch

from torchext.integer import tiles
from torchext.integer.planes import Planes, planes_of
from torchext.integer.problem import Product, product_result
from torchext.runtime import strided
from torchext.runtime.device import Gpu
from torchext.runtime.launch import Field, Plan, TensorMap, i32, i64
from torchext.runtime.planning import MOST_EVICTED_FIRST, TYPE_NAMES, Config, Placed, PlanBuilder
from torchext.runtime.specs import has_aligned_rows

_OF_A = ("a_scale", "a_zero_point")
_OF_B = ("b_scale", "bias", "b_sums")
_LIKE_THE_RESULT = ("out", "acc", "a_scale", "b_scale", "bias", "a_zero_point", "b_sums")
_BAND_ROWS = 2048  # makes the tiles in flight a near-square, whose operands L2 holds


def plan(gpu: Gpu, product: Product) -> Plan:
    builder = PlanBuilder(gpu, product.inputs())
    out = builder.buffer(product_result(product))
    if 0 in out.spec.shape:
        return builder.plan
    tensors = _as_matrices({"out": out} | builder.inputs)
    *batch, m, n = tensors["out"].spec.shape
    k = product.a.shape[-1]
    strided.check_sizes(product.op, {"M": m, "N": n, "K": k})
    operands = (
        strided.expanded(tensors["a"], [*batch, m, k]),
        strided.expanded(strided.transposed(tensors["b"]), [*batch, n, k]),
    )
    a, b = planes_of(builder, product.op, operands)

    # A column of b stands for all of them while batches are merged with each other, and with rows.
    column = strided.view(
        b.lowest, [*batch, m, n], [*b.lowest.strides[:-2], 0, b.lowest.strides[-2]]
    )
    tensors = strided.merged(tensors | {"a": a.lowest, "b": column})
    of_b = [tensors[name] for name in ("b", *_OF_B) if name in tensors]
    if any(len(tensor.strides) == 1 or tensor.strides[-2] for tensor in of_b):
        tensors = {name: strided.unsqueezed(tensor, -2) for name, tensor in tensors.items()}
    tensors = {name: strided.as_stack(tensor) for name, tensor in tensors.items()}
    *batch, m, _ = tensors["out"].spec.shape
    *batch_strides, _, n_stride = tensors.pop("b").strides
    a = a._replace(lowest=tensors.pop("a"))
    b = b._replace(
        lowest=strided.view(b.lowest, [*batch, n, max(k, 1)], [*batch_strides, n_stride, 1])
    )
    if m <= tiles.FEW and n > m:
        transposed = {name: strided.transposed(tensor) for name, tensor in tensors.items()}
        _Kernel(builder, product.op, b, a, transposed, is_swapped=True).launch()
    else:
        _Kernel(builder, product.op, a, b, tensors, is_swapped=False).launch()
    return builder.plan


def _as_matrices(tensors: dict[str, Placed]) -> dict[str, Placed]:
    """Vectors become a row or a column, and all but the operands get the result's shape."""
    a, b = tensors.pop("a"), tensors.pop("b")
    tensors = {name: strided.expanded(t, tensors["out"].spec.shape) for name, t in tensors.items()}
    for operand, dim in ((b, -1), (a, -2)):
        if len(operand.strides) == 1:
            tensors = {name: strided.unsqueezed(t, dim) for name, t in tensors.items()}
    return tensors | {"a": a, "b": strided.unsqueezed(b, -1) if len(b.strides) == 1 else b}


class _Kernel:
    """The launch that computes left x right^T."""

    def __init__(
        self,
        builder: PlanBuilder,
        op: str,
        left: Planes,
        right: Planes,
        tensors: dict[str, Placed],
        is_swapped: bool,
    ) -> None:
        self.builder, self.left, self.right, self.tensors = builder, left, right, tensors
        self.is_swapped, self.is_scaled = is_swapped, "a_scale" in tensors
        out = tensors["out"].spec
        *self.batch, rows, columns = out.shape
        size = out.dtype.itemsize
        self.is_aligned = not is_swapped and columns * size % 16 == 0 and has_aligned_rows(out)
        of_a, of_b = (sum(name in tensors for name in names) for names in (_OF_A, _OF_B))
        self.work = tiles.Work(
            math.prod(self.batch),
            rows,
            columns,
            depth=left.lowest.spec.shape[-1],
            has_limbs=left.dtype.itemsize + right.dtype.itemsize > 2,
            has_acc="acc" in tensors,
            is_wide=size == 8,
            can_hold=self.is_aligned and self.is_scaled and size == 2,
            vectors=(of_b, of_a) if is_swapped else (of_a, of_b),
        )
        self.tile = tiles.choose(builder.gpu, self.work)
        self.down, self.across = self.tile.grid(self.work)
        self.tiles = self.work.batches * self.down * self.across
        strided.check_sizes(op, {"the number of tiles": self.tiles})

    def launch(self) -> None:
        gpu, tile = self.builder.gpu, self.tile
        cluster, operands = tile.sharers * tile.parts, (self.left, self.right)
        generation = tiles.generation(gpu)
        if generation == "sm80":
            sources, blocks = tuple(map(self.portable_source, operands)), self.tiles
        else:
            sources = self.tma_sources()
            if generation == "sm90":
                sources += (self.outbox_map(),)
            resident = self.tiles if tile.parts > 1 else gpu.multiprocessors // cluster
            blocks = min(self.tiles, resident) * cluster
        self.builder.launch(
            f"ext_integer_product_{generation}",
            f"{generation}/integer_product.cuh",
            f"{generation}::IntegerProduct",
            "",
            self.config(),
            (*sources, self.problem()),
            blocks,
            tile.threads,
            tile.shared_bytes,
            cluster,
        )

    def config(self) -> Config:
        def type_of(name: str, otherwise: torch.dtype = torch.float32) -> str:
            tensor = self.tensors.get(name)
            return TYPE_NAMES[tensor.spec.dtype if tensor else otherwise]

        return self.tile.config | {
            "Left": TYPE_NAMES[self.left.dtype],
            "Right": TYPE_NAMES[self.right.dtype],
            "Out": type_of("out"),
            "AScale": type_of("a_scale"),
            "BScale": type_of("b_scale"),
            "Bias": type_of("bias"),
            "ZeroPoint": type_of("a_zero_point", torch.int32),
            "kRows": self.tile.rows,
            "kColumns": self.tile.columns,
            "kSharedBytes": self.tile.shared_bytes,
            "kBatchDims": len(self.batch),
            "kSwapped": self.is_swapped,
            "kAligned": self.is_aligned,
            "kInitial": "acc" in self.tensors,
            "kScaled": self.is_scaled,
            "kBias": "bias" in self.tensors,
            "kZeroPoint": "a_zero_point" in self.tensors,
        }

    def problem(self) -> Field:
        work = self.work
        band = min(self.down, _BAND_ROWS // (self.tile.rows * self.tile.sharers))
        return (
            i32(*self.batch),
            *i32(work.rows, work.columns, work.depth, self.tiles, self.down, self.across, band),
            self.left.use,
            self.right.use,
            *(strided.strided(self.tensors.get(n), len(self.batch)) for n in _LIKE_THE_RESULT),
        )

    def portable_source(self, operand: Planes) -> Field:
        *outer, _ = operand.lowest.spec.shape
        strides = [*operand.lowest.strides[:-1], operand.plane_bytes]
        limbs = strided.view(operand.lowest, [*outer, operand.dtype.itemsize], strides)
        return strided.strided(limbs, len(self.batch))

    def outbox_map(self) -> Field:
        if not self.tile.config["kHolds"]:
            return ()
        work, row = self.work, 2 * self.work.columns
        sizes = work.columns, work.rows, work.batches
        return TensorMap(self.tensors["out"].slot, 2, sizes, (row, row * work.rows), (64, 16, 1))

    def tma_sources(self) -> tuple[Field, ...]:
        tile = self.tile
        # A band's tiles read a part of `right` together, and then do not come back to it.
        return (
            self.tma_source(self.left, tile.rows, is_kept=self.across > 1),
            self.tma_source(self.right, tile.columns // tile.sharers, is_kept=False),
        )

    def tma_source(self, operand: Planes, box_rows: int, is_kept: bool) -> Field:
        """All batch dimensions share one of the map's, which steps by their strides' divisor."""
        *batch_strides, row_stride, _ = operand.lowest.strides
        *_, rows, depth = operand.lowest.spec.shape
        box_rows = min(box_rows, rows)
        unit = math.gcd(*batch_strides)
        steps = [stride // (unit or 1) for stride in batch_strides]
        last = sum((size - 1) * step for size, step in zip(self.batch, steps, strict=True))
        tensor_map = TensorMap(
            operand.lowest.slot,
            1,
            (depth, rows, operand.dtype.itemsize, last + 1),
            (row_stride, operand.plane_bytes, unit),
            (128, box_rows, 1, 1),
            operand.lowest.offset,
        )
        is_shared = any(n > 1 and not step for n, step in zip(self.batch, steps, strict=True))
        is_small = self.work.batches * rows * depth <= MOST_EVICTED_FIRST
        is_passing = not (is_kept or is_shared or self.work.has_limbs)
        return tensor_map, i64(*steps), *i32(box_rows, is_passing and is_small)
