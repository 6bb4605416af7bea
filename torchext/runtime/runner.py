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
_MAX_SIZE_CLASSES = 256  # for one op, with the same types, ranks and settings


class _Selection(NamedTuple):
    """What was chosen for a size class, and the formulas that recognise and bind its sizes."""

    formulas: _launcher.Formulas
    action: driver.ReadyPlan | Copies | Detour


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
        selections = driver.selections(self, kinds, settings)
        # The first selection is the one that was used last.
        formulas, action = selections[0] if selections else self._add(selections, args)
        if not (bound := formulas.evaluate(sizes, ints)):
            bound, action = self._search(selections, args, sizes, ints)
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

    def _search(
        self, selections: list[_Selection], args: Args, sizes: bytes, ints: list[int]
    ) -> tuple[Any, driver.ReadyPlan | Copies | Detour]:
        """Finds or makes the selection for these sizes, puts it first, and binds them."""
        for selection in (others := list(selections)):  # another thread may be reordering them
            if bound := selection.formulas.evaluate(sizes, ints):
                others.remove(selection)
                selections[:] = [selection, *others]
                return bound, selection.action
        formulas, action = self._add(selections, args)
        if not (bound := formulas.evaluate(sizes, ints)):
            raise ValueError(f"ext::{self.op}: the sizes are too large for 64-bit arithmetic")
        return bound, action

    def _add(self, selections: list[_Selection], args: Args) -> _Selection:
        selection = self._select(args)
        selections[:] = [selection, *selections[: _MAX_SIZE_CLASSES - 1]]
        return selection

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
