"""The public Python API: read a run, or annotate one from inside. `trace record` needs none of it.

`open_run`, `check`, `verify`, `diff` and `replay` import no torch, and are loaded when first used.
Outside a recording, `log`, `mark_step`, `pause` and `declare_replicas` do nothing, so they can stay
in a program.
"""

import contextlib as _contextlib
import importlib as _importlib
import os as _os
import sys as _sys
from collections.abc import Iterable as _Iterable
from collections.abc import Iterator as _Iterator
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

# These names are imported on first use, so that a training script which only annotates stays light.
_LAZY_NAMES_BY_MODULE = {
    "ranktrace._api.run": ("Run", "TraceError", "open_run"),
    "ranktrace._api.answers": (
        "Comparison",
        "Divergence",
        "Finding",
        "Location",
        "Verdict",
        "check",
        "diff",
    ),
    "ranktrace._api.replays": ("Fault", "Replay", "replay"),
    "ranktrace._api.testing": ("TrainingTrace",),
    "ranktrace._api.verifying": ("verify",),
}

if _TYPE_CHECKING:
    # Not at run time. Each recorded Python loads this file before a replay's sandbox patches `os`,
    # and from Python 3.13 pathlib keeps the functions that it finds there.
    from pathlib import Path as _Path

    from ranktrace._api.answers import (
        Comparison,
        Divergence,
        Finding,
        Location,
        Verdict,
        check,
        diff,
    )
    from ranktrace._api.replays import Fault, Replay, replay
    from ranktrace._api.run import Run, TraceError, open_run
    from ranktrace._api.testing import (
        TrainingTrace as TrainingTrace,  # not in __all__: it needs pytest
    )
    from ranktrace._api.verifying import verify
else:

    def __getattr__(name: str) -> _Any:
        for module, names in _LAZY_NAMES_BY_MODULE.items():
            if name in names:
                return getattr(_importlib.import_module(module), name)
        raise AttributeError(f"module 'ranktrace' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Comparison",
    "Divergence",
    "Fault",
    "Finding",
    "Location",
    "Replay",
    "Run",
    "TraceError",
    "Verdict",
    "check",
    "declare_replicas",
    "diff",
    "log",
    "mark_step",
    "open_run",
    "pause",
    "record",
    "replay",
    "verify",
]


@_contextlib.contextmanager
def record(
    output: str | _os.PathLike[str] | None = None,
    *,
    force: bool = False,
    level: str | None = None,
    steps: str | int | None = None,
    match: str | _Iterable[str] = (),
    keep: str | _Iterable[str] | None = None,
    snapshot_every: int | None = None,
    max_size: str | int | None = None,
) -> "_Iterator[_Path]":
    """Record what this process does inside the block, and yield the run's folder.

    The arguments are the options of `trace record`, and a wrong one raises ValueError. The ranks
    of a job must all name the same `output`. Inside another recording, the outer one goes on.
    """
    from ranktrace._tracer.runtime.in_process import recording

    options = {"level": level, "steps": steps, "keep": keep, "max_size": max_size}
    patterns = [match] if isinstance(match, str) else match
    with recording(output, force, **options, match=patterns, snapshot_every=snapshot_every) as run:
        yield run


def log(name: str, value: _Any) -> None:
    """Fingerprint a tensor, a number, or the tensors in a list or dict, under `name`."""
    _annotate("log", str(name), value)


def mark_step() -> None:
    """End a step here. Once a program marks a step, only its marks end steps."""
    _annotate("mark_step")


@_contextlib.contextmanager
def pause() -> _Iterator[None]:
    """Read no tensor inside the block. Calls are still listed, so steps keep their numbers."""
    span = _annotate("pause")
    try:
        yield
    finally:
        if span is not None:
            _annotate("resume", span)


def declare_replicas(module: _Any, ranks: _Iterable[int]) -> None:
    """Say that these ranks, this one among them, must hold the same parameters of `module`."""
    _annotate("declare_replicas", module, list(ranks))


def _annotate(function: str, *arguments: _Any) -> _Any:
    """Pass an annotation to the recorder. Without a recorder, do nothing and import nothing."""
    torch = _sys.modules.get("torch")
    if torch is None or torch.compiler.is_compiling():
        return None
    attach = _sys.modules.get("ranktrace._tracer.runtime.attach")
    if attach is None:
        return None
    return attach.annotate(function, arguments)
