"""Builds the launcher, the package's only compiled module. Kernels are compiled on first use."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def cuda_include_dir() -> Path:
    for root in sys.path:
        for header in sorted(Path(root).glob("nvidia/*/include/cuda.h")):
            return header.parent
    raise RuntimeError("cuda.h was not found: install the nvidia-cuda-runtime package")


def ninja_command() -> list[str]:
    program = shutil.which("ninja")
    return [program] if program else [sys.executable, "-m", "ninja"]


def ninja_path(path: str | Path) -> str:
    return str(Path(path).resolve()).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        if not shutil.which(compiler[0]):
            raise RuntimeError(f"torchext needs a C++ compiler, but {compiler[0]!r} was not found")
        includes = [pybind11.get_include(), sysconfig.get_path("include"), cuda_include_dir()]
        flags = ["-O2", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wall"]
        flags += [f"-isystem{path}" for path in includes]
        objects = {f"{Path(source).stem}.o": ninja_path(source) for source in ext.sources}
        lines = [
            f"cxx = {shlex.join(compiler + flags).replace('$', '$$')}",
            "rule compile",
            "  command = $cxx -MMD -MF $out.d -c $in -o $out",
            "  depfile = $out.d",
            "rule link",
            "  command = $cxx -shared $in -ldl -o $out",
            *(f"build {target}: compile {source}" for target, source in objects.items()),
            f"build {ninja_path(self.get_ext_fullpath(ext.name))}: link {' '.join(objects)}",
        ]
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        subprocess.run([*ninja_command(), "-C", str(folder)], check=True)


setup(
    ext_modules=[
        Extension(
            "torchext.runtime._launcher", ["csrc/launcher/driver.cpp", "csrc/launcher/module.cpp"]
        )
    ],
    cmdclass={"build_ext": NinjaBuild},
)
