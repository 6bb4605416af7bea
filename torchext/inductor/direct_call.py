"""Has Inductor's code call attention around the dispatcher, since the host bounds decoding."""

import functools
from typing import Any

from torch._inductor import lowering

from torchext.attention import op


@functools.cache
def register() -> None:
    """Only our own op's entry in Inductor's table changes."""
    lowering.make_fallback(
        op.flex_attn, lowering.constrain_to_fake_tensors, warn=False, override_decomp=True
    )
    as_fallback = lowering.lowerings[op.flex_attn]

    def lower(*args: Any, **kwargs: Any) -> Any:
        results = as_fallback(*args, **kwargs)
        (kernel,) = results[0].data.data.inputs
        kernel.python_kernel_name = op.DIRECT_CALL
        return results

    lowering.lowerings[op.flex_attn] = lower
