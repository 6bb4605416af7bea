"""The arguments of the ops on a paged cache, their checks, and the layouts of their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch

from torchext.attention import checks
from torchext.attention.args import FP8, UNBOUNDED, AttentionArgs, accumulator_dtype
from torchext.runtime.args import AT_RUN_TIME, OpArgs, SymInt, T, TensorArg
from torchext.runtime.checks import check_devices
from torchext.runtime.tensor_meta import TensorMeta, contiguous

_INDEX_TYPES = (torch.int32, torch.int64)


@dataclass(eq=False)
class PagedArgs(OpArgs[T]):
    """The arguments of `ext::paged_attn`. docs/serving.md says what each means."""

    q: Annotated[T, TensorArg(".h.")]
    k: Annotated[T, TensorArg("..h.")]
    v: Annotated[T, TensorArg("..h.")]
    page_table: Annotated[T, TensorArg("..")]
    kv_lengths: Annotated[T, TensorArg(".")]
    cu_seqlens_q: Annotated[T | None, TensorArg(".")] = None
    scale: float | None = None
    causal: bool = True
    window_left: SymInt = UNBOUNDED
    window_right: SymInt = UNBOUNDED
    score_program: str = ""
    mask_program: str = ""
    captures: Annotated[Sequence[T] | None, TensorArg("")] = None
    ints: Annotated[Sequence[SymInt] | None, AT_RUN_TIME] = None
    floats: Annotated[Sequence[float] | None, AT_RUN_TIME] = None
    sinks: Annotated[T | None, TensorArg("h")] = None
    k_scale: Annotated[T | None, TensorArg("h")] = None
    v_scale: Annotated[T | None, TensorArg("h")] = None
    indices: Annotated[T | None, TensorArg("..")] = None
    batch_invariant: bool = False

    def as_attention(self, q: T, k: T, v: T, **changes: Any) -> AttentionArgs[T]:
        """Returns a call of `ext::flex_attn` on those operands, with this one's options."""
        own = ("q", "k", "v", "page_table", "kv_lengths", "indices", "batch_invariant", "tables")
        options = {name: value for name, value in vars(self).items() if name not in own}
        return AttentionArgs(q=q, k=k, v=v, **options | changes)


@dataclass(eq=False)
class SharingArgs(PagedArgs[T]):
    """A call within `shared_schedule`. Without tables it makes them, and returns them after lse."""

    tables: Annotated[Sequence[T] | None, TensorArg("")] = None


@dataclass(eq=False)
class AppendArgs(OpArgs[T]):
    """The arguments of `ext::append_kv`."""

    k_cache: Annotated[T, TensorArg("..h.", written=True)]
    v_cache: Annotated[T | None, TensorArg("..h.", written=True)]
    k: Annotated[T, TensorArg(".h.")]
    v: Annotated[T | None, TensorArg(".h.")]
    slots: Annotated[T, TensorArg(".")]
    k_scale: Annotated[T | None, TensorArg("h")] = None
    v_scale: Annotated[T | None, TensorArg("h")] = None

    def sides(self) -> list[tuple[T, T, T | None]]:
        """Returns the cache, the tokens and the scale of the keys, and of any values."""
        both = (self.k_cache, self.k, self.k_scale), (self.v_cache, self.v, self.v_scale)
        return [(c, new, scale) for c, new, scale in both if c is not None and new is not None]


def by_head(tensor: TensorMeta) -> TensorMeta:
    """Views tokens as [1, heads, tokens, dim], and a cache as [pages, heads, page_size, dim]."""
    shape, strides = (*[1] * (4 - tensor.ndim), *tensor.shape), (0, *tensor.strides)[-4:]
    return tensor.view(*([each[i] for i in (0, 2, 1, 3)] for each in (shape, strides)))


def as_packed(args: PagedArgs[TensorMeta]) -> AttentionArgs[TensorMeta]:
    """Returns the packed call whose queries, heads and options these are."""
    offsets = args.cu_seqlens_q or args.kv_lengths.view([args.q.shape[0] + 1], [0])
    return args.as_attention(*map(by_head, (args.q, args.k, args.v)), cu_seqlens_q=offsets)


class _Checker:
    def __init__(self, op: str, args: OpArgs[TensorMeta]) -> None:
        self.op, self.tensors = op, args.tensors()
        check_devices(op, self.tensors)

    def error(self, reason: str, kind: type[Exception] = ValueError) -> Exception:
        return kind(f"ext::{self.op}: {reason}")

    def shape(self, name: str, /, **sizes: int | None) -> None:
        """Each dimension has a name, and a size unless it may have any."""
        if (tensor := self.tensors.get(name)) is None:
            return
        pairs = zip(tensor.shape, sizes.values(), strict=False)
        if tensor.ndim != len(sizes) or any(want is not None and n != want for n, want in pairs):
            wanted = ", ".join(dim if n is None else f"{dim} = {n}" for dim, n in sizes.items())
            raise self.error(f"{name} must be [{wanted}], but is {list(tensor.shape)}")

    def dtype(self, name: str, *accepted: torch.dtype) -> None:
        if (tensor := self.tensors.get(name)) and tensor.dtype not in accepted:
            wanted = " or ".join(map(str, dict.fromkeys(accepted)))
            raise self.error(f"{name} must be {wanted}, but is {tensor.dtype}", TypeError)

    def scale(self, name: str, cache: TensorMeta) -> None:
        if (tensor := self.tensors.get(name)) is None:
            return
        if cache.dtype != FP8:
            raise self.error(f"{name} is for a cache of {FP8}, but that is {cache.dtype}")
        self.dtype(name, torch.float32)
        if tensor.ndim > 0:
            self.shape(name, kv_heads=cache.shape[2])


def paged_results(args: PagedArgs[TensorMeta]) -> list[TensorMeta]:
    """Checks the call, and describes out and lse."""
    check, q, k, v = _Checker("paged_attn", args), args.q, args.k, args.v
    check.shape("q", tokens=None, heads=None, dim=None)
    tokens, heads, dim = q.shape
    check.shape("k", pages=None, page_size=None, kv_heads=None, dim=dim)
    check.shape("v", pages=k.shape[0], page_size=k.shape[1], kv_heads=k.shape[2], v_dim=None)
    check.dtype("q", torch.bfloat16, torch.float16, torch.float32, torch.float64)
    check.dtype("k", q.dtype, FP8)
    check.dtype("v", k.dtype)
    if dim == 0 or v.shape[3] == 0 or k.shape[1] == 0:
        raise check.error(
            f"dims and pages must not be empty, but k is {list(k.shape)} and v {list(v.shape)}"
        )
    if k.shape[2] == 0 or heads % k.shape[2] != 0:
        raise check.error(f"q's {heads} heads must be a multiple of the cache's {k.shape[2]}")
    # Without offsets, each token is a sequence.
    check.shape("page_table", sequences=None if args.cu_seqlens_q else tokens, width=None)
    sequences = args.page_table.shape[0]
    check.shape("kv_lengths", sequences=sequences)
    check.shape("cu_seqlens_q", offsets=sequences + 1)
    check.shape("indices", tokens=tokens, top_k=None)
    for name in ("page_table", "kv_lengths", "cu_seqlens_q", "indices"):
        check.dtype(name, *_INDEX_TYPES)
    check.scale("k_scale", k)
    check.scale("v_scale", v)
    checks.check_mods_and_options(as_packed(args).replace(k_scale=None, v_scale=None))
    dtype = accumulator_dtype(q.dtype)
    lse = contiguous((heads, tokens), dtype, q.device).view((tokens, heads), (1, tokens))
    return [contiguous((tokens, heads, v.shape[3]), q.dtype, q.device), lse]


def check_append(args: AppendArgs[TensorMeta]) -> list[TensorMeta]:
    """Checks the call, which has no results."""
    check, cache = _Checker("append_kv", args), args.k_cache
    if (args.v is None) != (args.v_cache is None):
        raise check.error("give both v and v_cache, or neither")
    check.shape("k_cache", pages=None, page_size=None, kv_heads=None, dim=None)
    pages, page_size, heads, dim = cache.shape
    check.shape("v_cache", pages=pages, page_size=page_size, kv_heads=heads, v_dim=None)
    check.shape("slots", tokens=None)
    check.shape("k", tokens=args.slots.shape[0], kv_heads=heads, dim=dim)
    check.dtype("slots", *_INDEX_TYPES)
    check.dtype("k_cache", torch.bfloat16, torch.float16, torch.float32, torch.float64, FP8)
    check.dtype("v_cache", cache.dtype)
    quantised = (torch.bfloat16, torch.float16, torch.float32) if cache.dtype == FP8 else ()
    check.dtype("k", cache.dtype, *quantised)
    check.dtype("v", args.k.dtype)
    check.scale("k_scale", cache)
    if args.v_cache:
        check.shape("v", tokens=args.slots.shape[0], kv_heads=heads, v_dim=args.v_cache.shape[3])
        check.scale("v_scale", args.v_cache)
    if args.k.dtype == FP8 and (args.k_scale or args.v_scale):
        raise check.error(f"k is {FP8} already, and is copied as it is, so it takes no scales")
    for name, each in (("k_cache", cache), ("v_cache", args.v_cache)):
        if each and any(n > 1 and s == 0 for n, s in zip(each.shape, each.strides, strict=True)):
            raise check.error(f"{name} is written, so it cannot be an expanded tensor")
    return []
