"""Observes the functions that write tensors, or whole programs, to files.

`torch.save` and distributed checkpoints store what they are given. So that is taken in place of the
file, and no pickle is run. Files of safetensors are read back.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, Protocol

import torch
from torch.nn import Module

from ranktrace._replay.subjects.isolation import is_dense
from ranktrace._replay.subjects.saved.observed import SavedFile
from ranktrace._replay.subjects.saved.torch_private import SAVE_STATE, SAVER_MODULE
from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.process.stacks import current_stack
from ranktrace._tracer.runtime.recorder import Recorder

_MAX_DEPTH = 6
_MAX_ITEMS = 100_000  # a longer list is data
_SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}


class SaveListener(Protocol):
    """Is told of each save. It calls the function that it is given, and handles its failure."""

    def on_file(self, read: Callable[[], SavedFile]) -> None:
        """`read()` returns the `SavedFile` that has just been written."""

    def on_program(self, module_of: Callable[[], Module]) -> None:
        """`module_of()` returns the module that has just been written as a program."""


def observe_writers(recorder: Recorder, listener: SaveListener) -> None:
    """Put probes around torch's writers, and those of safetensors once it is imported."""

    def torch_save(obj: Any = None, f: Any = None, *_args: Any, **_kwargs: Any) -> Observation:
        if not isinstance(obj, torch.UntypedStorage | torch.TypedStorage):  # as in any pickle
            yield
            listener.on_file(lambda: _saved_file(f, _host_copies(obj)))

    def safetensors_save(_data: Any, filename: Any, *_args: Any, **_kwargs: Any) -> Observation:
        yield
        listener.on_file(lambda: _saved_file(filename, _read_safetensors(filename)))

    def distributed_save(state_dict: Any, storage_writer: Any, **_kwargs: Any) -> Observation:
        yield
        path = getattr(storage_writer, "path", None)
        listener.on_file(lambda: _saved_file(path, _host_copies(state_dict)))

    def script_save(module: Module, /, *_args: Any, **_kwargs: Any) -> Observation:
        yield
        listener.on_program(lambda: module)

    def export_save(ep: Any, *_args: Any, **_kwargs: Any) -> Observation:
        yield
        listener.on_program(ep.module)

    def patch(owner: ModuleType, name: str, probe: Any) -> None:
        intercept(recorder, owner, name, probe, commit=False)

    patch(torch, "save", torch_save)
    torch.serialization.save = torch.save
    patch(torch.export, "save", export_save)
    for kind in (torch.jit.ScriptModule, *torch.jit.ScriptModule.__subclasses__()):
        if "save" in vars(kind):
            intercept(recorder, kind, "save", script_save, commit=False)
    when_imported("safetensors.torch", lambda it: patch(it, "serialize_file", safetensors_save))
    when_imported(SAVER_MODULE, lambda it: patch(it, SAVE_STATE, distributed_save))


def _saved_file(file: Any, tensors: dict[str, torch.Tensor]) -> SavedFile:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    is_named = isinstance(name, str | os.PathLike)
    path = without_secrets(os.path.basename(str(name))) if is_named else "the saved state"
    return SavedFile(path=path, stack=current_stack(), tensors=tensors)


def _host_copies(value: Any) -> dict[str, torch.Tensor]:
    copies = {}
    for key, tensor in _nested_tensors(value, "", _MAX_DEPTH):
        if hasattr(type(tensor), "device_mesh"):
            tensor = tensor.detach().to_local()  # type: ignore[attr-defined]
        if is_dense(tensor) and tensor.is_floating_point() and tensor.numel():
            copies[key] = tensor.detach().to("cpu", copy=True)
    return copies


def _nested_tensors(value: Any, key: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    items: Any = ()
    if isinstance(value, torch.Tensor):
        yield key, value
    elif isinstance(value, Module):
        items = [*value.named_parameters(remove_duplicate=False), *value.named_buffers()]
    elif isinstance(value, Mapping) and "param_groups" not in value:
        items = value.items()
    elif isinstance(value, list | tuple) and len(value) < _MAX_ITEMS:
        items = enumerate(value)
    for name, item in items if depth else ():
        yield from _nested_tensors(item, f"{key}.{name}" if key else str(name), depth - 1)


def _read_safetensors(path: Any) -> dict[str, torch.Tensor]:
    """The format is the length of a JSON header, that header, and the tensors' bytes."""
    tensors = {}
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        start = file.tell()
        for key, entry in header.items():
            first, end = entry["data_offsets"]
            if entry["dtype"] in _SAFETENSORS_DTYPES and end > first:
                file.seek(start + first)
                data = bytearray(end - first)
                file.readinto(data)
                flat = torch.frombuffer(data, dtype=_SAFETENSORS_DTYPES[entry["dtype"]])
                tensors[key] = flat.view(entry["shape"])
    return tensors
