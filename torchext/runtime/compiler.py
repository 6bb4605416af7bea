"""Compiles kernels with NVRTC. It needs neither a GPU nor a CUDA toolkit."""

import functools
import hashlib
import logging
import os
import re
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchext.runtime import cache

_log = logging.getLogger("torchext")
_OPTIONS = ("--std=c++17", "-default-device", "-Xptxas=-v")


@dataclass(frozen=True)
class KernelSource:
    name: str
    code: str
    target: str  # such as "sm_90a"
    line_info: bool = False  # for reports and profiles
    config: str = field(default="", compare=False)  # as JSON, for the dump


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    log: str  # with ptxas's report


def source_folder() -> Path:
    """Finds `csrc`: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "csrc" if (package / "csrc").is_dir() else package.parent / "csrc"


@functools.cache
def headers() -> dict[str, bytes]:
    root = source_folder()
    return {p.relative_to(root).as_posix(): p.read_bytes() for p in sorted(root.glob("*/*.cuh"))}


def _nvrtc(function: str, *args: Any) -> list[Any]:
    from cuda.bindings import nvrtc  # slow to import, and not needed on a CPU

    status, *results = getattr(nvrtc, function)(*args)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"{function} failed with {status.name}")
    return results


@functools.cache
def compiler_version() -> tuple[int, ...]:
    return tuple(_nvrtc("nvrtcVersion"))


@functools.cache
def known_architectures() -> tuple[int, ...]:
    """Returns NVRTC's targets, such as 90 for sm_90."""
    return tuple(*_nvrtc("nvrtcGetSupportedArchs"))


def _options(source: KernelSource) -> list[bytes]:
    options = [*_OPTIONS, f"--gpu-architecture={source.target}"]
    if source.line_info:
        options.append("-lineinfo")
    return [option.encode() for option in options]


@functools.cache
def _digest(header: bytes) -> str:
    return hashlib.sha256(header).hexdigest()


@functools.lru_cache(maxsize=256)
def _includes(text: bytes) -> list[str]:
    return [name.decode() for name in re.findall(rb'#\s*include\s*"(.+?)"', text)]


def included_headers(code: str) -> dict[str, bytes]:
    """Returns the headers of csrc/ that some code includes, directly or not."""
    found, waiting = {}, list(_includes(code.encode()))
    while waiting:
        name = waiting.pop()
        if name not in found and name in headers():
            found[name] = headers()[name]
            waiting += _includes(found[name])
    return found


def cache_key(source: KernelSource) -> str:
    digests = {name: _digest(text) for name, text in included_headers(source.code).items()}
    parts = (source.code, _options(source), compiler_version(), digests)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def compile_kernel(source: KernelSource) -> Compiled:
    included = included_headers(source.code)  # no others, so that the cache's key is complete
    names, texts = [name.encode() for name in included], list(included.values())
    file_name = f"{source.name}.cu".encode()
    (program,) = _nvrtc(
        "nvrtcCreateProgram", source.code.encode(), file_name, len(names), texts, names
    )

    def fetch(what: str) -> bytes:
        (size,) = _nvrtc(f"nvrtcGet{what}Size", program)
        buffer = bytearray(size)
        _nvrtc(f"nvrtcGet{what}", program, buffer)
        return bytes(buffer)

    def fetch_text(what: str) -> str:
        return fetch(what).rstrip(b"\0").decode()

    try:
        options = _options(source)
        if compiler_version() >= (12, 9):  # a hit in the driver's cache would lose ptxas's report
            options.append(b"--no-cache")
        try:
            _nvrtc("nvrtcCompileProgram", program, len(options), options)
        except RuntimeError as error:
            message = f"torchext could not compile {source.name}:\n{fetch_text('ProgramLog')}"
            raise RuntimeError(message) from error
        return Compiled(fetch("CUBIN"), fetch_text("PTX"), fetch_text("ProgramLog"))
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


def dump_folder() -> Path | None:
    chosen = os.environ.get("TORCHEXT_DUMP_DIR")
    return Path(chosen) if chosen else None


def _dump(source: KernelSource, compiled: Compiled, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    texts = {"cu": source.code, "ptx": compiled.ptx, "json": source.config, "log": compiled.log}
    for suffix, text in texts.items():
        (folder / f"{source.name}.{suffix}").write_text(text)
    (folder / f"{source.name}.cubin").write_bytes(compiled.cubin)


def _cached_or_compiled(source: KernelSource) -> bytes:
    key, dumps = cache_key(source), dump_folder()
    code = None if dumps else cache.read(key)  # the cache holds no PTX
    if code is None:
        compiled = compile_kernel(source)
        if dumps:
            _dump(source, compiled, dumps / f"{source.name}-{key[:12]}")
        if note := re.search(r"C75\d\d.*serialized.*", compiled.log):
            _log.warning("%s will be slow, for ptxas says: %s", source.name, note[0])
        cache.write(key, code := compiled.cubin)
    return code


class _Compiles:
    """Those that are under way or not yet collected, so that threads share them."""

    def __init__(self) -> None:
        # NVRTC releases the interpreter's lock.
        self.pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1), "torchext-nvrtc")
        self.results: dict[KernelSource, Future[bytes]] = {}

    def claim(self, source: KernelSource) -> tuple[Future[bytes], bool]:
        """Returns the kernel's future, and whether the caller is the one to fulfil it."""
        result = self.results.setdefault(source, own := Future[bytes]())
        return result, result is own


def _fulfil(result: Future[bytes], source: KernelSource) -> None:
    try:
        result.set_result(_cached_or_compiled(source))
    except BaseException as error:  # even an interrupt must not leave the others waiting
        result.set_exception(error)


_compiles: dict[int, _Compiles] = {}  # by process, since threads do not survive a fork


def _own_compiles() -> _Compiles:
    return _compiles.get(os.getpid()) or _compiles.setdefault(os.getpid(), _Compiles())


def start_compiling(source: KernelSource) -> None:
    """Compiles in the background, for a later call of `cubin`."""
    result, is_new = _own_compiles().claim(source)
    if is_new:
        try:
            _own_compiles().pool.submit(_fulfil, result, source)
        except RuntimeError:  # the interpreter is shutting down
            _fulfil(result, source)


def cubin(source: KernelSource) -> bytes:
    """Returns the machine code, from the disk cache when it is there."""
    result, is_new = _own_compiles().claim(source)
    if is_new:
        _fulfil(result, source)
    try:
        return result.result()
    finally:
        _own_compiles().results.pop(source, None)
