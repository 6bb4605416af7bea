"""Builds the simulator's C++ with ninja, on first use and after a change."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import ninja
import pybind11
from filelock import FileLock

SOURCES = Path(__file__).resolve().parent
FOLDER = SOURCES.parents[1] / "build" / f"simulator-{sysconfig.get_config_var('SOABI')}"
# Arithmetic must round as PTX says, and registers are read as several types.
_FLAGS = (
    "-std=c++20 -O2 -ftree-vectorize -march=native -fPIC -fvisibility=hidden -Wall "
    "-ffp-contract=off -frounding-math -fno-math-errno -fno-strict-aliasing"
)


def _recipe():
    includes = (SOURCES, pybind11.get_include(), sysconfig.get_path("include"))
    flags = " ".join([_FLAGS, *(f"-I'{path}'" for path in includes)])
    compiler = os.environ.get("CXX", "c++")
    sources = {f"{path.parent.name}_{path.stem}.o": path for path in SOURCES.glob("*/*.cpp")}
    lines = [
        f"rule compile\n  command = {compiler} {flags} -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc",
        f"rule link\n  command = {compiler} -shared $in -o $out",
        *(f"build {o}: compile {str(sources[o]).replace(' ', '$ ')}" for o in sorted(sources)),
        f"build _simulator.so: link {' '.join(sorted(sources))}\n",
    ]
    return "\n".join(lines)


@functools.cache
def core():
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / "lock"):
        (FOLDER / "build.ninja").write_text(_recipe())
        program = shutil.which("ninja") or Path(ninja.BIN_DIR) / "ninja"
        built = subprocess.run([program, "-C", FOLDER], capture_output=True, text=True)
        if built.returncode:
            raise RuntimeError(f"the simulator did not build:\n{built.stdout}{built.stderr}")
        spec = importlib.util.spec_from_file_location("_simulator", FOLDER / "_simulator.so")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module
