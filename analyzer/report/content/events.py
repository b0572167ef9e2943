"""Describes one recorded call in a few words, such as `[16,4], eval, no grad` for a forward pass.

`trace show --step`, the report's timeline and the Perfetto export all use these remarks.
"""

import textwrap
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from pathlib import PurePosixPath
from typing import Any

from ranktrace._analyzer.distributed.collectives import match_collectives
from ranktrace._analyzer.report.content.formatting import format_number
from ranktrace._analyzer.trace.cache import cached
from ranktrace._analyzer.trace.events import (
    CheckpointFileEvent,
    ClipEvent,
    CollectiveEvent,
    DdpForwardEvent,
    Event,
    ExceptionEvent,
    ForwardEvent,
    GapEvent,
    OptimizerStepEvent,
    SchedulerStepEvent,
)
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.updates import is_empty_step
from ranktrace._analyzer.training.gradient_norms import norm_found_by
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.event_details import (
    BlackBoxDetails,
    CallOutcome,
    GraphCaptureOutcome,
    GraphReplayOutcome,
    MessageDetails,
    ModeDetails,
    ModuleDetails,
    NoDetails,
    OpDetails,
    ParametersChangedDetails,
    SeedDetails,
    StallDetails,
)
from ranktrace._tracer.format.vocabulary import Kind, Role

_MAX_SHAPES = 3
_MAX_WARNING_LENGTH = 60

# With this, activation checkpointing ends a recomputation once it has all that backward needs.
_CONTROL_FLOW_EXCEPTIONS = ("_StopRecomputationError",)
_METADATA_KINDS = (
    Kind.MODEL,
    Kind.OPTIMIZER,
    Kind.SCHEDULER,
    Kind.SCHEDULER_ATTACHED,
    Kind.INPUT_SOURCE,
    Kind.SCALER,
    Kind.SAMPLER,
    Kind.SAMPLES,
    Kind.DATASET,
    Kind.GRAPH,
    Kind.SETTINGS,
)


def is_metadata_event(event: Event) -> bool:
    """Return whether an event only describes an object for the rules, and is not a call."""
    return event.kind in _METADATA_KINDS


def exception_of(event: Event[Any, CallOutcome]) -> str | None:
    """Return the type of the exception that ended a call, unless it is torch's own control flow."""
    raised = event.outcome.get("raised")
    return None if raised in _CONTROL_FLOW_EXCEPTIONS else raised


def has_failed(event: Event) -> bool:
    """Return whether a call raised an exception or never returned."""
    return event.end_seq is None or exception_of(event) is not None


def is_recomputed(event: Event) -> bool:
    """Return whether an event is a forward pass that activation checkpointing runs again."""
    is_in_backward = event.inside(Kind.BACKWARD, Kind.AUTOGRAD_GRAD) is not None
    return event.kind == Kind.FORWARD and is_in_backward


def call_pattern(events: Iterable[Event]) -> Hashable:
    """Return a key that is equal where the same calls came from the same lines and ended alike."""
    return tuple((event.name, event.stack[:1], event.succeeded) for event in events)


@cached
def collective_numbers(run: Run) -> dict[Event, int]:
    """Number the run's collectives. All ranks' calls of one, or a send and its receive, agree."""
    numbers = {}
    for number, collective in enumerate(chain.from_iterable(match_collectives(run))):
        for call in collective.calls.values():
            numbers[call] = number
    return numbers


def describe_event(event: Event) -> str:
    """Return the remarks on an event, separated by commas. The result may be empty."""
    remarks_on = _REMARKS.get(event.kind)
    remarks = remarks_on(event) if remarks_on else []
    if event.end_seq is None:
        remarks.append("never finished")
    elif raised := exception_of(event):
        remarks.append(f"raised {raised}")
    return ", ".join(remark for remark in remarks if remark)


def _shapes(event: Event, role: Role) -> str:
    shapes = [str(tensor.layout["shape"]) for tensor in event.tensors(role).values()]
    shown = [shape.replace(" ", "") for shape in shapes[:_MAX_SHAPES]]
    if len(shapes) > _MAX_SHAPES:
        shown.append("...")
    return " ".join(shown)


def _scalar(event: Event, role: Role, label: str) -> list[str]:
    """Return `label` with the value of the first tensor of `role`, if the trace holds it."""
    values = [tensor.value for tensor in event.tensors(role).values()]
    if not values or values[0] is None:
        return []
    return [f"{label} {format_number(values[0])}"]


def _forward(event: ForwardEvent) -> list[str]:
    remarks = []
    if is_recomputed(event):
        remarks.append("recomputed")
    remarks.append(_shapes(event, Role.INPUT))
    if not event.details["training"]:
        remarks.append("eval")
    if not event.details["grad"]:
        remarks.append("no grad")
    if event.details["autocast"]:
        remarks.append(f"autocast {event.details['autocast']}")
    return remarks


def _ddp_forward(event: DdpForwardEvent) -> list[str]:
    return ["will synchronise" if event.details["sync"] else "will not synchronise"]


def _module(event: Event[ModuleDetails, CallOutcome]) -> list[str]:
    return [event.details["class"], _shapes(event, Role.INNER_OUTPUT)]


def _module_backward(event: Event) -> list[str]:
    return ["to its input" if event.readings_of(Role.INNER_INPUT_GRADIENT) else "from its output"]


def _op(event: Event[OpDetails, CallOutcome]) -> list[str]:
    remarks = [_shapes(event, Role.INNER_OUTPUT)]
    if event.details["module"]:
        remarks.append(f"in {event.details['module']}")
    if not all(tensor.is_finite for tensor in event.tensors(Role.INNER_OUTPUT).values()):
        remarks.append("not finite")
    return remarks


def _clip(event: ClipEvent) -> list[str]:
    remarks = []
    norm = norm_found_by(event)
    if norm is not None:
        order = event.details.get("norm_type")
        label = f"{order}-norm" if order else "norm"
        remarks.append(f"{label} {format_number(norm)}")
    limit = event.details.get("limit")
    if limit is not None:
        remarks.append(f"limit {format_number(limit)}")
    return remarks


def _optimizer_step(event: OptimizerStepEvent) -> list[str]:
    remarks = []
    rates = dict.fromkeys(format_number(group.get("lr")) for group in event.details["groups"])
    if any(rates):
        remarks.append(f"lr {' '.join(rates)}")
    if event.succeeded and is_empty_step(event):
        remarks.append("does nothing")
    if event.outcome.get("skipped"):
        remarks.append("skipped")
    return remarks


def _scaler_step(event: Event) -> list[str]:
    if event.succeeded and not any(event.descendants(Kind.OPTIMIZER_STEP)):
        return ["skipped"]
    return []


def _scheduler_step(event: SchedulerStepEvent) -> list[str]:
    rates = event.outcome.get("lr")
    return [f"lr {format_number(rates[0])}"] if rates else []


def _collective(event: CollectiveEvent) -> list[str]:
    details = event.details
    remarks = []
    if "elements" in details:
        remarks.append(f"{details['elements']:,} {details['dtype']}")
    remarks.append(details.get("op", ""))
    if "root" in details:
        remarks.append(f"root {details['root']}")
    if "peer" in details:
        remarks.append(f"peer {details['peer']}")
    if details["group"] not in ("", "0"):  # the default group goes without saying
        remarks.append(f"group {details['group']}")
    return remarks


def _graph_capture(event: Event[NoDetails, GraphCaptureOutcome]) -> list[str]:
    calls = event.outcome.get("calls")
    return [f"{counted(calls, 'call')} captured"] if calls else []


def _graph_replay(event: Event[NoDetails, GraphReplayOutcome]) -> list[str]:
    unread = event.outcome.get("unread")
    return [f"unread: {' '.join(unread)}"] if unread else []


def _parameters_changed(event: Event[ParametersChangedDetails, CallOutcome]) -> list[str]:
    return [f"{some_of(event.details['names'])} {event.details['change']}"]


def _seed(event: Event[SeedDetails, CallOutcome]) -> list[str]:
    if event.details.get("seed_hidden"):
        return ["left out of the pack"]
    return [format_number(event.details["seed"]) or "state restored"]


def _file_name(event: CheckpointFileEvent) -> list[str]:
    return [PurePosixPath(event.details["path"]).name]


def _exception(event: ExceptionEvent) -> list[str]:
    return event.details["message"].splitlines()[:1]


def _warning(event: Event[MessageDetails, CallOutcome]) -> list[str]:
    return [textwrap.shorten(event.details["message"], _MAX_WARNING_LENGTH)]


def _mode(event: Event[ModeDetails, CallOutcome]) -> list[str]:
    return ["train" if event.details["training"] else "eval"]


def _stall(event: Event[StallDetails, CallOutcome]) -> list[str]:
    return [f"nothing for {event.details['seconds']} s"]


def _black_box(event: Event[BlackBoxDetails, CallOutcome]) -> list[str]:
    return [event.details["cause"]]


def _gap(event: GapEvent) -> list[str]:
    return [event.details["cause"]]


# For each kind of event, a function that returns its remarks. Empty remarks are dropped.
_REMARKS: dict[str, Callable[[Event], list[str]]] = {
    Kind.BATCH: lambda event: [_shapes(event, Role.BATCH)],
    Kind.FORWARD: _forward,
    Kind.DDP_FORWARD: _ddp_forward,
    Kind.MODULE: _module,
    Kind.MODULE_BACKWARD: _module_backward,
    Kind.OP: _op,
    Kind.BACKWARD: lambda event: _scalar(event, Role.LOSS, "loss"),
    Kind.SCALE_LOSS: lambda event: _scalar(event, Role.LOSS, "loss"),
    Kind.SCALER_STEP: _scaler_step,
    Kind.SCALER_UPDATE: lambda event: _scalar(event, Role.LOSS_SCALE, "scale"),
    Kind.CLIP: _clip,
    Kind.FRAMEWORK_CLIP: _clip,
    Kind.OPTIMIZER_STEP: _optimizer_step,
    Kind.SCHEDULER_STEP: _scheduler_step,
    Kind.COLLECTIVE: _collective,
    Kind.GRAPH_CAPTURE: _graph_capture,
    Kind.GRAPH_REPLAY: _graph_replay,
    Kind.PARAMETERS_CHANGED: _parameters_changed,
    Kind.EXCEPTION: _exception,
    Kind.WARNING: _warning,
    Kind.LOG: lambda event: _scalar(event, Role.LOGGED, "value"),
    Kind.MODE: _mode,
    Kind.SEED: _seed,
    Kind.SAVE_FILE: _file_name,
    Kind.LOAD_FILE: _file_name,
    Kind.STALL: _stall,
    Kind.BLACK_BOX: _black_box,
    Kind.GAP: _gap,
}
