"""Chooses the cases of a run. docs/development.md explains the rules.

Compiling is the cost, so most cases are chosen by their kernel: when a case first needs a
tensor-core kernel, it goes on only if that configuration is among this run's.
"""

import collections
import hashlib
import math
import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest

from torchext.runtime.device import GENERATIONS

PLACES = ("reference", *GENERATIONS)
CONFIGURATIONS = 24  # a run takes one in so many


def _hash_of_sources():
    root = Path(__file__).parent.parent
    patterns = "csrc/**/*.cuh", "torchext/**/*.py", "tests/**/*.py"
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))


ROTATION = int(os.environ.get("TORCHEXT_TEST_ROTATION") or _hash_of_sources())


def _number(text):
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")


def place_of(item):
    """Returns the value of its device fixture, if it has one."""
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    place = parameters.get("device") or parameters.get("kernel_device")
    return place if place in PLACES else None


def _is_simulated(item):
    return place_of(item) in GENERATIONS


def applies(item, native):
    place = place_of(item)
    marked = [mark.args for mark in item.iter_markers("only_on") if mark.args != ("gpu",)]
    if place and marked and place not in marked[0]:
        return False
    return not native or place in (None, "reference", "sm80", native)


@dataclass
class Admission:
    """Whether a case that has started may go on."""

    has_sm80_twin: bool
    is_admitted: bool = False


ADMISSION = pytest.StashKey[Admission]()
running: Admission | None = None


def require_drawn(source):
    """Skips the running case, unless it or this kernel's configuration has been chosen."""
    folder = re.search(r'#include "(sm\d+)/.*\nusing namespace', source.code)
    if not (running and folder and source.config) or running.is_admitted:
        return
    if folder[1] == "sm80" and running.has_sm80_twin:
        pytest.skip("it repeats the sm80 case")
    target = source.target.partition("_")[2]
    if (_number(source.code + target) + ROTATION) % CONFIGURATIONS:
        pytest.skip("its kernel is not among this run's")
    running.is_admitted = True


def _one_in(items, share):
    """Takes the next part of a fixed shuffle with each rotation, and at least one case."""
    shuffled = sorted(items, key=lambda item: _number(item.nodeid))
    count = math.ceil(len(items) / share)
    return [shuffled[(ROTATION * count + i) % len(items)] for i in range(count)]


def _cases_of_one_test(items, native):
    """Returns those that run, and those that run if their kernel is drawn."""
    mark = items[0].get_closest_marker("one_in")
    if mark and mark.args:
        return _one_in(items, *mark.args), []
    if native:
        return items, []
    simulated = list(filter(_is_simulated, items))
    others = [item for item in items if not _is_simulated(item)]
    if mark:
        return others + _one_in(simulated, mark.kwargs["simulated"]), []
    (certain,) = _one_in(simulated or others, share=len(items))
    return [certain], [item for item in items if item is not certain]


def choose(items, native):
    by_test, chosen = collections.defaultdict(list), set()
    for item in items:
        by_test[item.path, item.originalname].append(item)
    for cases in by_test.values():
        certain, possible = _cases_of_one_test(cases, native)
        chosen.update(certain, possible)
        places = set(map(place_of, cases))
        for item in possible:
            has_twin = "sm80" in places and place_of(item) != "sm80"
            item.stash[ADMISSION] = Admission(has_sm80_twin=has_twin)
    return [item for item in items if item in chosen]
