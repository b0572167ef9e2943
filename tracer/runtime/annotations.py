"""What `ranktrace.log`, `mark_step`, `pause` and `declare_replicas` do while recording is on.

The public package calls these functions by name, through `attach.annotate`.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.models.catalog import Replication
from ranktrace._tracer.runtime.models.declaration import declare_model
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.named import replica_set, tensors_in


def log(recorder: Recorder, name: str, value: Any) -> None:
    """Record a number, or the tensors in `value`, under the user's name for it."""
    name = without_secrets(name)
    if isinstance(value, int | float):
        value = torch.tensor(value, dtype=torch.float64, device="cpu")
    event = recorder.event(Kind.LOG, name)
    recorder.read(event, Role.LOGGED, tensors_in(value, name))


def mark_step(recorder: Recorder) -> None:
    """End the current step. From now on only these marks count steps."""
    recorder.event(Kind.STEP_MARK)
    recorder.counter.mark(recorder.counts[Kind.STEP_MARK, Phase.INSTANT])
    recorder.catalog.generation += 1


def pause(recorder: Recorder) -> Span:
    """Stop reading tensors, until `resume` is called with the returned span."""
    span = recorder.span(Kind.PAUSE)
    recorder.pauses += 1
    return span


def resume(recorder: Recorder, span: Span) -> None:
    """End a pause."""
    recorder.pauses -= 1
    span.end()


def declare_replicas(recorder: Recorder, module: Module, ranks: Iterable[int]) -> None:
    """Note that these ranks are meant to hold the same parameters of a module."""
    recorder.catalog.set_replication(module, Replication(replica_set(ranks)))
    model, _ = recorder.catalog.known_place(module)
    if model:
        declare_model(recorder, model)
