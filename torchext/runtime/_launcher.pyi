from collections.abc import Sequence
from typing import Any

class Kernel:
    def __init__(self, device: int, cubin: bytes, name: str, shared_bytes: int) -> None: ...

class TensorMap:
    def __init__(
        self,
        patch: tuple[int, int],
        element_bytes: int,
        sizes: Sequence[int],
        byte_strides: Sequence[int],
        box: Sequence[int],
        is_small: bool,
    ) -> None: ...

class Launch:
    def __init__(
        self,
        kernel: Kernel,
        blocks: int,
        threads: int,
        parameter: bytes,
        pointers: Sequence[tuple[int, int]],
        ints: Sequence[tuple[int, int]],
        floats: Sequence[tuple[int, int]],
        tensor_maps: Sequence[TensorMap],
    ) -> None: ...
    def run(
        self, stream: int, addresses: Sequence[int], ints: Sequence[int], floats: Sequence[float]
    ) -> None: ...

def allocate_counters(device: int, stream: int, count: int) -> int: ...
def driver_version() -> int: ...
def stream_identity(device: int, stream: int) -> int | None: ...
def signature(exchange: object, tensors: list[Any]) -> tuple[bytes, list[int]]: ...
