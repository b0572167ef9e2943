"""What the functions of the `ranktrace` package do while a recording is on."""

from collections.abc import Iterable
from typing import Any

import torch

from ranktrace._tracer.format.vocabulary import Kind, Phase, Role
from ranktrace._tracer.runtime.models.catalog import Replication
from ranktrace._tracer.runtime.models.weights import declare_model
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.spans import Span
from ranktrace._tracer.runtime.tensors.named import replica_set, tensors_in


def log(recorder: Recorder, name: str, value: Any) -> None:
    name = without_secrets(name)
    if isinstance(value, int | float):
        value = torch.tensor(value, dtype=torch.float64, device="cpu")
    recorder.read(recorder.event(Kind.LOG, name), Role.LOGGED, tensors_in(value, name))


def mark_step(recorder: Recorder) -> None:
    recorder.event(Kind.STEP_MARK)
    recorder.counter.mark(recorder.counts[Kind.STEP_MARK, Phase.INSTANT])
    recorder.catalog.generation += 1


def pause(recorder: Recorder) -> Span:
    span = recorder.span(Kind.PAUSE)
    recorder.pauses += 1
    return span


def resume(recorder: Recorder, span: Span) -> None:
    recorder.pauses -= 1
    span.end()


def declare_replicas(recorder: Recorder, module: torch.nn.Module, ranks: Iterable[int]) -> None:
    recorder.catalog.promise(module, Replication(replica_set(ranks)))
    if model := recorder.catalog.known_place(module)[0]:
        declare_model(recorder, model)
