"""Chooses the cases of a run. Compiling and simulating them all takes hours on two cores."""

import collections
import math
import random

import pytest

# The simulator takes one case in so many: of each test for sm90, and of each folder for the others.
SHARES = {"sm90": 5, "sm80": 6, "sm100": 32, "sm103": 32}
PLACES = ("definition", *SHARES)


def _place(item):
    """The value of its device fixture, if it has one."""
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    place = parameters.get("device") or parameters.get("kernel_device")
    return place if place in PLACES else None


def _name_in_marks(item):
    is_blackwell = _place(item) in ("sm100", "sm103")
    return "sm90" if is_blackwell and not item.get_closest_marker("hopper_only") else _place(item)


def applies(item, native):
    if not (place := _place(item)):
        return True
    only = item.get_closest_marker("only_on")
    if only and _name_in_marks(item) not in only.args:
        return False
    return not native or place in ("definition", "sm80", native)


def _test_of(item):
    return item.path, item.originalname, _place(item)


def _by_one_in(item):
    mark = item.get_closest_marker("one_in")
    return _test_of(item), mark.args[0] if mark else 1


def _by_sampled(item):
    mark = item.get_closest_marker("sampled") or pytest.mark.sampled
    return _test_of(item), mark.kwargs.get(_name_in_marks(item), 1)


def _by_place(item):
    place = _place(item)
    return _test_of(item) if place == "sm90" else (item.path.parent, place), SHARES.get(place, 1)


def _thinned(items, group_and_share, seed):
    """Every group keeps a case. They are drawn, since a stride would miss a parameter's values."""
    groups, kept = collections.defaultdict(list), set()
    for item in items:
        groups[group_and_share(item)].append(item)
    for (_, share), group in groups.items():
        group.sort(key=lambda item: random.Random(f"{seed} {item.nodeid}").random())
        kept.update(group[: math.ceil(len(group) / share)])
    return [item for item in items if item in kept]


def share_of(items, native, seed):
    if not native:
        items = [
            each for each in items if not each.get_closest_marker("gpu_or_every_case")
        ] or items
    for rule in (_by_one_in,) if native else (_by_one_in, _by_sampled, _by_place):
        items = _thinned(items, rule, seed)
    return items
