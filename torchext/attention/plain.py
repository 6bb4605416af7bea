"""The shortest way to the kernels, for eager inference with no option but a causal mask.

The host bounds `generate`, and most of its time in a call goes to the op's many arguments.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from torch import Tensor

from torchext.attention import forward, limits, op
from torchext.attention.args import AttentionArgs
from torchext.runtime import device as devices
from torchext.runtime.args import OpArgs, T, TensorArg
from torchext.runtime.dynamo_marks import never_traced
from torchext.runtime.plan import Plan
from torchext.runtime.runner import Outcome, Runner
from torchext.runtime.tensor_meta import TensorMeta
from torchext.runtime.torch_private import is_any_autocast_enabled


@dataclass(eq=False)
class _PlainArgs(OpArgs[T]):
    q: Annotated[T, TensorArg("bh..")]
    k: Annotated[T, TensorArg("bh..")]
    v: Annotated[T, TensorArg("bh..")]
    scale: float | None
    causal: bool


def _decline(args: _PlainArgs[Tensor]) -> Sequence[Tensor]:
    return ()


def _plan(plan: Plan, args: _PlainArgs[TensorMeta]) -> Outcome:
    if limits.limitation(plan.gpu, args.q.dtype, args.q.shape[3], args.v.shape[3]):
        return _decline
    plan.is_host_bound = True
    outcome = forward.plan_forward(plan, AttentionArgs(**vars(args)), wanted="out")
    return outcome if isinstance(outcome, list) else _decline


_RUNNER = Runner("flex_attn", _PlainArgs, _plan)


@never_traced
def try_attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool) -> Tensor | None:
    """Returns None for a call that needs the whole op."""
    gpu = devices.gpu_of(q.device)
    if not gpu or gpu.limitation or not (scale is None or isinstance(scale, float)):
        return None
    if is_any_autocast_enabled() or op.needs_dispatcher((q, k, v)):
        return None
    results = _RUNNER(_PlainArgs(q, k, v, scale, causal))
    return results[0] if results else None
