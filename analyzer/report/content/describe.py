"""A few words on an event, a divergence or a run, shared by all formats."""

import math
import shlex
import textwrap
from collections import Counter
from collections.abc import Callable
from pathlib import PurePosixPath

from ranktrace._analyzer.check.engine import CheckResult
from ranktrace._analyzer.check.finding import Finding, Severity
from ranktrace._analyzer.diff.result import CHECKPOINT, DiffResult, Divergence
from ranktrace._analyzer.distributed.hangs.last_position import last_position
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.trace.updates import is_empty_step
from ranktrace._analyzer.training.gradient_norms import norm_found_by
from ranktrace._analyzer.words import counted, percent, some_of
from ranktrace._tracer.format.vocabulary import DEEP_ROLES, Kind, Role

_DIVERGENT: dict[str, str] = {
    Role.WEIGHT: "the weight {}",
    Role.UPDATED_WEIGHT: "the weight {} after the update",
    Role.LOCAL_GRADIENT: "the local gradient of {}",
    Role.CARRIED_GRADIENT: "the accumulated gradient of {}",
    Role.GRADIENT: "the gradient of {}",
    Role.APPLIED_GRADIENT: "the applied gradient of {}",
    Role.BUFFER: "the buffer {}",
    Role.UPDATED_BUFFER: "the buffer {} after the update",
    Role.RNG_BEFORE: "the state of {}'s random number generator",
    Role.RNG_AFTER: "the state of {}'s random number generator",
    Role.SENT: "what went into {}",
    Role.RECEIVED: "the result of {}",
    Role.BATCH: "item {} of the batch",
    Role.INPUT: "input {} of the forward pass",
    Role.OUTPUT: "output {} of the forward pass",
    Role.SAMPLE: "sample {} of the input",
    Role.INNER_INPUT: "input {}",
    Role.INNER_OUTPUT: "output {}",
    Role.INNER_INPUT_GRADIENT: "the gradient of input {}",
    Role.INNER_OUTPUT_GRADIENT: "the gradient of output {}",
    Role.LOADED: "the loaded weight {}",
    Role.LOGGED: "the logged value {}",
    Role.LOSS: "the loss",
    Role.LOSS_SCALE: "the loss scale",
    Role.GRADIENT_NORM: "the gradient norm",
}
# With this, activation checkpointing ends a recomputation once it has all that backward needs.
_CONTROL_FLOW = ("_StopRecomputationError",)
_DESCRIPTIONS = (
    Kind.MODEL,
    Kind.OPTIMIZER,
    Kind.SCHEDULER,
    Kind.SCALER,
    Kind.SAMPLER,
    Kind.GRAPH,
    Kind.SETTINGS,
)


def describe_run(run: Run) -> str:
    status = "replay" if run.replay_note else run.status
    return f"{counted(len(run.ranks), 'rank')}, {counted(run.step_count, 'step')}, {status}"


def describe_command(run: Run) -> str:
    return shlex.join(run.launches[0].command) if run.launches else "unknown"


def describe_failure(run: Run) -> str | None:
    if not (failure := run.first_exception):
        return None
    rank, exception = failure
    message = next(iter(exception.details["message"].splitlines()), "")
    raised = f"Rank {rank.number} raised {exception.subject} in step {exception.step}"
    return f"{raised}: {message}" if message else raised


def describe_tally(verdict: CheckResult) -> str:
    """`2 errors and 1 note`, or `No findings from 47 rules`."""
    counts = Counter(finding.severity for finding in verdict.findings)
    nouns = {Severity.INFO: "note"}
    parts = [counted(count, nouns.get(severity, severity)) for severity, count in counts.items()]
    if verdict.withheld:
        parts.append(counted(len(verdict.withheld), "withheld finding"))
    if verdict.findings:
        return some_of(parts, len(parts))
    tally = some_of(parts) or f"No findings from {counted(len(verdict.applied), 'rule')}"
    return f"{verdict.shortfall} {tally}".lstrip()


def is_conclusive(run: Run, verdict: CheckResult) -> bool:
    """Whether a lack of findings would speak for the run."""
    is_whole = run.status == RunStatus.COMPLETE and not run.warnings and not verdict.withheld
    return is_whole and bool(verdict.applied) and has_trained(run)


def has_trained(run: Run) -> bool:
    return bool(run.step_count) or any(rank.of_kind(Kind.BACKWARD) for rank in run.ranks.values())


def describe_effect(effect: Finding) -> str:
    """A finding, as a part of the one that explains it."""
    text = " ".join(filter(None, [effect.message, effect.consequence]))
    return f"It leads to {effect.rule} in step {effect.step}: {text}"


def describe_last_position(run: Run, rank: Rank) -> str:
    event, is_inside, stall = last_position(rank)
    if rank.ended_well or event is None:
        return "ended normally" if rank.ended_well else "before its first event"
    if event.kind == Kind.EXCEPTION:
        is_first = run.first_exception == (rank, event)
        return f"{'raised' if is_first else 'later raised'} {event.subject}"
    still = ", stalled" if stall else ""
    return f"{'inside' if is_inside else 'after'} {event.name}{still}"


def describe_divergence(comparison: DiffResult, divergence: Divergence) -> str:
    if divergence.values and divergence.role == CHECKPOINT:
        what = {"rng": "generators", "data": "position in the data"}.get(divergence.name)
        return f"the resume did not restore the {what or divergence.name}: {divergence.values[1]}"
    if divergence.values:
        (a, b), (ours, theirs) = comparison.sides, divergence.values
        return f"{divergence.name}: {ours} in {a}, {theirs} in {b}"
    subject = _DIVERGENT.get(divergence.role, "{}").format(divergence.name)
    if divergence.role in DEEP_ROLES:
        subject += f" of {divergence.event.name}"
    is_first = bool(comparison.carried or comparison.elements) and divergence is comparison.first
    if is_first and comparison.carried:
        subject += f" ({some_of(comparison.carried)})"
    if is_first and (exact := comparison.elements):
        if exact.flipped_bit is not None:
            return f"{subject} differs in a single flipped bit"
        by = f" by {100 * exact.distance:.3g}%" if math.isfinite(exact.distance) else ""
        where = f" in {exact.differing:,} of {exact.total:,} elements" * (exact.total > 1)
        return f"{subject} differs{by}{where}"
    if divergence.kind == "rng":
        return f"{subject} differs"
    return f"{subject} differs by {percent(divergence.distance, estimate=True)}"


def describe_compared(comparison: DiffResult) -> str:
    """`24 weights, 16 gradients and 2 collective tensors`."""
    nouns = {"collective": "communicated tensor", "rng": "generator state", "batch": "batch item"}
    nouns |= {"loaded": "loaded weight", "logged": "logged value"}
    counts = [
        counted(count, nouns.get(kind, kind.replace("_", " ")))
        for kind, count in comparison.compared.most_common()
        if count
    ]
    return some_of(counts, len(counts))


def is_metadata_event(event: Event) -> bool:
    """An event that tells the rules about something, and at which the program did nothing."""
    return event.kind in _DESCRIPTIONS


def exception_of(event: Event) -> str | None:
    """The type of the exception that ended a call, unless that is torch's own control flow."""
    raised: str | None = event.outcome.get("raised")
    return None if raised in _CONTROL_FLOW else raised


def has_failed(event: Event) -> bool:
    return event.end_seq is None or exception_of(event) is not None


def is_recomputed(event: Event) -> bool:
    """A forward pass that activation checkpointing runs again."""
    return event.kind == Kind.FORWARD and event.inside(Kind.BACKWARD) is not None


def describe_event(event: Event) -> str:
    describe = _DETAILS.get(event.kind)
    remarks = describe(event) if describe else []
    if event.end_seq is None:
        remarks.append("never finished")
    elif raised := exception_of(event):
        remarks.append(f"raised {raised}")
    return ", ".join(filter(None, remarks))


def format_number(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _seed(event: Event) -> list[str]:
    if event.details.get("seed_hidden"):
        return ["left out of the pack"]
    return [format_number(event.details["seed"]) or "state restored"]


def _forward(event: Event) -> list[str]:
    details = event.details
    return [
        "recomputed" if is_recomputed(event) else "",
        *_shapes(event, Role.INPUT),
        "" if details["training"] else "eval",
        "" if details["grad"] else "no grad",
        f"autocast {details['autocast']}" if details["autocast"] else "",
    ]


def _shapes(event: Event, role: Role) -> list[str]:
    shapes = [
        str(tensor.layout["shape"]).replace(" ", "") for tensor in event.tensors(role).values()
    ]
    return [" ".join(shapes[:3] + ["..."] * (len(shapes) > 3))]


def _value(label: str, role: Role) -> Callable[[Event], list[str]]:
    def describe(event: Event) -> list[str]:
        values = [tensor.value for tensor in event.tensors(role).values()]
        return [f"{label} {format_number(value)}" for value in values[:1] if value is not None]

    return describe


def _clip(event: Event) -> list[str]:
    remarks = []
    if (norm := norm_found_by(event)) is not None:
        order = event.details.get("norm_type")
        remarks.append(
            f"{order}-norm {format_number(norm)}" if order else f"norm {format_number(norm)}"
        )
    if (limit := event.details.get("limit")) is not None:
        remarks.append(f"limit {format_number(limit)}")
    return remarks


def _optimizer_step(event: Event) -> list[str]:
    rates = dict.fromkeys(format_number(group.get("lr")) for group in event.details["groups"])
    return [
        f"lr {' '.join(rates)}" if any(rates) else "",
        "does nothing" if event.succeeded and is_empty_step(event) else "",
        "skipped" if event.outcome.get("skipped") else "",
    ]


def _collective(event: Event) -> list[str]:
    details = event.details
    return [
        f"{details['elements']:,} {details['dtype']}" if "elements" in details else "",
        details.get("op", ""),
        *(f"{key} {details[key]}" for key in ("root", "peer") if key in details),
        f"group {details['group']}" if details["group"] not in ("", "0") else "",
    ]


def _op(event: Event) -> list[str]:
    is_finite = all(tensor.is_finite for tensor in event.tensors(Role.INNER_OUTPUT).values())
    return [
        *_shapes(event, Role.INNER_OUTPUT),
        f"in {event.details['module']}" if event.details["module"] else "",
        "" if is_finite else "not finite",
    ]


def _scaler_step(event: Event) -> list[str]:
    return [
        "skipped" if event.succeeded and not any(event.descendants(Kind.OPTIMIZER_STEP)) else ""
    ]


_DETAILS: dict[str, Callable[[Event], list[str]]] = {
    Kind.BATCH: lambda event: _shapes(event, Role.BATCH),
    Kind.FORWARD: _forward,
    Kind.BACKWARD: _value("loss", Role.LOSS),
    Kind.SCALE_LOSS: _value("loss", Role.LOSS),
    Kind.SCALER_STEP: _scaler_step,
    Kind.SCALER_UPDATE: _value("scale", Role.LOSS_SCALE),
    Kind.CLIP: _clip,
    Kind.FRAMEWORK_CLIP: _clip,
    Kind.OPTIMIZER_STEP: _optimizer_step,
    Kind.SCHEDULER_STEP: lambda e: [
        f"lr {format_number(rate)}" for rate in e.outcome.get("lr", [])[:1]
    ],
    Kind.COLLECTIVE: _collective,
    Kind.DDP_FORWARD: lambda e: [
        "will synchronise" if e.details["sync"] else "will not synchronise"
    ],
    Kind.PARAMETERS_CHANGED: lambda e: [f"{some_of(e.details['names'])} {e.details['change']}"],
    Kind.EXCEPTION: lambda event: event.details["message"].splitlines()[:1],
    Kind.WARNING: lambda event: [textwrap.shorten(event.details["message"], 60)],
    Kind.MODULE: lambda event: [event.details["class"], *_shapes(event, Role.INNER_OUTPUT)],
    Kind.MODULE_BACKWARD: lambda event: [
        "to its input" if event.readings_of(Role.INNER_INPUT_GRADIENT) else "from its output"
    ],
    Kind.OP: _op,
    Kind.LOG: _value("value", Role.LOGGED),
    Kind.MODE: lambda event: ["train" if event.details["training"] else "eval"],
    Kind.SEED: _seed,
    Kind.SAVE_FILE: lambda event: [PurePosixPath(event.details["path"]).name],
    Kind.LOAD_FILE: lambda event: [PurePosixPath(event.details["path"]).name],
    Kind.STALL: lambda event: [f"nothing for {event.details['seconds']} s"],
    Kind.BLACK_BOX: lambda event: [event.details["cause"]],
    Kind.GAP: lambda event: [event.details["cause"]],
}
