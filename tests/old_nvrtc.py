"""Has the compiler use another NVRTC than PyTorch's. The Makefile installs those in build/nvrtc."""

import contextlib
import ctypes
from pathlib import Path
from unittest import mock

from torchext.runtime import compiler

FOLDER = Path(__file__).parent.parent / "build" / "nvrtc"


def library_of(version):
    return FOLDER / ".".join(map(str, version)) / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"


def _as_c(value):
    if isinstance(value, list):
        return (ctypes.c_char_p * len(value))(*value)
    if isinstance(value, bytearray):
        return (ctypes.c_char * len(value)).from_buffer(value)
    return value


@contextlib.contextmanager
def using(version):
    library = ctypes.CDLL(str(library_of(version)))

    def call(function, *args):
        """As `compiler._nvrtc`, which returns what C passes through pointers."""
        args, results = list(map(_as_c, args)), []
        if function == "nvrtcCreateProgram":
            results = [ctypes.c_void_p()]
            args = [ctypes.byref(results[0]), *args]
        elif function == "nvrtcDestroyProgram":
            args = [ctypes.byref(args[0])]
        elif function.endswith("Size"):
            results = [ctypes.c_size_t()]
            args.append(ctypes.byref(results[0]))
        if status := getattr(library, function)(*args):
            raise RuntimeError(f"{function} failed with status {status}")
        return [each.value if isinstance(each, ctypes.c_size_t) else each for each in results]

    major, minor = ctypes.c_int(), ctypes.c_int()
    call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    assert (major.value, minor.value) == version
    with mock.patch.multiple(compiler, _nvrtc=call, compiler_version=lambda: version):
        yield
