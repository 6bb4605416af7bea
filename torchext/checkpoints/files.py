"""A checkpoint's safetensors files."""

from collections.abc import Sequence

import torch
from safetensors import safe_open
from torch import Tensor

_DTYPES = {
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}


class Files:
    def __init__(self, paths: Sequence[str]) -> None:
        """Reads the headers alone."""
        if not paths or not all(str(path).endswith(".safetensors") for path in paths):
            raise NotImplementedError(f"torchext reads only safetensors files, not {paths}")
        self._files: dict[str, safe_open] = {}
        for path in paths:
            file = safe_open(path, "pt")
            self._files |= dict.fromkeys(file.keys(), file)

    @property
    def keys(self) -> list[str]:
        return list(self._files)

    def holds_codes(self, key: str) -> bool:
        """Whether the tensor has a type that is of no use without a scale."""
        return self._files[key].get_slice(key).get_dtype().startswith(("U8", "I8", "F8", "F4"))

    def read(self, key: str, device: torch.device) -> Tensor:
        if device.type != "meta":
            # A copy, since a view of the mapped file would change if the model is saved over it.
            tensor: Tensor = self._files[key].get_tensor(key)
            return tensor.to(device, copy=True)
        header = self._files[key].get_slice(key)
        if header.get_dtype() not in _DTYPES:
            raise NotImplementedError(f"torchext cannot run {key}, of type {header.get_dtype()}")
        return torch.empty(header.get_shape(), dtype=_DTYPES[header.get_dtype()], device=device)
