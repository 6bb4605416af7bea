"""The loop that runs every op on a GPU: find a plan for the size class, bind the sizes, launch."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchext.runtime import _launcher, driver, self_check
from torchext.runtime import device as devices
from torchext.runtime.args import Args, signature_of
from torchext.runtime.copies import Copies
from torchext.runtime.params import WORK_COUNTER
from torchext.runtime.plan import Plan
from torchext.runtime.sizes import Tape
from torchext.runtime.tensor_meta import TensorMeta, meta_of, meta_with_alignment

# What a call does that the kernels cannot take as it is. It gets the record with its tensors.
Detour: TypeAlias = Callable[[Any], Sequence[Tensor]]
# What a planner returns: the results among its buffers, the copies to make first, or a detour.
Outcome: TypeAlias = Sequence[TensorMeta] | Copies | Detour
Action: TypeAlias = driver.ReadyPlan | Copies | Detour
# For one op, with the same types, ranks and settings.
_MAX_SIZE_CLASSES, _MAX_BINDINGS = 256, 64


class _Selection(NamedTuple):
    """What was chosen for a size class, and the formulas that recognise and bind its sizes."""

    formulas: _launcher.Formulas
    action: Action


class Runner(Generic[Args]):
    """Calls with a record of tensors, and returns the results.

    `planner` gets an empty Plan and the record with TensorMetas, whose sizes may be symbolic
    (sizes.py). It checks the call, and adds buffers and launches. It has to be a pure function.
    """

    def __init__(self, op: str, record: type[Args], planner: Callable[[Plan, Any], Outcome]):
        self.op, self._signature, self._planner = op, signature_of(record), planner

    def __call__(self, args: Args) -> Sequence[Tensor]:
        tensors, ints, floats, settings = self._signature.unpack(args)
        kinds, sizes, addresses = driver.signature(tensors)
        selections, bindings = driver.selections(self, kinds, settings)
        exact_sizes = (sizes, *ints) if ints else sizes
        if not (binding := bindings.get(exact_sizes)):
            if len(bindings) >= _MAX_BINDINGS:
                bindings.clear()
            binding = bindings[exact_sizes] = self._bind(selections, args, sizes, ints)
        bound, action = binding
        if isinstance(action, driver.ReadyPlan):
            return driver.run(action, bound, addresses, floats)
        return self(action.apply(args)) if isinstance(action, Copies) else action(args)

    def plan(
        self, gpu: devices.Gpu, args: Args, describe: Callable[[Any], TensorMeta] = meta_of
    ) -> Plan | Copies | Detour:
        """Plans a call without running or compiling anything."""
        slots = itertools.count(WORK_COUNTER.slot + 1)
        described = args.map_tensors(lambda tensor: describe(tensor)._replace(slot=next(slots)))
        plan = Plan(gpu, device_of(described), first_buffer_slot=next(slots))
        outcome = self._planner(plan, described)
        if isinstance(outcome, Copies) or callable(outcome):
            return outcome
        plan.results = outcome
        return plan

    def _bind(
        self, selections: list[_Selection], args: Args, sizes: bytes, ints: list[int]
    ) -> tuple[Any, Action]:
        """Finds or makes the selection for these sizes, puts it first, and evaluates it."""
        known = list(selections)  # another thread may be reordering them
        for index, selection in enumerate(known):
            if bound := selection.formulas.evaluate(sizes, ints):
                del known[index]
                break
        else:
            selection = self._select(args)
            if not (bound := selection.formulas.evaluate(sizes, ints)):
                raise ValueError(f"ext::{self.op}: the sizes are too large for 64-bit arithmetic")
        selections[:] = [selection, *known[: _MAX_SIZE_CLASSES - 1]]
        return bound, selection.action

    def _select(self, args: Args) -> _Selection:
        tensors, ints, *_ = self._signature.unpack(args)
        device = device_of(args)
        gpu = devices.capable_gpu(self.op, device)
        sizes = [n for each in tensors if each is not None for n in (*each.shape, *each.stride())]
        tape = Tape([*sizes, *ints])
        symbols = iter(tape.inputs)

        def symbolic(tensor: Tensor) -> TensorMeta:
            shape, strides = (list(itertools.islice(symbols, tensor.ndim)) for _ in range(2))
            return meta_with_alignment(tensor).view(shape, strides)

        described = self._signature.with_ints(args.map_tensors(symbolic), symbols)
        plan = self.plan(gpu, described)
        if isinstance(plan, Plan) and not self_check.allows(plan):
            plan = self.plan(dataclasses.replace(gpu, forces_sm80=True), described)
        if isinstance(plan, Plan):
            return _Selection(*driver.make_ready(plan, tape))
        return _Selection(tape.compile(), plan)


def device_of(args: Any) -> torch.device:
    """Returns the device that a record names, or else that of its first tensor."""
    return args.device if hasattr(args, "device") else next(iter(args)).device
