"""`QuantizedLinear`, and the module that holds quantised weights for it and for experts."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchext.gemm.grouped_args import ALL_ROWS
from torchext.gemm.op import RAGGED_MATMUL
from torchext.quant.formats import MXFP8
from torchext.quant.standard import (
    GemmOperands,
    QuantizedWeight,
    check_weight,
    quantize_weight,
    reinterpreted,
    rows_in_turn,
)
from torchext.runtime import torch_private
from torchext.runtime.autocast import in_working_dtype
from torchext.runtime.checks import HALVES
from torchext.runtime.tensor_meta import METADATA_QUERIES

STATE_VERSION = 1
_gemm = RAGGED_MATMUL.overload
_PRODUCTS = (F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__)


class WeightHolder(nn.Module):
    """Frozen weights, whose state dict has the standard form's names and types.

    Its buffers are bytes, which `.to(dtype)` leaves alone. Beside the standard scales it keeps
    those that the GEMMs read.
    """

    data_bytes: Tensor
    gemm_scale: Tensor | None
    row_scale_bits: Tensor | None
    quantize_activations: bool  # `ragged_matmul`'s quantize_x, which may be changed at any time

    def hold(self, weight: QuantizedWeight) -> None:
        """Takes one matrix, or [E, parts, N, K]. `multiply` gives a column of each part in turn."""
        check_weight(type(self).__name__, weight)
        tensors = weight.tensors()
        self.format, self.dtypes = weight.format, {f: each.dtype for f, each in tensors.items()}
        self.quantize_activations = weight.format in ("fp8_block", "fp8_row")
        for field, each in tensors.items():
            self._store(field, each)
        self._derive_buffers()

    def _store(self, field: str, tensor: Tensor) -> None:
        if field == "data" and tensor.ndim == 4:  # as `for_gemms` wants it
            stored = reinterpreted(tensor.transpose(1, 2), torch.uint8).transpose(1, 2)
        else:
            stored = reinterpreted(tensor, torch.uint8)
        self.register_buffer(f"{field}_bytes", stored, persistent=False)

    def _derive_buffers(self) -> None:
        weight = self.quantized_weight()
        if weight.data.ndim == 2:
            weight = weight.select(None, None)
        data, self.gemm_format, scale, row_scale = weight.for_gemms()
        self.gemm_dtype, self.per_byte = data.dtype, weight.shape[-1] // data.shape[-1]
        self.register_buffer("gemm_scale", scale, persistent=False)
        bits = None if row_scale is None else row_scale.view(torch.int32)
        self.register_buffer("row_scale_bits", bits, persistent=False)

    def quantized_weight(self) -> QuantizedWeight:
        views = {f: getattr(self, f"{f}_bytes").view(dtype) for f, dtype in self.dtypes.items()}
        return QuantizedWeight(self.format, **views)

    def gemm_operands(self) -> GemmOperands:
        data, bits = self.data_bytes, self.row_scale_bits
        return GemmOperands(
            data=(data[None] if data.ndim == 2 else rows_in_turn(data)).view(self.gemm_dtype),
            format=self.gemm_format,
            scale=self.gemm_scale,
            row_scale=None if bits is None else bits.view(torch.float32),
        )

    def multiply(
        self, x: Tensor, offs: Tensor, bias: Tensor | None, swiglu: Sequence[float] | None = None
    ) -> Tensor:
        data, format, scale, row_scale = self.gemm_operands()
        if x.shape[1] != data.shape[2] * self.per_byte:
            raise ValueError(
                f"x has {x.shape[1]} features, but the weight takes {data.shape[2] * self.per_byte}"
            )
        if padding := -x.shape[1] % MXFP8.block_size:  # the GEMMs take whole blocks
            x = F.pad(x, (0, padding))
            data = F.pad(data.view(torch.uint8), (0, padding // self.per_byte)).view(data.dtype)
        return _gemm(
            x,
            data.mT,
            offs,
            w_scale=scale,
            bias=bias,
            swiglu=swiglu,
            format=format,
            row_scale=row_scale,
            quantize_x=self.quantize_activations,
        )

    def standard_tensors(self) -> dict[str, Tensor]:
        weight = self.quantized_weight()
        return {weight.form.names[field]: each for field, each in weight.tensors().items()}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: each for name, each in self.standard_tensors().items()})
        if metadata := torch_private.state_metadata(destination):
            metadata[prefix[:-1]] = {"version": STATE_VERSION, "format": self.format}
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        stored = metadata.get("format", self.format), metadata.get("version", STATE_VERSION)
        if stored != (self.format, STATE_VERSION):
            errors.append(
                f"{prefix[:-1] or 'the module'} is {self.format} of version {STATE_VERSION}, but "
                f"the state dict has {stored[0]} of version {stored[1]}"
            )
        weight = self.quantized_weight()
        for field, own in weight.tensors().items():
            name = weight.form.names[field]
            given = state_dict.pop(prefix + name, None)
            if given is None:
                missing.append(prefix + name)
            elif given.shape != own.shape or given.dtype != own.dtype:
                errors.append(
                    f"{prefix + name} is {given.dtype} of shape {list(given.shape)}, but must be "
                    f"{own.dtype} of shape {list(own.shape)}"
                )
            elif metadata.get("assign_to_params_buffers") and not errors:
                self._store(field, given)
            elif not errors:
                own.view(torch.uint8).copy_(reinterpreted(given, torch.uint8))
        self._derive_buffers()
        super()._load_from_state_dict(
            state_dict, prefix, metadata, strict, missing, unexpected, errors
        )


def set_activation_quantization(model: nn.Module, quantizes: bool | None) -> None:
    """Sets it for every quantised layer. None leaves each its own."""
    for module in model.modules():
        if quantizes is not None and isinstance(module, WeightHolder):
            module.quantize_activations = quantizes


class _NotStored(Tensor):
    """Tells libraries a weight's shape, type and device, and can be multiplied, as Mamba does.

    Any other use raises, since a write to a dequantised copy would be lost.
    """

    layer: "QuantizedLinear"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS:
            args = [x.layer.dequantize(x.dtype) if isinstance(x, cls) else x for x in args]
        elif func not in METADATA_QUERIES:
            raise RuntimeError(
                "a QuantizedLinear holds no floating-point weight: call its dequantize(), or leave "
                "this layer out of quantising"
            )
        if any(isinstance(each, cls) for each in (kwargs or {}).values()):
            raise RuntimeError("a QuantizedLinear's weight must be passed by position")
        with torch_private.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class QuantizedLinear(WeightHolder, nn.Linear):
    """A linear layer with a frozen, quantised weight. x and the bias have gradients.

    It is an `nn.Linear` for libraries such as peft, which look for one.
    """

    every_row: Tensor
    type_marker: Tensor

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        """Takes a weight in its standard form. `dtype` is that of the surrounding model."""
        nn.Module.__init__(self)
        if weight.data.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            shapes = f"{list(weight.shape)} and {bias if bias is None else list(bias.shape)}"
            raise ValueError(
                f"QuantizedLinear: weight and bias must be [N, K] and [N], but are {shapes}"
            )
        self.hold(weight)
        self.out_features, self.in_features = weight.shape
        self.register_parameter(
            "bias", None if bias is None else nn.Parameter(bias.detach(), bias.requires_grad)
        )
        marker = torch.zeros((), dtype=dtype, device=weight.data.device)
        self.register_buffer("type_marker", marker, persistent=False)

    def _derive_buffers(self) -> None:
        super()._derive_buffers()
        device = self.quantized_weight().data.device
        every_row = torch.full((1,), ALL_ROWS, dtype=torch.int32, device=device)
        self.register_buffer("every_row", every_row, persistent=False)
        if hasattr(self, "type_marker"):
            self.type_marker = self.type_marker.new_zeros((), device=device)

    @classmethod
    def from_float(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        format: str = "fp8_block",
        *,
        group_size: int | None = None,
    ) -> "QuantizedLinear":
        """Quantises a weight by rounding to the nearest.

        Args:
            weight: [N, K], of a floating-point type.
            bias: [N].
            format: "fp8_block", "fp8_row", "int8", "int4", "nvfp4", "mxfp8" or "mxfp4".
            group_size: For int4, a multiple of 32. By default the largest of 128, 64 and 32 that
                divides K.
        """
        return cls(quantize_weight(weight, format, group_size), bias, weight.dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        weight = self.type_marker.expand(self.out_features, self.in_features).as_subclass(
            _NotStored
        )
        weight.layer = self
        return weight

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the [N, K] weight that it stores."""
        return self.quantized_weight().dequantize().to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Takes [..., K]. Other types than bf16 and fp16 meet a dequantised copy of the weight."""
        x = in_working_dtype(x)
        if x.dtype not in HALVES:
            bias = None if self.bias is None else self.bias.to(x.dtype)
            return F.linear(x, self.dequantize(x.dtype), bias)
        bias = None if self.bias is None else self.bias[None]
        out = self.multiply(x.reshape(-1, x.shape[-1]), self.every_row, bias)
        return out.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format!r}"
