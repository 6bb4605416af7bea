"""How each op divides its work when it is given DTensors."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from torchext.attention.mods import compose, program
from torchext.attention.problem import LIST_NAMES
from torchext.integrations.sharding import Labels, Rule, run_on_shards
from torchext.mx import gradients, layout
from torchext.mx.formats import TILE_BYTES
from torchext.mx.problem import Ragged
from torchext.runtime.specs import specs_of

_ops = torch.ops.ext
Arguments = dict[str, Any]
Ranges = dict[Hashable, range]


def _ranks_along(tensor: Tensor, dim: int) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in sizes if placement.is_shard(dim))


def _shares_experts_evenly(tensor: Tensor) -> bool:
    return len(tensor) % _ranks_along(tensor, 0) == 0


def _attention(op: Any, given: Arguments) -> Rule:
    heads, kv_heads = given["q"].shape[1], given["k"].shape[1]

    def run(local: Arguments, ranges: Ranges) -> Any:
        batch, head = (ranges.get(label, range(0)).start for label in "bh")
        ints = list(local["ints"] or ())
        for kind in ("score", "mask"):
            if parsed := program.parse(local[f"{kind}_program"], kind):
                local[f"{kind}_program"] = program.text_of(compose.with_offsets(parsed, len(ints)))
        if local["seed"] is not None:  # or else all shards would drop the same weights
            local["seed"] = local["seed"] + (batch * heads + head)
        return op(*(local | {"ints": [*ints, batch, head]}).values())

    inputs: dict[str, Labels] = dict.fromkeys(("q", "k", "v"), "bh..")
    inputs |= dict(zip(LIST_NAMES, ("bh.", "bh..") * 2, strict=True))
    inputs |= {"kv_lengths": "b", "sinks": "h"} | {f"{name}_scale": "bh" for name in "qkv"}
    outputs = ["bh..", *["bh."] * (len(op._schema.returns) - 1)]
    if "learned" in given:
        inputs |= {"d_out": "bh..", "out": "bh..", "d_lse": "bh.", "lse": "bh."}
        outputs = [
            *["bh.."] * 3,
            *[""] * len(given["learned"]),
            *"h" * (given["sinks"] is not None),
        ]
    ranks = max(_ranks_along(given[name], 1) for name in "qkv")
    # A rank needs the keys of all its heads.
    can_split_heads = heads % ranks == 0 and (kv_heads == 1 or kv_heads % ranks == 0)
    return Rule(inputs, outputs, ["b", *"h" * can_split_heads], run)


def _attention_backward(op: Any, given: Arguments) -> list[Tensor]:
    """The gradient of a plain tensor is plain too."""
    found = run_on_shards(op, given, _attention(op, given))
    sources = [*(given[name] for name in "qkv"), *(given["captures"][i] for i in given["learned"])]
    return [
        gradient if isinstance(source, DTensor) else gradient.full_tensor()
        for gradient, source in zip(found, [*sources, given["sinks"]], strict=False)
    ]


def _added_once(op: Any, *names: str) -> Callable[[Arguments, Ranges], Any]:
    """Where K is split, the partial results are summed."""

    def run(local: Arguments, ranges: Ranges) -> Any:
        for name in names if ranges.get("k", range(0)).start else ():
            if local.get(name) is not None:
                local[name] = torch.zeros_like(local[name])
        return op(*local.values())

    return run


def _integer_product(op: Any, given: Arguments) -> Rule:
    a, b = given["a"], given["b"]
    batch = list(range(max(a.ndim, b.ndim) - 2))
    rows, columns = ["m"] * (a.ndim > 1), ["n"] * (b.ndim > 1)
    result = [*batch, *rows, *columns]
    inputs: dict[str, Labels] = {"a": [*batch, *rows, "k"], "b": [*batch, "k", *columns]}
    inputs |= {name: result for name in list(given)[2:] if isinstance(given[name], Tensor)}
    return Rule(inputs, [result], [*result, "k"], _added_once(op, "acc", "bias", "b_sums"))


def _by_first_dimensions(op: Any, given: Arguments) -> Rule:
    """For quantising and the like. A swizzle leaves only the experts to be split."""
    first = next(iter(given.values()))
    is_swizzled = given.get("swizzle") or given.get("swizzled") or op is _ops.swizzle_scales.default
    free = 0 if given.get("offs") is not None else first.ndim - 1 - bool(is_swizzled)
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    labels = [*range(free), ... if is_swizzled else "."]
    is_stacked = not is_swizzled or all(
        x.shape[:free] == first.shape[:free] for x in tensors.values()
    )
    outputs = [labels] * len(op._schema.returns)
    return Rule(dict.fromkeys(tensors, labels), outputs, range(free if is_stacked else 0))


def _rolled(x: Tensor, dim: int, first: Tensor) -> Tensor:
    """From an index that is on the device."""
    order = (torch.arange(x.shape[dim], device=x.device) + first) % max(x.shape[dim], 1)
    is_byte = x.dtype.itemsize == 1  # few operations take the MX types
    return (x.view(torch.uint8) if is_byte else x).index_select(dim, order).view(x.dtype)


def _own_groups(offs: Tensor, rows: int, experts: range) -> tuple[Tensor, Tensor, Tensor]:
    """Their first row, their offsets from there, and the tiles of 128 rows before them."""
    starts, ends = layout.group_bounds(offs, rows)
    before = (ends - starts)[: experts.start]
    offs = ends[experts.start : experts.stop] - before.sum()
    return before.sum(), offs.int(), ((before + 127) // 128).sum()


def _ragged_product(op: Any, given: Arguments) -> Rule:
    """A rank gives its experts' rows, and zeros for the others."""
    x, w = list(given)[:2]
    w_scale, is_plain = given.get("w_scale"), op is _ops.ragged_matmul.default
    if given[w].ndim == 2:
        return _ragged_outer(op, given)

    def run(local: Arguments, ranges: Ranges) -> Any:
        if "e" not in ranges:
            return _added_once(op, "bias")(local, ranges)
        first, local["offs"], tile_rows = _own_groups(local["offs"], len(local[x]), ranges["e"])
        if (scale := local.get("x_scale")) is not None:
            tiles = Ragged(*specs_of([given[n] for n in (x, w, "offs", "x_scale")])).tiles_of_x()
            local["x_scale"] = _rolled(scale.flatten(), 0, tile_rows * tiles * TILE_BYTES).view_as(
                scale
            )
        local[x] = _rolled(local[x], 0, first)
        return _rolled(_added_once(op, "bias")(local, ranges), 0, -first)

    inputs: dict[str, Labels] = {w: "ekn", x: ".k"} | ({"bias": "en"} if is_plain else {})
    splittable = "e" * _shares_experts_evenly(given[w])
    if w_scale is not None:
        inputs["w_scale"] = ["e", ...]
        splittable *= len(w_scale) == len(given[w])
    elif is_plain and given["x_scale"] is None and given["swiglu"] is None:
        splittable += "kn"
    return Rule(inputs, [".n"], splittable, run)


def _ragged_outer(op: Any, given: Arguments) -> Rule:
    """It is split by expert if `offs` is."""
    offs, is_scaled = given["offs"], any(given.get(f"{n}_scale") is not None for n in "ab")
    every_offset = offs.full_tensor() if isinstance(offs, DTensor) else offs

    def run(local: Arguments, ranges: Ranges) -> Any:
        if "e" in ranges:
            first, local["offs"], _ = _own_groups(every_offset, len(local["b"]), ranges["e"])
            local["a"], local["b"] = (
                _rolled(local["a"].T, 0, first).T,
                _rolled(local["b"], 0, first),
            )
        return op(*local.values())

    splittable = "" if is_scaled else "kn" + "e" * _shares_experts_evenly(offs)
    return Rule({"offs": "e", "a": "k.", "b": ".n"}, ["ekn"], splittable, run)


@gradients.offsets_like.register
def _(w: DTensor, offs: Tensor) -> Tensor:
    if not isinstance(offs, DTensor):
        offs = DTensor.from_local(offs, w.device_mesh, run_check=False)
    return offs.redistribute(
        placements=[Shard(0) if p.is_shard(0) else Replicate() for p in w.placements]
    )


def _handler(rule: Callable[[Any, Arguments], Rule], op: Any, args: Any, kwargs: Any) -> Any:
    schema = op._schema.arguments
    given = {each.name: each.default_value for each in schema}
    given |= dict(zip(given, args, strict=False)) | kwargs
    if op is _ops.flex_attn_backward.default:
        return _attention_backward(op, given)
    for name, x in given.items() if rule is not _attention else ():
        if isinstance(x, Tensor) and x.requires_grad and not isinstance(x, DTensor):
            raise TypeError(f"{op.name()}: {name} needs a gradient, so it must be a DTensor too")
    return run_on_shards(op, given, rule(op, given))


for _rule, _names in (
    (_attention, "flex_attn flex_attn_with_max flex_attn_backward"),
    (_integer_product, "i8_dot i8_scaled_dot int_dot"),
    (_by_first_dimensions, "i8_quantize mx_quantize mx_dequantize swizzle_scales mx_round_columns"),
    (_ragged_product, "ragged_matmul ragged_outer mx_quantized_product"),
):
    for _name in _names.split():
        # `register_sharding` cannot change an argument, such as a program or the offsets.
        _op = getattr(_ops, _name).default
        DTensor._op_dispatcher._custom_op_handlers[_op] = functools.partial(_handler, _rule)
