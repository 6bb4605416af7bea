"""Whole models, over the best of their baselines. Arguments choose sections."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import by_hand  # noqa: F401
import torch
import transformers
from families import FAMILIES, Family, build, padded_tokens, training_inputs
from harness import Calls, check, main, progress, record

BACKENDS = ("inductor", "ext")
PROMPTS, PROMPT_LENGTH, NEW_TOKENS = 8, 1024, 32


def training_step(family: Family, backend: str | None) -> Callable[[], Any]:
    model, inputs = build(family), training_inputs(family)
    run = torch.compile(model, backend=backend) if backend else model

    def step() -> Any:
        out = run(**inputs).last_hidden_state
        out.backward(out.detach())
        model.zero_grad()
        return out.detach()

    return step


def training_steps(family: Family) -> Calls:
    steps = {"eager": training_step(family, None), "inductor": training_step(family, "inductor")}
    if family.by_hand:
        steps["by hand"] = training_step(family._replace(attention=family.by_hand), "inductor")
    return steps | {"ext": training_step(family, "ext")}


def generations(family: Family, cache: str) -> Calls:
    """With a static cache, transformers compiles the decoding step alone, with CUDA graphs."""
    inputs = padded_tokens(PROMPTS, min(PROMPT_LENGTH, family.length - NEW_TOKENS), "left")
    inputs |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}

    def generation(backend: str | None) -> Callable[[], Any]:
        model, options = build(family, generates=True), dict[str, Any]()
        if cache == "static":
            options = {"cache_implementation": cache, "disable_compile": backend is None}
            options["compile_config"] = backend and transformers.CompileConfig(backend=backend)
        elif backend:
            model.forward = torch.compile(model.forward, backend=backend)
        return lambda: model.generate(**inputs, **options)

    return {"eager": generation(None)} | {backend: generation(backend) for backend in BACKENDS}


def _measure(call: Callable[[], Any]) -> tuple[float, float]:
    """Milliseconds, and the most GiB in use beyond what was before."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_stats()["requested_bytes.all.current"], time.perf_counter()
    call()
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    return elapsed * 1e3, (torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / 2**30


def compare(label: str, calls: Calls, rounds: int = 11) -> float:
    """Returns the speed of "ext" over the fastest of the others."""
    for call in [*calls.values()] * 2:
        call()
    times: dict[str, list[float]] = {name: [] for name in calls}
    peaks = {}
    for turn in range(rounds):
        for name in list(calls)[:: (-1) ** turn]:
            milliseconds, peaks[name] = _measure(calls[name])
            times[name].append(milliseconds)
    medians = {name: statistics.median(each) for name, each in times.items()}
    best = min((name for name in calls if name != "ext"), key=medians.__getitem__)
    # The host's speed drifts, so each round is compared by itself.
    ratio = statistics.median(a / b for a, b in zip(times[best], times["ext"], strict=True))
    figures = "   ".join(f"{name} {medians[name]:.2f} ms {peaks[name]:.3f} GiB" for name in calls)
    print(f"{label:20} {figures}   {ratio:.3f}x {best}", flush=True)
    return ratio


def check_results(name: str, steps: Calls) -> None:
    """Dropout's masks differ between the backends, and a router may choose other experts."""
    if name in ("llama", "mistral", "gemma2", "vit"):
        check(name, steps["ext"](), steps["inductor"](), tolerance=0.03)


def training() -> None:
    for name in progress(FAMILIES):
        torch.compiler.reset()
        steps = training_steps(FAMILIES[name])
        check_results(name, steps)
        record(name, compare(name, steps))


def generation() -> None:
    cases = [(n, c) for n, f in FAMILIES.items() if f.generator for c in ("dynamic", "static")]
    for name, cache in progress(cases):
        torch.compiler.reset()
        compare(f"{name}, {cache}", generations(FAMILIES[name], cache), rounds=31)


def first_step() -> None:
    step = training_step(FAMILIES[os.environ["FAMILY"]], os.environ["BACKEND"])
    print(_measure(step)[0] / 1e3)


def seconds_to_compile(name: str, backend: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        caches = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHEXT_CACHE_DIR")
        settings = {each: f"{folder}/{each}" for each in caches}
        settings |= {"FAMILY": name, "BACKEND": backend}
        command = [sys.executable, __file__, "first_step"]
        return float(subprocess.check_output(command, env=os.environ | settings).split()[-1])


def cold_compile() -> None:
    for name in progress(FAMILIES):
        theirs, ours = (seconds_to_compile(name, backend) for backend in BACKENDS)
        print(
            f"{name:20} inductor {theirs:.1f} s  ext {ours:.1f} s  {ours / theirs:.2f} of its time"
        )


if __name__ == "__main__":
    main([training, generation, cold_compile], first_step)
