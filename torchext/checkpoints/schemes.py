"""Reads a checkpoint's `quantization_config`, and refuses the variants that we cannot run."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

VERSION, VERSION_KEY = 1, "torchext_version"
Config = Mapping[str, Any]


class Scheme(NamedTuple):
    """One way in which a checkpoint may store a matrix."""

    format: str
    layout: str = "standard"  # or "awq", "gptq", "gptq_v2" or "modelopt"
    per_tensor: bool = False  # one scale stands for those of all rows
    group_size: int | None = None  # of int4; None for a whole row
    has_zero_point: bool = False


def _require(condition: object, variant: str) -> None:
    if not condition:
        raise NotImplementedError(f"torchext cannot run this checkpoint: it uses {variant}")


def _group_size(method: str, size: int | None) -> int | None:
    if size in (None, -1):
        return None
    _require(size and size > 0 and size % 32 == 0, f"{method} with group_size {size}")
    return size


def _fp8(config: Config) -> list[Scheme]:
    block = config.get("weight_block_size")
    if block is None:
        return [Scheme("fp8_row", per_tensor=True)]
    if list(block) == [1, 32]:
        return [Scheme("mxfp8")]
    _require(list(block) == [128, 128], f"fp8 with weight_block_size {block}")
    _require(config.get("fmt", "e4m3") == "e4m3", f"fp8 with fmt {config.get('fmt')}")
    return [Scheme("fp8_block"), Scheme("mxfp4")]  # DeepSeek V4's experts are the second


def _awq(config: Config) -> list[Scheme]:
    bits, version = config.get("bits", 4), config.get("version") or config.get("format") or "gemm"
    _require(bits == 4, f"awq with {bits} bits")
    _require(version.lower() == "gemm", f"awq version {version}")
    _require(config.get("zero_point", True), "awq without zero_point")
    size = _group_size("awq", config.get("group_size", 128))
    return [Scheme("int4", "awq", group_size=size, has_zero_point=True)]


def _gptq(config: Config) -> list[Scheme]:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    size = _group_size("gptq", config.get("group_size", 128))
    _require(config.get("bits") == 4, f"gptq with {config.get('bits')} bits")
    _require(layout in ("gptq", "gptq_v2"), f"gptq with checkpoint_format {layout}")
    _require(not config.get("dynamic"), "gptq with dynamic")
    scatters_groups = config.get("desc_act") and size and not config.get("static_groups")
    _require(not scatters_groups, "gptq with desc_act")
    return [Scheme("int4", layout, group_size=size, has_zero_point=True)]


_MODELOPT = {
    "NVFP4": Scheme("nvfp4", "modelopt"),
    "W4A16_NVFP4": Scheme("nvfp4", "modelopt"),
    "FP8": Scheme("fp8_row", per_tensor=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8_row"),
}


def _modelopt(config: Config) -> list[Scheme]:
    options = config.get("quantization", config)
    layers = (options.get("quantized_layers") or {"": options}).values()
    algorithms = sorted({str(each.get("quant_algo")) for each in layers})
    for algorithm in algorithms:
        _require(algorithm in _MODELOPT, f"modelopt with quant_algo {algorithm}")
    return [_MODELOPT[algorithm] for algorithm in algorithms]


# By type, bits, strategy and block.
_COMPRESSED: dict[tuple[Any, ...], Scheme] = {
    ("float", 8, "channel", None): Scheme("fp8_row"),
    ("float", 8, "tensor", None): Scheme("fp8_row", per_tensor=True),
    ("float", 8, "block", (128, 128)): Scheme("fp8_block"),
    ("float", 8, "group", 32): Scheme("mxfp8"),
    ("float", 4, "group", 32): Scheme("mxfp4"),
    ("float", 4, "tensor_group", 16): Scheme("nvfp4"),
    ("int", 8, "channel", None): Scheme("int8"),
    ("int", 8, "tensor", None): Scheme("int8", per_tensor=True),
}


def _compressed_group(weights: Config, storage: str | None) -> Scheme:
    kind, bits, strategy = (weights.get(key) for key in ("type", "num_bits", "strategy"))
    size, is_symmetric = weights.get("group_size"), weights.get("symmetric", True)
    block = tuple(weights.get("block_structure") or ()) or (None if size == -1 else size)
    name = f"compressed-tensors with {kind}{bits} weights by {strategy}"
    _require(weights.get("actorder") not in (True, "group", "dynamic"), f"{name} and actorder")
    is_int4 = (kind, bits) == ("int", 4) and strategy in ("group", "channel")
    _require(storage != "dense", f"{name} in format {storage}")
    if kind == "int":
        packing = "pack-quantized" if is_int4 else "int-quantized"
        _require(storage in (packing, "mixed-precision", None), f"{name} in format {storage}")
    if is_int4:
        return Scheme("int4", group_size=_group_size(name, size), has_zero_point=not is_symmetric)
    _require(is_symmetric, f"{name} that are not symmetric")
    _require((kind, bits, strategy, block) in _COMPRESSED, f"{name}, in blocks of {block}")
    return _COMPRESSED[kind, bits, strategy, block]


def _compressed_tensors(config: Config) -> list[Scheme]:
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    _require(sparsity == "dense", f"compressed-tensors with sparsity {sparsity}")
    _require(not config.get("transform_config"), "compressed-tensors with transform_config")
    schemes = []
    for name, group in (config.get("config_groups") or {}).items():
        _require(isinstance(group, Mapping), f"compressed-tensors with the preset {name}")
        if weights := group.get("weights"):
            schemes.append(_compressed_group(weights, group.get("format") or config.get("format")))
    return schemes


_METHODS: dict[str, Callable[[Config], list[Scheme]]] = {
    "fp8": _fp8,
    "mxfp8": lambda _: [Scheme("mxfp8")],
    "mxfp4": lambda _: [Scheme("mxfp4")],
    "awq": _awq,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}


def schemes_of(config: Config) -> list[Scheme]:
    """Returns every scheme that the config allows. A layer's own tensors choose among them."""
    version, method = config.get(VERSION_KEY, VERSION), config.get("quant_method")
    _require(version == VERSION, f"{VERSION_KEY} {version}, and this one reads {VERSION}")
    _require(method in _METHODS, f"quant_method {method!r}, which is none of {list(_METHODS)}")
    schemes = dict.fromkeys(_METHODS[str(method)](config))
    _require(schemes, f"{method} without quantised weights")
    return sorted(schemes, key=lambda scheme: not scheme.has_zero_point)


def compressed_weights(scheme: Scheme) -> dict[str, Any]:
    """Returns the `weights` of a compressed-tensors group."""
    by_scheme = {each: key for key, each in _COMPRESSED.items()}
    int4 = "int", 4, "group", scheme.group_size
    kind, bits, strategy, block = int4 if scheme.format == "int4" else by_scheme[scheme]
    weights = {"type": kind, "num_bits": bits, "strategy": strategy}
    if block:
        weights["block_structure" if strategy == "block" else "group_size"] = block
    if scheme.format in ("mxfp4", "mxfp8", "nvfp4"):
        is_mx = scheme.format != "nvfp4"
        weights["scale_dtype"] = "torch.uint8" if is_mx else "torch.float8_e4m3fn"
    return weights | {"symmetric": not scheme.has_zero_point, "dynamic": False}
