"""The mask that a model gets: eager's additive tensor, computed only if the model reads it."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import masking_utils

from torchext.attention.traced import Mod
from torchext.integrations.hugging_face.mask_patterns import Pattern, pattern_of
from torchext.runtime import torch_private
from torchext.runtime.tensor_meta import METADATA_QUERIES
from torchext.runtime.torch_private import CompileContext, tree_map_only

_NO_SKIPS = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
_PLAIN_KINDS: dict[Any, Any] = {(None, None): "full", (None, 0): "causal"}  # by window


def _eager_mask(given: dict[str, Any]) -> Tensor:
    return masking_utils.eager_mask(**(given | _NO_SKIPS))


def _is_compiler_looking() -> bool:
    """Whether Dynamo itself is asking, about an input of a graph, and not the code it traces."""
    return not torch.compiler.is_dynamo_compiling() and CompileContext.try_get() is not None


def can_read_on_host(tensor: Tensor) -> bool:
    return not (tensor.is_meta or masking_utils.is_tracing(tensor))


class LazyMask(Tensor):
    """[batch, 1, queries, keys]. Most models only hand it on, and `function` then stands for it.

    Any other use gets the dense tensor, which from then on is the mask: the model may edit it. Its
    own storage is one NaN, so that a use that evades `__torch_function__` shows.
    """

    given: dict[str, Any]  # transformers' arguments to `mask`
    pattern: Pattern | None  # of its function, without the padding
    materialised: Tensor | None
    documents: tuple[Any] | None  # once a layer has looked for them
    has_padding: bool | None  # likewise
    for_sdpa: tuple[Tensor | None] | None

    def dense(self) -> Tensor:
        if self.materialised is None:
            self.materialised = _eager_mask(self.given)
        return self.materialised

    def function(self) -> Mod:
        """Whether a key is visible, by positions within this call."""
        given = self.given
        function = given.get("mask_function", masking_utils.causal_mask_function)
        offsets = given.get("q_offset", 0), given.get("kv_offset", 0)
        if (real := given.get("attention_mask")) is not None:
            function = masking_utils.and_masks(function, masking_utils.padding_mask_function(real))
        if any(isinstance(each, Tensor) or each != 0 for each in offsets):
            function = masking_utils.add_offsets_to_mask_function(function, *offsets)
        return function

    def may_have_padding(self) -> bool:
        """Looks once if the host can, since tokenizers give a mask even where nothing is padded."""
        real = self.given["attention_mask"]
        if real is None or not can_read_on_host(real):
            return real is not None
        if self.has_padding is None:
            self.has_padding = not real.all()
        return self.has_padding

    def flex_options(self) -> dict[str, Any]:
        """Gives `flex_attention` a mod only for what it cannot do natively."""
        given, pattern = self.given, self.pattern
        q_offset, kv_offset = given.get("q_offset", 0), given.get("kv_offset", 0)
        is_fixed = not isinstance(q_offset, Tensor) and not isinstance(kv_offset, Tensor)
        if pattern is None or pattern.documents is not None or not is_fixed:
            return {"mask_mod": self.function()}
        options: dict[str, Any] = {"window": (pattern.left, pattern.right)}
        shift = q_offset - kv_offset
        if shift != 0 and pattern.right == 0 and shift == given["kv_length"] - given["q_length"]:
            options["causal"] = "bottom_right"
        elif shift != 0 and options["window"] != (None, None):
            return {"mask_mod": self.function()}
        if self.may_have_padding():
            real_keys = given["attention_mask"][:, kv_offset:]
            options["mask_mod"] = lambda batch, head, q, kv: real_keys[batch, kv]
        return options

    def sdpa_arguments(self) -> tuple[Tensor | None, bool]:
        """Returns the mask that "sdpa" would have made, and whether None then means causal."""
        found = self.for_sdpa or (masking_utils.sdpa_mask(**self.given),)
        if not torch.compiler.is_compiling():  # a checkpointed layer may have no side effects
            self.for_sdpa = found
        return found[0], self.given.get("allow_is_causal_skip", True)

    def plain_kind(self, scores: tuple[int, ...]) -> Literal["full", "causal"] | None:
        """Says what the mask is for scores of this shape, if it is no more than that."""
        if torch.compiler.is_compiling() or self.materialised is not None:
            return None
        given, (batch, _, q_len, kv_len) = self.given, scores
        if (batch, q_len, kv_len) != (given["batch_size"], given["q_length"], given["kv_length"]):
            return None
        if q_len == 1:
            return "full" if self.sdpa_arguments()[0] is None else None
        if self.documents != (None,):  # the first layer looks for them
            return None
        options = self.flex_options()
        return _PLAIN_KINDS.get(options["window"]) if options.keys() == {"window"} else None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in METADATA_QUERIES or _is_compiler_looking():
            with torch_private.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        # `generate`, checkpointing and device maps apply these to all that they hand on.
        if func in (Tensor.contiguous, Tensor.detach):
            return args[0]
        if func is Tensor.to and isinstance(args[0], LazyMask):
            empty = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            if not torch.compiler.is_compiling() and empty.to(*args[1:], **kwargs) is empty:
                return args[0]
        args, kwargs = tree_map_only(LazyMask, LazyMask.dense, (args, kwargs))
        return func(*args, **kwargs)


def mask(**given: Any) -> Tensor:
    """Makes a mask that is never None or boolean, which "eager" code would misread."""
    q_length, kv_length = given["q_length"], given["kv_length"]
    if q_length == 1 and not given.get("allow_is_causal_skip", True):
        return _eager_mask(given)  # small, and a plain tensor can be an input of a CUDA graph
    # A static cache advances its tensor of offsets before the layers read it.
    for name in ("q_offset", "kv_offset"):
        if isinstance(given.get(name), Tensor):
            given[name] = given[name].clone()
    given["attention_mask"] = masking_utils.prepare_padding_mask(
        given.get("attention_mask"), kv_length, given.get("kv_offset", 0)
    )
    dtype, device = given.get("dtype", torch.float32), given.get("device")
    nothing = torch.full((), torch.nan, dtype=dtype, device=device)
    lazy = nothing.expand(given["batch_size"], 1, q_length, kv_length).as_subclass(LazyMask)
    lazy.given = given
    lazy.materialised = lazy.documents = lazy.has_padding = lazy.for_sdpa = None
    lazy.pattern = pattern_of(given.get("mask_function", masking_utils.causal_mask_function))
    return lazy
