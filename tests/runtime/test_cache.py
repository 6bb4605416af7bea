import dataclasses
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from torchext.runtime import cache, compiler

SOURCE = compiler.KernelSource(
    "fill", 'extern "C" __global__ void fill(int* x) { x[threadIdx.x] = 7; }', "sm_90a"
)
processes = multiprocessing.get_context("fork")  # the children need no second import of torch
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHEXT_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture(scope="module")
def right():
    return compiler.compile_kernel(SOURCE).cubin


def test_a_second_use_compiles_nothing(right, monkeypatch):
    assert compiler.cubin(SOURCE) == right
    monkeypatch.delattr(compiler, "compile_kernel")
    assert compiler.cubin(SOURCE) == right


def test_the_key_covers_everything_that_shapes_a_kernel(monkeypatch):
    source = dataclasses.replace(SOURCE, code='#include "sm90/tile.cuh"')
    others = [dataclasses.replace(source, code="//"), dataclasses.replace(source, target="sm_80")]
    keys = {compiler.cache_key(each) for each in (source, *others)}
    edited = compiler.headers() | {"sm90/tile.cuh": b""}
    for name, value in [
        ("headers", lambda: edited),
        ("compiler_version", lambda: (99, 0)),
        ("_OPTIONS", ("-G",)),
    ]:
        monkeypatch.setattr(compiler, name, value)
        keys.add(compiler.cache_key(source))
    assert len(keys) == 6


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-99] + b"x" + b[-98:]]
)
def test_a_damaged_entry_is_replaced(damage, right, folder):
    compiler.cubin(SOURCE)
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert compiler.cubin(SOURCE) == right
    assert entry.read_bytes() == whole


def test_an_entry_under_another_name_is_not_used(folder):
    cache.write("a", b"payload")
    (folder / "a.kernel").rename(folder / "b.kernel")
    assert cache.read("b") is None


def run_in_processes(function, count):
    children = [processes.Process(target=function) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    return [child.exitcode for child in children]


def test_eight_processes_at_once(right, folder):
    together = processes.Barrier(8)

    def use():
        together.wait()
        assert all(compiler.cubin(SOURCE) == right for _ in range(20))

    assert run_in_processes(use, 8) == [0] * 8
    assert [entry.suffix for entry in folder.iterdir()] == [".kernel"]


def test_a_process_killed_while_writing(right):
    def die_half_way():
        def write_half(path, data):
            with open(path, "wb") as file:
                file.write(data[: len(data) // 2])
            os.kill(os.getpid(), signal.SIGKILL)

        Path.write_bytes = write_half
        compiler.cubin(SOURCE)

    assert run_in_processes(die_half_way, 1) == [-signal.SIGKILL]
    assert cache.read(compiler.cache_key(SOURCE)) is None
    assert compiler.cubin(SOURCE) == right


def test_a_read_only_folder(right, folder):
    folder.mkdir(mode=0o555)

    def use():
        if os.geteuid() == 0:  # root may write anywhere
            compiler.cache_key(SOURCE)
            os.seteuid(65534)
        with pytest.warns(UserWarning, match="cannot write to its kernel cache"):
            assert compiler.cubin(SOURCE) == right

    assert run_in_processes(use, 1) == [0]
    assert not list(folder.iterdir())


def test_a_compile_error_shows_the_compilers_message():
    with pytest.raises(RuntimeError, match=r'(?s)could not compile broken.*"oops" is undefined'):
        compiler.cubin(compiler.KernelSource("broken", "int x = oops;", "sm_90a"))


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    monkeypatch.setenv("TORCHEXT_CACHE_MIB", "1")
    keys, payload = [f"{i:064x}" for i in range(4)], bytes(300_000)
    for age, key in enumerate(keys[:3]):
        cache.write(key, payload)
        os.utime(folder / f"{key}.kernel", (age, age))
    (folder / "notes.tmp").write_bytes(payload * 9)
    assert cache.read(keys[0]) == payload
    cache.write(keys[3], payload)
    assert [cache.read(key) is not None for key in keys] == [True, False, True, True]
    assert (folder / "notes.tmp").exists()


def test_a_limit_that_is_no_number(monkeypatch):
    monkeypatch.setenv("TORCHEXT_CACHE_MIB", "1G")
    with pytest.raises(ValueError, match="TORCHEXT_CACHE_MIB is '1G'"):
        compiler.cubin(SOURCE)


def test_a_kernel_that_is_started_ahead_is_compiled_once(right, monkeypatch):
    threads, compile_kernel = [], compiler.compile_kernel
    monkeypatch.setattr(
        compiler,
        "compile_kernel",
        lambda source: (threads.append(threading.current_thread()), compile_kernel(source))[1],
    )
    compiler.start_compiling(SOURCE)
    compiler.start_compiling(SOURCE)
    assert compiler.cubin(SOURCE) == right
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_threads_that_need_one_kernel_share_its_compile(right, monkeypatch):
    compiles, compile_kernel = [], compiler.compile_kernel

    def slowly(source):
        compiles.append(source)
        time.sleep(0.2)
        return compile_kernel(source)

    monkeypatch.setattr(compiler, "compile_kernel", slowly)
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(compiler.cubin, [SOURCE] * 8)) == {right}
    assert len(compiles) == 1


def test_serialised_products_are_logged(monkeypatch, caplog):
    log = "ptxas info : (C7510) Potential Performance Loss: wgmma instructions are serialized"
    monkeypatch.setattr(compiler, "compile_kernel", lambda _: compiler.Compiled(b"code", "", log))
    assert compiler.cubin(SOURCE) == b"code" and "fill will be slow" in caplog.text


def test_an_error_in_the_background_reaches_the_caller():
    compiler.start_compiling(broken := dataclasses.replace(SOURCE, code="nonsense"))
    with pytest.raises(RuntimeError, match="could not compile fill"):
        compiler.cubin(broken)
