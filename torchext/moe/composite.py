"""`ext::moe`, which the backend puts in a graph. A compiler sees through it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from torchext.moe.api import run_layer
from torchext.moe.parallel import Operands
from torchext.moe.routing import Activation
from torchext.runtime.args import OpArgs, T, TensorArg
from torchext.runtime.autocast import working_dtype
from torchext.runtime.checks import HALVES
from torchext.runtime.op import define_composite


@dataclass(eq=False)
class LayerArgs(OpArgs[T]):
    """Those of `torchext.moe`, with the activation as `ext::moe_activate` takes it."""

    x: Annotated[T, TensorArg("..")]
    gate_up: Annotated[T, TensorArg("...")]
    down: Annotated[T, TensorArg("...")]
    expert_ids: Annotated[T, TensorArg("..")]
    expert_weights: Annotated[T, TensorArg("..")]
    gate_up_bias: Annotated[T | None, TensorArg("..")]
    down_bias: Annotated[T | None, TensorArg("..")]
    function: str
    layout: str
    constants: Sequence[float]
    out_dtype: torch.dtype


def _run(args: LayerArgs[Tensor]) -> Tensor:
    """Weights of more than 16 bits take autocast's type."""
    dtype = args.gate_up.dtype
    dtype = dtype if dtype in HALVES else working_dtype(args.x.device, dtype)
    operands = Operands(
        x=args.x.to(dtype),
        expert_ids=args.expert_ids,
        expert_weights=args.expert_weights,
        gate_up=args.gate_up.to(dtype),
        down=args.down.to(dtype),
        gate_up_bias=args.gate_up_bias,
        down_bias=args.down_bias,
    )
    activation = Activation(args.function, args.layout, args.constants)
    return run_layer(operands, activation, fast=False).to(args.out_dtype)


MOE = define_composite("moe", LayerArgs, _run)
