"""Compiles each kernel once for all the tests, whichever process asks first."""

import dataclasses
import pickle

from filelock import FileLock

from torchext.runtime import cache, compiler


def compiled(source):
    key = f"tests-{compiler.cache_key(source)}"
    cache.folder().mkdir(parents=True, exist_ok=True)
    with FileLock(cache.folder() / f"{key}.lock"):
        if (stored := cache.read(key)) is None:
            stored = pickle.dumps(compiler.compile_kernel(source))
            cache.write(key, stored)
    return pickle.loads(stored)


def ptx_with_source_lines(source):
    return compiled(dataclasses.replace(source, line_info=True)).ptx
