"""`torchext.from_pretrained`, and the quantizer that transformers calls for it."""

import copy
import json
import os
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.hub import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from torchext.checkpoints import saving
from torchext.checkpoints.files import Files
from torchext.checkpoints.loading import Loader
from torchext.checkpoints.schemes import schemes_of
from torchext.gemm.quantized_linear import set_activation_quantization

_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_NOT_SUPPORTED = ("quantization_config", "tp_plan", "distributed_config", "key_mapping")


@register_quantization_config("ext")
class ExtConfig(QuantizationConfigMixin):
    """Carries a checkpoint's own config past the quantizer that transformers has for it."""

    def __init__(self, stored: dict[str, Any], quant_method: Any = "ext") -> None:
        self.stored, self.quant_method = stored, quant_method

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.stored)


@register_quantizer("ext")
class ExtQuantizer(HfQuantizer):
    requires_calibration = True  # it only loads: `torchext.quantize` converts
    quantization_config: ExtConfig
    loader: Loader | None = None
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        schemes = schemes_of(self.quantization_config.stored)
        self.loader = Loader(model, Files(kwargs["checkpoint_files"]), schemes)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self.loader:
            self.loader.finish()
        self.loader = None  # which closes the files
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "peft_config", None):  # only the adapters are saved
            return None, {}
        model.config.quantization_config = ExtConfig(saving.quantization_config(model))
        saving.keep_only_renamings(model)
        return saving.state_dict(model), {}


def mark_as_quantized(model: Any) -> None:
    """Does for a converted model what loading does, so that it can be saved."""
    model.hf_quantizer = ExtQuantizer(ExtConfig(saving.quantization_config(model)))
    model.is_quantized, model.quantization_method = True, "ext"
    model.hf_quantizer.postprocess_model(model)


def _take_stored_config(config: Any, name: str, hub: dict[str, Any]) -> dict[str, Any] | None:
    for holder in (config, config.get_text_config(decoder=True)):
        if stored := getattr(holder, "quantization_config", None):
            del holder.quantization_config
            stored = stored if isinstance(stored, dict) else stored.to_dict()
            return {"quant_method": "modelopt", **stored} if "quant_algo" in stored else stored
    path = cached_file(
        name, "hf_quant_config.json", _raise_exceptions_for_missing_entries=False, **hub
    )
    return {"quant_method": "modelopt", **json.loads(Path(path).read_text())} if path else None


def from_pretrained(
    model_class: Any,
    name_or_folder: str | os.PathLike[str],
    *,
    quantize_activations: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Loads a transformers model, whose quantised layers then run on our kernels.

    Args:
        model_class: Such as `AutoModelForCausalLM`.
        name_or_folder: A checkpoint of one of the kinds in docs/quantized.md. One that is not
            quantised loads as it always does.
        quantize_activations: As in `quantize`.
        **kwargs: Those of transformers' `from_pretrained`.

    Raises:
        NotImplementedError: For a variant that we cannot run, before any weight is read.
        ValueError: If a quantised layer has a tensor that is missing or misshapen.
    """
    name, hub = os.fspath(name_or_folder), {k: kwargs[k] for k in _HUB_OPTIONS if k in kwargs}
    config, others = copy.deepcopy(kwargs.get("config")), kwargs
    if config is None or isinstance(config, str | os.PathLike):
        trust = {"trust_remote_code": kwargs.get("trust_remote_code")}
        changes = {k: v for k, v in kwargs.items() if k not in ("dtype", *_NOT_SUPPORTED, "config")}
        config, others = AutoConfig.from_pretrained(
            config or name, return_unused_kwargs=True, **changes | trust
        )
        others = {k: v for k, v in kwargs.items() if k in others or k in (*hub, *trust, "dtype")}
    stored = _take_stored_config(config, name, hub)
    if stored is None:
        return model_class.from_pretrained(name, **kwargs)
    schemes_of(stored)  # refuses before the weights are downloaded
    if given := [option for option in _NOT_SUPPORTED if kwargs.get(option) is not None]:
        raise NotImplementedError(f"from_pretrained takes no {given[0]} for a quantised checkpoint")
    config.quantization_config = {"quant_method": "ext", "stored": stored}
    loaded = model_class.from_pretrained(name, **others | {"config": config})
    model = loaded[0] if kwargs.get("output_loading_info") else loaded
    set_activation_quantization(model, quantize_activations)
    return loaded
