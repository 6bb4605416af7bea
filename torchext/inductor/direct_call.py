"""Has Inductor's code call attention around the dispatcher, since the host bounds decoding."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torchext.attention.op import DIRECT_CALL, FLEX_ATTN
from torchext.runtime import torch_private


@contextlib.contextmanager
def calling_attention_directly() -> Iterator[None]:
    """Changes our op's lowering for one compile, so that other backends never see the change."""
    op, lowerings = FLEX_ATTN.overload, torch_private.lowerings
    if op not in lowerings:  # as Inductor itself does when it first meets the op
        constraint = torch_private.constrain_to_fake_tensors
        torch_private.make_fallback(op, constraint, warn=False, override_decomp=True)
    as_fallback = lowerings[op]

    def lower(*args: Any, **kwargs: Any) -> Any:
        results = as_fallback(*args, **kwargs)
        torch_private.rename_fallback_call(results, DIRECT_CALL)
        return results

    lowerings[op] = lower
    try:
        yield
    finally:
        lowerings[op] = as_fallback
