"""The arguments of the attention ops, and the layouts of their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch

from torchext.attention.mods import program
from torchext.runtime.args import AT_RUN_TIME, OpArgs, SymInt, T, TensorArg
from torchext.runtime.tensor_meta import TensorMeta, contiguous

FP8 = torch.float8_e4m3fn
LIST_NAMES = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
SCALE_NAMES = ("q_scale", "k_scale", "v_scale")
UNBOUNDED = -1  # a side of a window
# The last result that a caller needs, of the forward's three.
Wanted = Literal["out", "lse", "max_scores"]


@dataclass(eq=False)
class AttentionArgs(OpArgs[T]):
    """The arguments of `ext::flex_attn`. docs/attention.md says what each means."""

    q: Annotated[T, TensorArg("bh..", gradient=True)]
    k: Annotated[T, TensorArg("bh..", gradient=True)]
    v: Annotated[T, TensorArg("bh..", gradient=True)]
    scale: float | None = None
    causal: bool = False
    score_program: str = ""
    mask_program: str = ""
    captures: Annotated[Sequence[T] | None, TensorArg("", gradient=True)] = None
    ints: Annotated[Sequence[SymInt] | None, AT_RUN_TIME] = None
    floats: Annotated[Sequence[float] | None, AT_RUN_TIME] = None
    kv_num_blocks: Annotated[T | None, TensorArg("bh.")] = None
    kv_indices: Annotated[T | None, TensorArg("bh..")] = None
    full_kv_num_blocks: Annotated[T | None, TensorArg("bh.")] = None
    full_kv_indices: Annotated[T | None, TensorArg("bh..")] = None
    q_block: SymInt = 128
    kv_block: SymInt = 128
    bottom_right: bool = False
    dropout_p: float = 0.0
    seed: Annotated[T | None, TensorArg("")] = None
    kv_lengths: Annotated[T | None, TensorArg("b")] = None
    sinks: Annotated[T | None, TensorArg("h", gradient=True)] = None
    q_scale: Annotated[T | None, TensorArg("bh")] = None
    k_scale: Annotated[T | None, TensorArg("bh")] = None
    v_scale: Annotated[T | None, TensorArg("bh")] = None
    window_left: SymInt = UNBOUNDED
    window_right: SymInt = UNBOUNDED
    cu_seqlens_q: Annotated[T | None, TensorArg(".")] = None
    cu_seqlens_k: Annotated[T | None, TensorArg(".")] = None
    deterministic: bool = False

    @property
    def score(self) -> program.Program | None:
        return program.parse(self.score_program, "score")

    @property
    def mask(self) -> program.Program | None:
        return program.parse(self.mask_program, "mask")

    @property
    def softmax_scale(self) -> float:
        return int(self.q.shape[3]) ** -0.5 if self.scale is None else self.scale

    @property
    def has_scores(self) -> bool:
        return all(size != 0 for size in (self.sequences, *self.q.shape[1:3], self.k.shape[2]))

    @property
    def must_be_deterministic(self) -> bool:
        return self.deterministic or torch.are_deterministic_algorithms_enabled()

    @property
    def is_packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def sequences(self) -> int:
        """How many values a mod's batch index has."""
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def keys_ahead(self) -> int:
        """How far beyond its own position a query sees."""
        return 0 if self.causal else self.window_right

    def offsets(self) -> tuple[T, T]:
        """Returns those of a packed call's queries, and of its keys."""
        assert self.cu_seqlens_q is not None
        of_keys = self.cu_seqlens_q if self.cu_seqlens_k is None else self.cu_seqlens_k
        return self.cu_seqlens_q, of_keys

    def block_lists(self) -> list[tuple[T, T]]:
        """Returns the counts and indices of the partial blocks and of the full ones, if given."""
        pairs = (
            (self.kv_num_blocks, self.kv_indices),
            (self.full_kv_num_blocks, self.full_kv_indices),
        )
        return [(n, indices) for n, indices in pairs if n is not None and indices is not None]


@dataclass(eq=False)
class _ForwardResults(OpArgs[T]):
    d_out: Annotated[T, TensorArg("bh..")]
    d_lse: Annotated[T | None, TensorArg("bh.")]
    out: Annotated[T, TensorArg("bh..")]
    lse: Annotated[T, TensorArg("bh.")]
    learned: Sequence[int]  # the captures whose gradients are wanted


@dataclass(eq=False)
class BackwardArgs(AttentionArgs[T], _ForwardResults[T]):
    """The arguments of `ext::flex_attn_backward`. A dataclass puts its last base's fields first."""

    def differentiated(self) -> dict[str, T]:
        """Returns the tensors whose gradients the op gives, by name and in its order."""
        tensors: dict[str, Any] = {"q": self.q, "k": self.k, "v": self.v}
        tensors |= {f"captures[{slot}]": (self.captures or ())[slot] for slot in self.learned}
        return tensors if self.sinks is None else tensors | {"sinks": self.sinks}


@dataclass(eq=False)
class MaskArgs(OpArgs[T]):
    """The arguments of the ops that examine one program at every position."""

    sizes: Annotated[Sequence[SymInt], AT_RUN_TIME]  # the batch, heads, queries and keys
    device: torch.device
    program: str
    captures: Annotated[Sequence[T] | None, TensorArg("")] = None
    ints: Annotated[Sequence[SymInt] | None, AT_RUN_TIME] = None
    floats: Annotated[Sequence[float] | None, AT_RUN_TIME] = None


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == FP8 else dtype


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """That of lse, and of the references' arithmetic."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_bshd(tensor: TensorMeta) -> bool:
    """Whether it is stored as [batch, length, heads, dim]."""
    return 0 < tensor.strides[1] < tensor.strides[2]


def rows_like(
    tensor: TensorMeta, dim: int, batch: int | None = None, always_bshd: bool = False
) -> TensorMeta:
    """Describes a dense result, in BSHD order if `tensor` is, so that transposing it is free."""
    _, heads, length, _ = tensor.shape
    inner = (dim, heads * dim) if always_bshd or is_bshd(tensor) else (length * dim, dim)
    return TensorMeta(
        shape=(tensor.shape[0] if batch is None else batch, heads, length, dim),
        strides=(heads * length * dim, *inner, 1),
        dtype=output_dtype(tensor.dtype),
        device=tensor.device,
    )


def forward_results(args: AttentionArgs[TensorMeta], wanted: Wanted) -> list[TensorMeta]:
    """Describes out, lse and max_scores, up to the one that is wanted."""
    q = args.q
    out = rows_like(q, args.v.shape[3], always_bshd=args.is_packed)
    per_row = contiguous(q.shape[:3], accumulator_dtype(q.dtype), q.device)
    return {"out": [out], "lse": [out, per_row], "max_scores": [out, per_row, per_row]}[wanted]


def backward_results(args: BackwardArgs[TensorMeta]) -> list[TensorMeta]:
    """Describes the gradients of `args.differentiated()`."""
    return [
        rows_like(t, t.shape[3])
        if name in ("q", "k", "v")
        else contiguous(t.shape, t.dtype, t.device)
        for name, t in args.differentiated().items()
    ]
