"""Reaches the recorder under its private name, since `tracer` may be one of the user's modules."""

import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

_PACKAGE = "_ranktrace"


def module(name: str) -> ModuleType:
    if _PACKAGE not in sys.modules:
        file = os.path.join(os.path.dirname(os.path.dirname(__file__)), "tracer", "__init__.py")
        spec = importlib.util.spec_from_file_location(_PACKAGE, file)
        assert spec is not None
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_PACKAGE}.{name}")


def annotate(function: str, *arguments: Any) -> Any:
    """Does nothing, and imports nothing, unless a recorder has been installed."""
    torch = sys.modules.get("torch")
    if torch is None or torch.compiler.is_compiling():
        return None
    if (attach := sys.modules.get(f"{_PACKAGE}.runtime.attach")) is None:
        return None
    return attach.annotate(function, arguments)
