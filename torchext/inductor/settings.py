"""The backend's options."""

from dataclasses import dataclass, fields
from typing import Any

from torchext.runtime import torch_private

_PREFIX = "ext."


@dataclass(frozen=True)
class Settings:
    force: bool = False  # swap on the CPU too, and where ours is slower
    strict: bool = False  # raise instead of declining


def split_options(mode: str | None, options: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """Returns our settings, and the changes to Inductor's configuration."""
    known = [_PREFIX + field.name for field in fields(Settings)]
    ours = {}
    theirs = dict(torch_private.list_mode_options(mode)) if mode else {}
    for name, value in options.items():
        if not name.startswith(_PREFIX):
            theirs[name.replace("-", "_")] = value
        elif name not in known:
            raise ValueError(f"unknown option {name!r}; torchext's options are {known}")
        elif not isinstance(value, bool):
            raise TypeError(f"the option {name!r} must be True or False, but is {value!r}")
        else:
            ours[name.removeprefix(_PREFIX)] = value
    return Settings(**ours), theirs
