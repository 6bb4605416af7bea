"""Plans `i8_quantize`."""

import math

from torchext.integer.problem import quantize_results
from torchext.runtime import strided
from torchext.runtime.device import Gpu
from torchext.runtime.launch import Plan, Pointer, i32
from torchext.runtime.planning import TYPE_NAMES, PlanBuilder
from torchext.runtime.specs import Spec, ceil_div, has_aligned_rows

_BYTES_HELD_BY_A_WARP = 2048
_THREADS_ON_A_MULTIPROCESSOR = 1024


def plan(gpu: Gpu, x: Spec, scale: Spec | None) -> Plan:
    builder = PlanBuilder(gpu, {"x": x, "scale": scale})
    q, scales = map(builder.buffer, quantize_results(x, scale))
    rows, columns = math.prod(x.shape[:-1]), x.shape[-1]
    strided.check_sizes("i8_quantize", {"the number of rows": rows, "a row's length": columns})
    if not rows:
        return builder.plan
    inputs = strided.merged({n: strided.expanded(t, x.shape) for n, t in builder.inputs.items()})
    inputs = {name: strided.as_stack(strided.unsqueezed(t, -2)) for name, t in inputs.items()}
    shape, row_bytes = inputs["x"].spec.shape[:-2], columns * x.dtype.itemsize
    warps = next((n for n in (1, 2, 4, 8) if n * _BYTES_HELD_BY_A_WARP >= row_bytes), 16)
    rows_per_block = 4 if warps == 1 else 1
    threads = 32 * warps * rows_per_block
    builder.launch(
        "ext_quantize_rows",
        "common/quantize_rows.cuh",
        "QuantizeRows",
        "",
        {
            "Element": TYPE_NAMES[x.dtype],
            "Scale": TYPE_NAMES[scale.dtype] if scale else "f32",
            "kBatchDims": len(shape),
            "kWarps": warps,
            "kAligned": has_aligned_rows(x) and row_bytes % 16 == 0,
            "kGivenScales": scale is not None,
        },
        (
            i32(*shape),
            *(strided.strided(inputs.get(name), len(shape)) for name in ("x", "scale")),
            Pointer(q.slot),
            Pointer(scales.slot),
            *i32(rows, columns),
        ),
        ceil_div(rows, rows_per_block),
        threads,
        resident=_THREADS_ON_A_MULTIPROCESSOR // threads,
    )
    return builder.plan
