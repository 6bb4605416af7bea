"""Compiled kernels on disk.

An entry is a digest followed by its payload, and appears by a rename. So processes need no lock,
and an entry that is cut short or damaged reads as missing.
"""

import contextlib
import hashlib
import os
import uuid
import warnings
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("TORCHEXT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "torchext"


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(key: str) -> bytes | None:
    try:
        entry = (folder() / f"{key}.kernel").read_bytes()
    except OSError:
        return None
    payload = entry[_DIGEST_BYTES:]
    return payload if entry[:_DIGEST_BYTES] == _digest(key, payload) else None


def write(key: str, payload: bytes) -> None:
    draft = folder() / f"{uuid.uuid4().hex}.tmp"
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
