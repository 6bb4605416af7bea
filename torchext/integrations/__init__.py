"""Registers our ops with other libraries when those are imported, since that takes seconds."""

import importlib
import importlib.util
import logging
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Our module for each of theirs. Importing it does the registering.
_WAITING = {
    "transformers.modeling_utils": "torchext.integrations.hugging_face",
    "torch.distributed.tensor": "torchext.integrations.dtensor",
}


def _register(theirs: str) -> None:
    try:
        importlib.import_module(_WAITING[theirs])
    except (ImportError, AttributeError) as error:  # their import must not fail on our account
        logging.getLogger("torchext").warning("torchext cannot extend %s: %s", theirs, error)


class _AfterImport:
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _WAITING or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _register(name)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_when_imported() -> None:
    sys.meta_path.insert(0, _AfterImport())
    for name in _WAITING:
        if name in sys.modules:
            _register(name)
