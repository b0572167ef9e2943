"""Pairs traced and scripted code with the Python that it was made from.

TorchScript keeps its own copy of a module's attributes, and a program may change either copy. The
eager call gets whichever has changed, so `traced.eval()` means what `model.eval()` does.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ranktrace._replay.subjects.compiled import torch_private
from ranktrace._replay.subjects.compiled.call import CompiledCode
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.process.stacks import Stack, current_stack
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.modules import module_tables


class _Conversion(NamedTuple):
    source: Any  # the module or function
    compiler: str
    stack: Stack
    settings: dict[str, dict[str, Any]]  # by submodule, its plain attributes at the time


class TorchScriptSources:
    """Remembers what each script module and function was made from."""

    def __init__(self, recorder: Recorder) -> None:
        self._conversions: IdentityMap[object, _Conversion] = IdentityMap()
        tracing = functools.partial(self._observe, "torch.jit.trace")
        intercept(recorder, torch.jit, "trace", tracing)
        intercept(recorder, torch.jit, "trace_module", tracing)
        # Not `torch.jit.script` itself, which looks names up in its caller's frame.
        module, function = torch_private.SCRIPT_MODULE_FACTORY
        scripting = functools.partial(self._observe, "torch.jit.script")
        intercept(recorder, importlib.import_module(module), function, scripting)

    def code_of(self, script: Any) -> CompiledCode | None:
        """Return both versions of a script module or function, if the Python one is known."""
        conversion = self._conversions.get(script)
        if conversion is None:
            source = None if isinstance(script, Module) else torch_private.python_source_of(script)
            if source is None or not hasattr(source, "__code__"):
                return None
            defined_at = (source.__code__.co_filename, source.__code__.co_firstlineno, "<module>")
            conversion = _Conversion(source, "torch.jit.script", (defined_at,), {})
        source = conversion.source
        as_eager: Callable[[], Any] = contextlib.nullcontext
        if isinstance(source, Module):
            as_eager = functools.partial(_with_state_of, script, conversion)
        return CompiledCode(
            name=getattr(source, "__name__", type(source).__name__),
            compiler=conversion.compiler,
            compiled_at=conversion.stack,
            compiled=torch_private.with_own_executor(script),
            eager=source,
            as_eager=as_eager,
        )

    def _observe(self, compiler: str, source: Any = None, *_args: Any, **_kw: Any) -> Observation:
        script = yield
        if callable(source) and script is not source:
            source = getattr(source, "__self__", source)  # of `trace(model.forward, ...)`
            settings = {}
            if isinstance(source, Module):
                settings = {name: _settings_of(each) for name, each in source.named_modules()}
            self._conversions[script] = _Conversion(source, compiler, current_stack(), settings)


def _settings_of(module: Module) -> dict[str, Any]:
    return {key: it for key, it in vars(module).items() if type(it) in (bool, int, float, str)}


@contextlib.contextmanager
def _with_state_of(script: Module, conversion: _Conversion) -> Iterator[None]:
    """Give the source module the script's tensors and changed attributes. The call undoes that."""
    copies = dict(script.named_modules())
    # A frozen module that was traced in eval mode is meant to stay so, whatever its parent does.
    is_trained = any(parameter.requires_grad for parameter in script.parameters())
    for name, module in conversion.source.named_modules():
        copy = copies.get(name)
        if copy is None:
            continue
        for key, at_first in conversion.settings.get(name, {}).items():
            now = getattr(copy, key, at_first)
            if now != at_first and (key != "training" or is_trained or not now):
                vars(module)[key] = now
        for table in module_tables(module):
            for key, value in table.items():
                if isinstance(value, torch.Tensor) and hasattr(copy, key):
                    table[key] = getattr(copy, key)
    yield
