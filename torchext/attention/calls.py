"""What the public attention functions share: reading their keywords, and reaching the op."""

import numbers
from collections.abc import Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor

from torchext.attention import dropout, limits, op
from torchext.attention.args import FP8, UNBOUNDED, Wanted
from torchext.attention.mods.recorder import UnsupportedModError
from torchext.attention.traced import Given, Mod, with_mods
from torchext.runtime import device as devices
from torchext.runtime import driver
from torchext.runtime.dynamo_marks import assume_constant_result, never_traced
from torchext.runtime.torch_private import are_functorch_transforms_active, is_any_autocast_enabled

Window = tuple[int | None, int | None]


def number(name: str, value: Any) -> Any:
    if isinstance(value, (float, int, torch.SymFloat, torch.SymInt)):
        return value
    is_scalar = isinstance(value, Tensor) and value.numel() == 1 and not value.requires_grad
    if is_scalar or isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"{name} must be a number, but is a {type(value).__name__}")


def flag(name: str, value: Any) -> bool:
    if isinstance(value, Tensor) or value not in (False, True):
        raise ValueError(f"{name} must be a bool, but is {value!r}")
    return bool(value)


def window_arguments(window: Window | None) -> dict[str, int]:
    if window is None:
        return {}
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), but is {window!r}")
    for side in window:
        if side is not None and not isinstance(side, (numbers.Integral, torch.SymInt)):
            raise TypeError(f"window's sides must be integers or None, but it is {window!r}")
        if side is not None and side < 0:
            raise ValueError(
                f"window's sides must be 0 or more, or None for no bound, but it is {window!r}"
            )
    left, right = (UNBOUNDED if side is None else side for side in window)
    return {"window_left": left, "window_right": right}


def tensor_arguments(**tensors: Any) -> dict[str, Any]:
    """Keeps those that are given, in types that the op takes."""
    options: dict[str, Any] = {}
    for name, tensor in tensors.items():
        if tensor is not None:
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"{name} must be a tensor or None, but is a {type(tensor).__name__}"
                )
            options[name] = tensor
    if "kv_lengths" in options and options["kv_lengths"].dtype not in (torch.int32, torch.int64):
        options["kv_lengths"] = options["kv_lengths"].double().ceil().clamp(0, 2**31).long()
    if "sinks" in options and not options["sinks"].is_floating_point():
        options["sinks"] = options["sinks"].float()
    return options


def dropout_arguments(dropout_p: float, device: torch.device) -> dict[str, Any]:
    if not dropout_p:
        return {}
    dropout_p = float(number("dropout_p", dropout_p))
    return {"dropout_p": dropout_p, "seed": dropout.new_seed(device) if dropout_p > 0 else None}


def autocast(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    if not (is_any_autocast_enabled() and torch.is_autocast_enabled(q.device.type)):
        return q, k, v
    dtype = torch.get_autocast_dtype(q.device.type)
    return [t if t.dtype in (torch.float64, FP8) else t.to(dtype) for t in (q, k, v)]


def _find_limitation(device: torch.device, *dtype_and_dims: Any) -> str | None:
    if gpu := devices.gpu_of(device):
        return limits.limitation(gpu, *dtype_and_dims)
    return None if device.type == "cpu" else f"there is no kernel for the device {device}"


@assume_constant_result
def _limitation(device: torch.device, dtype: torch.dtype, qk_dim: int, v_dim: int) -> str | None:
    """The answer is kept with the plans, since it holds as long as they do."""
    known, _ = driver.selections(device, dtype, qk_dim, v_dim)
    if not known:
        known.append(_find_limitation(device, dtype, qk_dim, v_dim))
    return known[0]


@never_traced
def _attend_now(
    given: Given, score_mod: Mod | None, mask_mod: Mod | None, wanted: Wanted
) -> Sequence[Tensor] | str:
    if are_functorch_transforms_active():
        return "the kernels do not follow torch.func transforms"
    try:
        args = with_mods(given, score_mod, mask_mod)
    except UnsupportedModError as error:
        return error.summary
    return op.attend(args, wanted)


def run_op(
    given: Given, score_mod: Mod | None, mask_mod: Mod | None, wanted: Wanted
) -> Sequence[Tensor] | str:
    """Returns the op's results, or why it cannot take the mods or the present transform."""
    if torch.compiler.is_dynamo_compiling():
        from torchext.attention import in_dynamo  # which imports Dynamo

        return in_dynamo.attend(given, score_mod, mask_mod, wanted)
    return _attend_now(given, score_mod, mask_mod, wanted)


def try_kernels(
    given: Given, score_mod: Mod | None, mask_mod: Mod | None, wanted: Wanted
) -> Sequence[Tensor] | str:
    """As `run_op`, but it also gives the reason if `ext::flex_attn` has no kernel for the call."""
    q = given["q"]
    # Under Dynamo, `index` makes the dims constants.
    reason = _limitation(q.device, q.dtype, index(q.shape[3]), index(given["v"].shape[3]))
    return reason or run_op(given, score_mod, mask_mod, wanted)
