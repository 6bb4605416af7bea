"""The record of an op, from which come its schema, its fake and its dispatcher entries."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from torchext.runtime import device as devices
from torchext.runtime import torch_private
from torchext.runtime.args import Args, signature_of
from torchext.runtime.runner import device_of
from torchext.runtime.tensor_meta import TensorMeta, allocate

_library = torch.library.Library("ext", "FRAGMENT")
# Without the second tag, Inductor could hand over an operand in a layout that has to be copied.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_PACKINGS: dict[str, Callable[[Sequence[Tensor]], Any]] = {
    "Tensor": operator.itemgetter(0),
    "Tensor[]": list,
    "()": lambda results: None,
}
OPS: dict[str, "Op[Any]"] = {}


class Backward(NamedTuple):
    """What an op's backward formula is given, beside the arguments."""

    results: Sequence[Tensor]  # those that are saved
    d_results: Sequence[Any]  # None for a result that was not used
    wanted: Sequence[str]  # the tensors that need a gradient, by name


@dataclass(frozen=True, kw_only=True)
class Autograd:
    backward: Callable[[Any, Backward], Mapping[str, Tensor]]  # gives the gradients by name
    saved_results: int = 0  # if it saves some, then the others have no gradient
    # Takes a call that needs gradients, and the function that records it. It may change the call.
    forward: Callable[[Any, Callable[[Any], Sequence[Tensor]]], Sequence[Tensor]] | None = None


@dataclass(kw_only=True, eq=False)
class Op(Generic[Args]):
    """Creating one registers `torch.ops.ext.<name>`. Its functions return a list of results."""

    name: str
    args: type[Args]
    returns: str = "Tensor"  # as in a schema
    results: Callable[[Any], Sequence[TensorMeta]]  # checks a described call
    reference: Callable[[Any], Sequence[Tensor]]  # in plain PyTorch, for a checked call
    on_gpu: Callable[[Any], Sequence[Tensor]]
    autograd: Autograd | None = None  # without it, the results are constants

    def __post_init__(self) -> None:
        self.signature = signature_of(self.args)
        _library.define(f"{self.name}({self.signature}) -> {self.returns}", tags=_TAGS)
        self.overload = getattr(torch.ops.ext, self.name).default
        self.pack = _PACKINGS.get(self.returns, tuple)  # turns results into what the schema returns
        # An op that names its device may have no tensor to be dispatched by.
        self._is_factory = any(each.type == "Device" for each in self.signature.arguments)
        # Python calls a bound method faster than the object.
        self._on_gpu = self.on_gpu.__call__  # type: ignore[operator]
        for key in ["CompositeExplicitAutograd"] if self._is_factory else ["CPU", "CUDA"]:
            _library.impl(self.name, self._run, key)
        if self.autograd:
            _library.impl(self.name, self._run_under_autograd, "Autograd", with_keyset=True)
        else:
            _library.impl(self.name, torch.library.fallthrough_kernel, "Autograd")
        if self.signature.written:
            _library.impl(self.name, self._note_writes, "ADInplaceOrView", with_keyset=True)
        torch.library.register_fake(f"ext::{self.name}", self._fake, lib=_library)
        OPS[self.name] = self

    def __call__(self, args: Args) -> Sequence[Tensor]:
        """Calls the op through the dispatcher."""
        return _as_sequence(self.overload(*args))

    def _record(self, values: Sequence[Any]) -> Args:
        args = self.args(*values)
        return (
            args.replace(device=devices.with_index(device_of(args))) if self._is_factory else args
        )

    def _fake(self, *values: Any) -> Any:
        described = self._record(values).described()
        return self.pack([allocate(each) for each in self.results(described)])

    def run(self, args: Args) -> Sequence[Tensor]:
        """Calls the op around the dispatcher, for another op that is past it."""
        if devices.gpu_of(device_of(args)):
            return self.on_gpu(args)
        self.results(args.described())
        return self.reference(args)

    def _run(self, *values: Any) -> Any:
        if not self._is_factory and values[0].is_cuda:
            return self.pack(self._on_gpu(self.args(*values)))
        return self.pack(self.run(self._record(values)))

    def _note_writes(self, keyset: torch.DispatchKeySet, *values: Any) -> Any:
        """Lets autograd notice that a tensor which it saved has changed."""
        written = (getattr(self.args(*values), name) for name in self.signature.written)
        torch.autograd.graph.increment_version([each for each in written if each is not None])
        return torch_private.redispatch_below_writes(self.overload, keyset, values)

    def _run_below_autograd(self, keyset: torch.DispatchKeySet, values: Sequence[Any]) -> Any:
        if torch_private.is_plain_cuda(keyset):  # a second trip through the dispatcher is slow
            return self.pack(self._on_gpu(self.args(*values)))
        return torch_private.redispatch_below_autograd(self.overload, keyset, values)

    def _run_under_autograd(self, keyset: torch.DispatchKeySet, *values: Any) -> Any:
        if not torch_private.needs_gradients(values):
            return self._run_below_autograd(keyset, values)

        def record(args: Args) -> Sequence[Tensor]:
            return _Differentiated.apply((self, keyset, args), *self.signature.tensors(args))

        assert self.autograd
        args, forward = self.args(*values), self.autograd.forward
        return self.pack(forward(args, record) if forward else record(args))


def run_by_name(op: str, args: Any) -> Sequence[Tensor]:
    return OPS[op].run(args)


def _as_sequence(results: Any) -> Sequence[Tensor]:
    return (results,) if isinstance(results, Tensor) else results or ()


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, Any, Any], *tensors: Tensor | None) -> Any:
        op, keyset, args = call
        results = _as_sequence(op._run_below_autograd(keyset, tuple(args)))
        ctx.op, ctx.names = op, op.signature.tensor_names(args)
        ctx.settings = op.signature.with_tensors(args, [None] * len(tensors))
        unsaved, saved_results = op.signature.unsaved, op.autograd.saved_results
        saved = [None if n in unsaved else t for n, t in zip(ctx.names, tensors, strict=True)]
        ctx.save_for_backward(*results[:saved_results], *saved)
        ctx.set_materialize_grads(False)
        if saved_results:
            ctx.mark_non_differentiable(*results[saved_results:])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> Any:
        op, saved, gradients = ctx.op, ctx.saved_tensors, {}
        count = op.autograd.saved_results
        needs = zip(ctx.names, ctx.needs_input_grad[1:], strict=True)
        wanted = [name for name, is_needed in needs if is_needed]
        if any(each is not None for each in d_results):
            args = op.signature.with_tensors(ctx.settings, saved[count:])
            gradients = op.autograd.backward(args, Backward(saved[:count], d_results, wanted))
        for name in wanted:
            if not op.signature.tensor_args[name.partition("[")[0]].gradient:
                raise NotImplementedError(f"ext::{op.name} has no gradient for {name}")
        return None, *map(gradients.get, ctx.names)


def define_composite(name: str, record: type[Args], function: Callable[[Args], Tensor]) -> Any:
    """Registers an op that is made of PyTorch's, so that a compiler sees through it."""
    _library.define(f"{name}({signature_of(record)}) -> Tensor", tags=_TAGS)
    _library.impl(name, lambda *values: function(record(*values)), "CompositeImplicitAutograd")
    return getattr(torch.ops.ext, name).default
