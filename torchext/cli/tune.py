"""Checks and times our kernels beside PyTorch's, and keeps the outcome for the backend."""

import functools
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from triton.testing import do_bench

from torchext.cli import check
from torchext.cli.trials import Sides, Trial, trials
from torchext.inductor import tuning
from torchext.runtime import cache
from torchext.runtime import device as devices

_ROUNDS = 3  # in which the sides take turns, since a GPU's clock drifts as it warms
_TOLERANCE = 2**-6  # in proportion to a result's norm; each side rounds to bf16 on its own
_ROW = "| {:>5} | {:36} | {:34} | {:>12} | {:>10} | {:>7} |"

_Call = Callable[[], Sequence[Tensor]]


class _NotComparedError(Exception):
    def __init__(self, reason: str, is_our_fault: bool) -> None:
        super().__init__(reason)
        self.is_our_fault = is_our_fault


def _with_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    out, learned = function(*inputs), [each for each in inputs if each.requires_grad]
    # Attention's output has its queries' shape here.
    return [out, *(torch.autograd.grad(out, learned, inputs[0].detach()) if learned else ())]


def _calls(sides: Sides) -> tuple[_Call, _Call]:
    pytorch = sides.pytorch
    if sides.compiles_pytorch:
        torch.compiler.reset()  # beyond its limit of recompiles, Dynamo would run it eagerly
        pytorch = torch.compile(pytorch, dynamic=False)
    return (
        functools.partial(_with_gradients, pytorch, sides.inputs),
        functools.partial(_with_gradients, sides.ours, sides.inputs),
    )


def _results(call: _Call, is_ours: bool) -> Sequence[Tensor]:
    try:
        return call()
    except RuntimeError as error:
        reason = f"{'Ours' if is_ours else 'PyTorch'} raised: {str(error).strip().splitlines()[0]}"
        is_our_fault = is_ours and not isinstance(error, torch.OutOfMemoryError)
        raise _NotComparedError(reason, is_our_fault) from None


def _require_agreement(pytorch: _Call, ours: _Call) -> None:
    pairs = zip(_results(pytorch, is_ours=False), _results(ours, is_ours=True), strict=True)
    for expected, found in pairs:
        error = ((found.double() - expected).norm() / expected.double().norm()).item()
        if not error <= (_TOLERANCE if expected.is_floating_point() else 0):
            raise _NotComparedError(f"The results differ by {error:.2g}", is_our_fault=True)


def _microseconds(trial: Trial, device: torch.device) -> list[float]:
    """Returns PyTorch's time and ours."""
    calls = _calls(trial.make(device))
    _require_agreement(*calls)
    rounds = [
        [do_bench(call, warmup=10, rep=30, return_mode="median") for call in calls]
        for _ in range(_ROUNDS)
    ]
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]


def _run_trials(gpu: devices.Gpu, device: torch.device) -> tuple[tuning.Speedups, int]:
    """Prints a Markdown table as it goes. Also returns the number of our faults."""
    print(_ROW.format("Trial", "Workload", "Shape", "PyTorch, µs", "Ours, µs", "Speedup"))
    print("|---:|---|---|---:|---:|---:|", flush=True)
    every, speedups, faults = list(trials(gpu)), tuning.Speedups(), 0
    for number, trial in enumerate(every, start=1):
        try:
            pytorch, ours = _microseconds(trial, device)
            speedup = pytorch / ours
            cells = f"{pytorch:.1f}", f"{ours:.1f}", f"{speedup:.2f}"
        except _NotComparedError as error:
            speedup, cells = tuning.NOT_COMPARED, ("", "", str(error))
            faults += error.is_our_fault
        speedups[trial.workload] = min(speedup, speedups.get(trial.workload, speedup))
        print(
            _ROW.format(f"{number}/{len(every)}", trial.workload, trial.shape, *cells), flush=True
        )
    return speedups, faults


def run(index: int | None) -> int:
    """Tunes that GPU, or the first, and returns the exit code."""
    device = check.chosen_device(index)
    gpu = devices.gpu_of(device)
    if not gpu or gpu.limitation:
        raise ValueError(
            f"there is nothing to tune: {gpu.limitation if gpu else 'PyTorch sees no GPU'}"
        )
    if check.run(index):
        return 1
    print()
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        speedups, faults = _run_trials(gpu, device)
    tuning.write(gpu, speedups)
    won = sum(map(tuning.wins, speedups.values()))
    print(
        f"\nOurs was the faster at every shape in {won} of {len(speedups)} workloads, and the "
        f"backend now swaps those on {gpu.name}. The outcome is kept in {cache.folder()}."
    )
    if faults:
        print(f"Our kernels failed {faults} trials. Please report this, with the output above.")
    return int(faults > 0)
