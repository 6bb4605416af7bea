"""Compiled kernels on disk.

An entry is a digest followed by its payload, and appears by a rename. So processes need no lock,
and an entry that is cut short or damaged reads as missing. Its time of change is that of its last
use, by which the folder is kept within its limit.
"""

import contextlib
import hashlib
import os
import re
import uuid
import warnings
from pathlib import Path
from typing import NamedTuple

_DIGEST_BYTES = hashlib.sha256().digest_size
_DEFAULT_MIB = 1024
_OURS = re.compile(r".*[0-9a-f]{32}\.(kernel|tmp)")  # the folder may hold other files


def folder() -> Path:
    if chosen := os.environ.get("TORCHEXT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "torchext"


def limit() -> int:
    """Returns the cache's limit in bytes."""
    chosen = os.environ.get("TORCHEXT_CACHE_MIB") or str(_DEFAULT_MIB)
    if not chosen.isdecimal():
        raise ValueError(f"TORCHEXT_CACHE_MIB is {chosen!r}; it must be a whole number of MiB")
    return int(chosen) * 2**20


class Entry(NamedTuple):
    used: float
    size: int
    path: str


def entries() -> list[Entry]:
    """Lists the entries, the least recently used first."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder()) as files:
        for file in files:
            if _OURS.fullmatch(file.name):
                with contextlib.suppress(OSError):  # another process has removed it
                    found.append(Entry((status := file.stat()).st_mtime, status.st_size, file.path))
    return sorted(found)


def shrink_to(size: int) -> None:
    kept = 0
    for entry in reversed(entries()):
        kept += entry.size
        if kept > size or not size:
            with contextlib.suppress(OSError):
                os.unlink(entry.path)


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(key: str) -> bytes | None:
    path = folder() / f"{key}.kernel"
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    payload = entry[_DIGEST_BYTES:]
    return payload if entry[:_DIGEST_BYTES] == _digest(key, payload) else None


def write(key: str, payload: bytes) -> None:
    draft, most = folder() / f"{uuid.uuid4().hex}.tmp", limit()
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_digest(key, payload) + payload)
        os.replace(draft, draft.with_name(f"{key}.kernel"))
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        warnings.warn(
            f"torchext cannot write to its kernel cache, {draft.parent} ({error.strerror}), so "
            "every process compiles anew. Set TORCHEXT_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
    shrink_to(most)
