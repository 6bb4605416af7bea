"""In-place operations on proxies.

A proxy is changed itself, so that every name for it sees the new value. Later traces use the
same objects, so the changes are undone when a trace ends.
"""

import functools
from typing import Any, NoReturn

from torchext.attention.mods.recorder import Recorder, UnsupportedModError


def note_alias(recorder: Recorder, source: Any, result: Any) -> None:
    """Records that the two may be one piece of memory in PyTorch."""
    for group in recorder.aliases:
        if any(each is source for each in group):
            group.append(result)
            return
    recorder.aliases.append([source, result])


def _set(recorder: Recorder, proxy: Any, name: str, value: Any) -> None:
    recorder.undoing.append(functools.partial(setattr, proxy, name, getattr(proxy, name)))
    setattr(proxy, name, value)


def _refuse(proxy: Any) -> NoReturn:
    raise UnsupportedModError(
        "using a value after an in-place operation on a view or a conversion of it is not "
        "supported; use `x = x + y` for `x += y`"
    )


@functools.cache
def _retired(kind: type) -> type:
    """Makes a subclass whose contents cannot be read."""
    contents = dict.fromkeys(kind.__slots__, property(_refuse))  # type: ignore[attr-defined]
    return type(f"Retired{kind.__name__}", (kind,), {"__slots__": (), **contents})


def _retire_aliases(recorder: Recorder, target: Any) -> None:
    for group in recorder.aliases:
        if any(each is target for each in group):
            for alias in group:
                if alias is not target:
                    _set(recorder, alias, "__class__", _retired(alias.__class__))
            group[:] = [target]


def overwrite(recorder: Recorder, target: Any, **contents: Any) -> None:
    """Gives a proxy a new value. Those that may share its memory can no longer be used."""
    _retire_aliases(recorder, target)
    for name, value in contents.items():
        _set(recorder, target, name, value)


def retire(recorder: Recorder, target: Any) -> None:
    """Disables a proxy that cannot hold its new value."""
    _retire_aliases(recorder, target)
    _set(recorder, target, "__class__", _retired(target.__class__))


def restore(recorder: Recorder) -> None:
    recorder.aliases.clear()
    while recorder.undoing:
        recorder.undoing.pop()()
