"""Turns the tensors that a checkpoint stores for a matrix into the standard form.

They may be on the meta device, which checks all but their values.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchext.checkpoints.schemes import Scheme
from torchext.quant.standard import (
    FORMS,
    QuantizedWeight,
    check_weight,
    pack_nibbles,
    unpack_nibbles,
)

_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]
# Activations stay in 16 bits, so their scales have no use.
_UNUSED = {"input_scale", "input_zero_point", "input_global_scale", "activation_scale"}
_UNUSED |= {"output_scale", "k_scale", "v_scale", "weight_shape"}


class _Tensors:
    """Remembers what was taken, since a tensor that is left over may change the meaning."""

    def __init__(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        self.name, self.left = name, {k: t for k, t in tensors.items() if k not in _UNUSED}

    def take(self, *names: str) -> Tensor:
        found = next((name for name in names if name in self.left), None)
        if found is None:
            raise ValueError(f"{self.name}: {names[0]} is missing")
        return self.left.pop(found)

    def take_words(self, name: str) -> Tensor:
        words = self.take(name)
        if words.dtype != torch.int32 or words.ndim != 2:
            found = f"{words.dtype} of shape {list(words.shape)}"
            raise ValueError(f"{self.name}: {name} must be a matrix of int32, but is {found}")
        return words

    def require_values(self, name: str, expected: Tensor | int, meaning: str) -> None:
        found = self.left.pop(name, None)
        if found is not None and not found.is_meta and not (found.float() == expected).all():
            raise ValueError(f"{self.name}: {name} {meaning}, which its config does not say")


def _standard(tensors: _Tensors, scheme: Scheme) -> QuantizedWeight:
    form = FORMS[scheme.format]
    data = tensors.take(form.names["data"], "weight")
    scale = tensors.take(form.names["scale"], "weight_scale", "weight_scale_inv", "scale")
    if scheme.format == "mxfp4" and data.dtype in (torch.int8, torch.float4_e2m1fn_x2):
        data = data.view(torch.uint8)
    if scheme.per_tensor:
        if scale.numel() != 1:
            shape = list(scale.shape)
            raise ValueError(f"{tensors.name}: its scale must be one number, but has shape {shape}")
        scale = scale.reshape(1, 1).expand(*data.shape[:1], 1)
    elif scheme.format in ("fp8_row", "int8") and scale.ndim == 1:
        scale = scale[:, None]
    weight = QuantizedWeight(scheme.format, data, scale)
    if scheme.layout == "modelopt":
        return weight._replace(global_scale=1 / tensors.take("weight_scale_2").float().flatten())
    if scheme.format == "nvfp4":
        return weight._replace(global_scale=tensors.take("weight_global_scale").float().flatten())
    if scheme.has_zero_point:
        return weight._replace(zero_point=tensors.take("weight_zero_point"))
    tensors.require_values("weight_zero_point", 0, "is not zero")
    return weight


def _awq(tensors: _Tensors, scheme: Scheme) -> QuantizedWeight:
    def codes(name: str) -> Tensor:
        nibbles = unpack_nibbles(tensors.take_words(name)).unflatten(1, (-1, 8))
        return nibbles[..., _AWQ_NIBBLE_OF_COLUMN].flatten(1)

    data, zeros = pack_nibbles(codes("qweight").T), pack_nibbles(codes("qzeros")).T
    return QuantizedWeight("int4", data, tensors.take("scales").t(), zeros)


def _gptq(tensors: _Tensors, scheme: Scheme) -> QuantizedWeight:
    data, zeros = tensors.take_words("qweight").T, tensors.take_words("qzeros")
    if scheme.layout == "gptq":  # it stores one less
        zeros = pack_nibbles((unpack_nibbles(zeros) + 1) % 16)
    return QuantizedWeight("int4", data, tensors.take("scales").t(), zeros.T)


_READERS = {"awq": _awq, "gptq": _gptq, "gptq_v2": _gptq}


def _read_as(tensors: _Tensors, scheme: Scheme, shape: Sequence[int]) -> QuantizedWeight:
    name, weight = tensors.name, _READERS.get(scheme.layout, _standard)(tensors, scheme)
    check_weight(name, weight)
    if weight.shape != tuple(shape):
        shapes = f"{list(weight.shape)}, but the model needs {list(shape)}"
        raise ValueError(f"{name}: as {scheme.format}, its weight is {shapes}")
    if scheme.format == "int4":
        size, groups = scheme.group_size or shape[-1], weight.scale.shape[-1]
        if groups != max(shape[-1] // size, 1):
            raise ValueError(f"{name}: it has {groups} scales in a row, for groups of {size}")
        in_order = torch.arange(shape[-1], device=weight.data.device) // size
        for index_name in ("g_idx", "weight_g_idx"):
            tensors.require_values(index_name, in_order, "scatters the groups")
    if tensors.left:
        raise ValueError(f"{name}: {scheme.format} has no use for {sorted(tensors.left)}")
    return weight


def read_weight(
    name: str, tensors: Mapping[str, Tensor], schemes: Sequence[Scheme], shape: Sequence[int]
) -> QuantizedWeight:
    """Takes the first scheme that fits. `tensors` are by the last part of their keys."""
    reasons = []
    for scheme in schemes:
        try:
            return _read_as(_Tensors(name, tensors), scheme, shape)
        except ValueError as error:
            reasons.append(str(error))
    raise ValueError("; or ".join(dict.fromkeys(reasons)))
