"""The documents of a packed batch, from `cu_seq_lens_q` or from `position_ids` that restart."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext.integrations.hugging_face.lazy_mask import LazyMask, can_read_on_host

_KEEP_THEIR_POSITIONS = ("modernbert",)  # they give position_ids only to the rotary embedding


class Documents(NamedTuple):
    """One of the two is given."""

    offsets: tuple[Tensor, Tensor] | None = None  # of the queries and the keys, through all rows
    labels: Tensor | None = None  # [batch, length], for queries and keys alike
    has_padding: bool = False  # whether the mask's padding may hide some key

    def label_tokens(self, batch: int, q_len: int, kv_len: int) -> tuple[Tensor, Tensor]:
        """Returns [batch, q_len] and [batch, kv_len], which are equal within a document."""
        if self.offsets is None:
            assert self.labels is not None
            return self.labels, self.labels
        of_queries, of_keys = (
            torch.bucketize(torch.arange(batch * n, device=each.device), each, right=True)
            for each, n in zip(self.offsets, (q_len, kv_len), strict=True)
        )
        is_spare = (of_keys == 0) | (of_keys == len(self.offsets[1]))
        return of_queries.view(batch, q_len), of_keys.masked_fill(is_spare, -1).view(batch, kv_len)


def _from_labels(labels: Tensor) -> Documents | None:
    """Counts the documents on the host if it can, since workspaces grow with their number."""
    if not can_read_on_host(labels):
        return Documents(labels=labels, has_padding=True)
    starts = labels.diff(prepend=labels[:, :1] - 1).flatten() != 0
    offsets = torch.cat([starts, starts.new_ones(1)]).nonzero().flatten()
    return Documents(offsets=(offsets, offsets)) if len(offsets) > len(labels) + 1 else None


def _from_positions(positions: Tensor, real: Tensor | None, batch: int) -> Documents | None:
    """As for FlashAttention, a document starts at each least position, unless there is padding."""
    if real is not None and batch > 1:
        return None
    labels = (positions == positions.amin(1, keepdim=True)).cumsum(1).expand(batch, -1)
    return _from_labels(labels if real is None else labels * real.all())


def find_documents(
    mask: Any,
    scores: tuple[int, ...],
    offsets: tuple[Tensor | None, Tensor | None],
    positions: Any,
) -> Documents | None:
    """Returns None if each row is one document, or if a mask of the user's own decides."""
    batch, _, q_len, kv_len = scores
    if mask is not None and not isinstance(mask, LazyMask):
        return None
    real = None if mask is None else mask.given["attention_mask"]
    of_queries, of_keys = offsets
    if of_queries is not None and of_keys is not None:
        # The offsets of a padded batch would count its real tokens, and add nothing to its mask.
        is_padded_batch = real is not None and batch > 1
        return None if is_padded_batch else Documents((of_queries, of_keys), None, real is not None)
    if of_queries is not None or of_keys is not None:
        raise ValueError('attn_implementation="ext" needs both cu_seq_lens_q and cu_seq_lens_k')
    if q_len != kv_len or q_len == 1:
        return None
    if mask is not None and mask.documents is not None:
        return mask.documents[0]
    documents, labels = None, None if mask is None or not mask.pattern else mask.pattern.documents
    if labels is not None and labels.shape == (batch, q_len):
        documents = _from_labels(labels)
    elif isinstance(positions, Tensor) and positions.shape in ((1, q_len), (batch, q_len)):
        documents = _from_positions(positions, real, batch)
    if mask is not None and not torch.compiler.is_compiling():
        mask.documents = (documents,)  # for the other layers
    return documents


def _hand_positions_down(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    positions = kwargs.get("position_ids")
    if positions is None and len(args) > 1:
        positions = inspect.signature(model.forward).bind(*args).arguments.get("position_ids")
    if positions is None or model.config._attn_implementation != "ext":
        return None
    return args, kwargs | {"packed_position_ids": positions}


def let_attention_see_positions(model: Any) -> None:
    if model.config.model_type in _KEEP_THEIR_POSITIONS:
        model.register_forward_pre_hook(_hand_positions_down, with_kwargs=True)
