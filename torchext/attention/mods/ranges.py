"""Bounds on integer results, which let 64-bit index arithmetic run in 32 bits."""

import itertools
import operator
from collections.abc import Callable, Sequence

Range = tuple[int, int]

_AT_CORNERS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": min,
    "max": max,
}


def contains(outer: Range, inner: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def union(*ranges: Range) -> Range:
    return min(r[0] for r in ranges), max(r[1] for r in ranges)


def _magnitude(bounds: Range) -> int:
    return max(-bounds[0], bounds[1])


def bound(code: str, operands: Sequence[Range]) -> Range | None:
    """Returns the range of the result in unbounded integers, or None when it is not known."""
    if code in _AT_CORNERS:
        corners = [_AT_CORNERS[code](*corner) for corner in itertools.product(*operands)]
        return min(corners), max(corners)
    if code == "abs":
        return 0, _magnitude(operands[0])
    if code in ("floordiv", "truncdiv"):
        return -_magnitude(operands[0]), _magnitude(operands[0])
    if code in ("mod", "fmod"):
        return union((0, 0), operands[1] if code == "mod" else operands[0])
    if code in ("and", "or", "xor"):
        limit = 1 << max(max(~low, high).bit_length() for low, high in operands)
        return (-limit if min(low for low, _ in operands) < 0 else 0), limit - 1
    return None
