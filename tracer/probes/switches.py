"""Records calls that switch a whole module: to train or eval, or to another dtype or device."""

import functools
from typing import Any

from torch.nn import Module

from ranktrace._tracer.fingerprint.dtypes import dtype_name
from ranktrace._tracer.format.event_details import ConvertDetails, ModeDetails
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.models.declaration import note_origin
from ranktrace._tracer.runtime.patching import Observation, intercept_outermost
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.modules import CONVERT_TENSORS


def install(recorder: Recorder) -> None:
    """Observe `Module.train`, which `eval` calls, and the method behind `Module.to`."""
    intercept_outermost(recorder, Module, "train", functools.partial(_train, recorder))
    intercept_outermost(recorder, Module, CONVERT_TENSORS, functools.partial(_convert, recorder))


def _train(recorder: Recorder, module: Module, /, mode: Any = True) -> Observation:
    inner = recorder.catalog.unwrap(module)
    if inner.training != mode:
        model, path = recorder.catalog.known_place(inner)
        details: ModeDetails = {
            "class": type(inner).__name__,
            "module": path,
            "training": bool(mode),
        }
        recorder.event_when_open(Kind.MODE, model.label if model else "", details)
    yield from ()


def _convert(recorder: Recorder, module: Module, /, *_args: Any, **_kwargs: Any) -> Observation:
    """`to`, `half` and `to_empty` all come here, and may give tied weights a tensor each."""
    old_dtypes, old_ties = _dtypes_and_ties(module)
    was_on_meta = _is_on_meta(module)
    yield
    if was_on_meta and not _is_on_meta(module):
        note_origin(recorder.catalog.unwrap(module), again=True)
    dtypes, ties = _dtypes_and_ties(module)
    if dtypes != old_dtypes or ties != old_ties:
        model, _ = recorder.catalog.known_place(module)
        untied = [names for names in old_ties if names not in ties]
        details: ConvertDetails = {
            "class": type(module).__name__,
            "dtypes": dtypes,
            "untied": untied,
        }
        recorder.event_when_open(Kind.CONVERT, model.label if model else "", details)


def _is_on_meta(module: Module) -> bool:
    return any(tensor.is_meta for tensor in Module.parameters(module))


def _dtypes_and_ties(module: Module) -> tuple[list[str], list[list[str]]]:
    """Return the parameters' dtypes, and the names of each parameter that has several."""
    names_by_id: dict[int, list[str]] = {}
    dtypes = set()
    for name, tensor in Module.named_parameters(module, remove_duplicate=False):
        names_by_id.setdefault(id(tensor), []).append(name)
        dtypes.add(dtype_name(tensor.dtype))
    return sorted(dtypes), [names for names in names_by_id.values() if len(names) > 1]
