"""Every private name of PyTorch's that torchext uses. tests/test_torch_private.py resolves each.

A name is looked up when it is first used. So importing torchext does not load the compiler, and a
release that moves one breaks only what needs it.
"""

import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

NAMES = {
    # Launching.
    "current_cuda_device": "torch._C:_cuda_getDevice",
    "current_raw_stream": "torch._C:_cuda_getCurrentRawStream",
    "dlpack_exchange_api": "torch:Tensor.__dlpack_c_exchange_api__",
    "empty_strided_cuda": "torch._C:_dynamo.guards._empty_strided_cuda",
    # Dispatching.
    "DisableTorchFunctionSubclass": "torch._C:DisableTorchFunctionSubclass",
    "alert_not_deterministic": "torch._prims_common:alert_not_deterministic",
    "are_functorch_transforms_active": "torch._C:_are_functorch_transforms_active",
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map": "torch.utils._pytree:tree_map",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    # Tracing.
    "CompileContext": "torch._guards:CompileContext",
    "FakeTensor": "torch._subclasses:FakeTensor",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "OptimizedModule": "torch._dynamo:OptimizedModule",
    "allow_side_effects": (
        "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer"
    ),
    "dynamo_bypassing_wrapper": "torch._higher_order_ops.wrap:dynamo_bypassing_wrapper",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "enter_autocast": "torch.amp.autocast_mode:_enter_autocast",
    "exit_autocast": "torch.amp.autocast_mode:_exit_autocast",
    "frame_hook": "torch._C:_dynamo.eval_frame.get_eval_frame_callback",
    "jagged_view": "torch.nested._internal.nested_tensor:nested_view_from_values_offsets",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "unset_fake_temporarily": "torch._subclasses.fake_tensor:unset_fake_temporarily",
    # Compiling.
    "aot_autograd_config": "torch._functorch.config",
    "compile_fx_module": "torch._inductor.compile_fx:",
    "constrain_to_fake_tensors": "torch._inductor.lowering:constrain_to_fake_tensors",
    "custom_graph_pass": "torch._inductor.custom_graph_pass",
    "inductor_config": "torch._inductor.config",
    "list_mode_options": "torch._inductor:list_mode_options",
    "lowerings": "torch._inductor.lowering:lowerings",
    "make_fallback": "torch._inductor.lowering:make_fallback",
    # What `tune` times beside ours.
    "grouped_mm": "torch:_grouped_mm",
    "int_mm": "torch:_int_mm",
    "scaled_grouped_mm": "torch:_scaled_grouped_mm",
    "scaled_mm": "torch:_scaled_mm",
    # Sharding.
    "resolve_process_group": "torch.distributed.distributed_c10d:_resolve_process_group",
    "permute_tensor": "torch.distributed._functional_collectives:permute_tensor",
    "wait_tensor": "torch.distributed._functional_collectives:wait_tensor",
    "dtensor_handlers": "torch.distributed.tensor:DTensor._op_dispatcher._custom_op_handlers",
}
BINDING_MODULES = ("torch._C", "torch._VF")  # where functions such as torch.add claim to live


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found = globals()[name] = pkgutil.resolve_name(NAMES[name])
    except AttributeError as error:
        raise ImportError(f"PyTorch {torch.__version__} lacks {NAMES[name]}") from error
    return found


_Key = torch._C.DispatchKey
_CUDA_KEYS = torch.DispatchKeySet(_Key.CUDA).add(_Key.AutogradCUDA)
_PLAIN_CUDA_KEYSETS = {_CUDA_KEYS.raw_repr(), _CUDA_KEYS.add(_Key.ADInplaceOrView).raw_repr()}


def is_plain_cuda(keyset: torch.DispatchKeySet) -> bool:
    """Whether nothing lies between autograd and the GPU."""
    return keyset.raw_repr() in _PLAIN_CUDA_KEYSETS


def redispatch_below_autograd(op: Any, keyset: torch.DispatchKeySet, args: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keyset & torch._C._after_autograd_keyset, *args)


def redispatch_below_writes(op: Any, keyset: torch.DispatchKeySet, args: Sequence[Any]) -> Any:
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return op.redispatch(keyset & torch._C._after_ADInplaceOrView_keyset, *args)


def needs_gradients(args: Sequence[Any]) -> bool:
    """Whether a call on these values is differentiated, in either mode."""
    is_recorded = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
    return is_recorded or forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether anything on this thread intercepts, transforms or records operators."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    )


def schema_of(op: Any) -> Any:
    return op._schema


def qualified_name(function: Any) -> str | None:
    """Returns a name such as "aten::add" for an overload or a packet, and otherwise None."""
    schema = getattr(function, "_schema", None)
    return schema.name if schema else getattr(function, "_qualified_op_name", None)


def is_erased(node: Any) -> bool:
    return node._erased


def count_writes(tensor: torch.Tensor) -> int | None:
    """Returns None for a tensor of inference mode, whose writes PyTorch does not count."""
    return None if tensor.is_inference() else tensor._version


def storage_identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def fake_mode_of(tensor: Any) -> Any:
    tensor = getattr(tensor, "_local_tensor", tensor)  # of a DTensor
    return (tensor._values if tensor.layout == torch.jagged else tensor).fake_mode


def expression_of(size: torch.SymInt) -> Any:
    return size.node.expr


def example_of(size: torch.SymInt) -> Any:
    return size.node.hint


def is_jagged_size(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.is_nested_int()


def known_jagged_lengths(tensor: Any) -> tuple[Any, Any]:
    """Returns the least and the largest length where they are cached, and reads no offset."""
    return tensor._maybe_min_seqlen, tensor._maybe_max_seqlen


def state_metadata(state_dict: Any) -> Any:
    """Returns what a state dict records of each module, beside its tensors, or None."""
    return getattr(state_dict, "_metadata", None)


def is_compiled_function(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def mark_constant_result(function: Any) -> None:
    function._dynamo_marked_constant = True


def reset_cuda_graph_trees() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def rename_fallback_call(results: Sequence[Any], name: str) -> None:
    """Has Inductor's code call `name` for the fallback op whose lowering gave these results."""
    (kernel,) = results[0].data.data.inputs
    kernel.python_kernel_name = name


def int8_weight_only_operands(node: torch.fx.Node) -> Sequence[Any] | None:
    """Returns x, the weights and their scales, for PyTorch's op or Inductor's stand-in for it."""
    if node.target is torch.ops.aten._weight_int8pack_mm.default:
        return node.args
    if getattr(node.target, "__name__", "") == "woq_int8":
        return [node.kwargs[name] for name in ("x", "weight", "scales")]
    return None
