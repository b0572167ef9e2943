"""Renders `trace show`: how a run was made, how it ended, and its first and last steps."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from rich.text import Text

from ranktrace._analyzer.report.content.formatting import format_number, trace_command
from ranktrace._analyzer.report.content.run import (
    describe_attempt,
    describe_command,
    describe_exception,
    describe_last_position,
    describe_model_size,
    describe_run,
    describe_versions,
    last_line,
)
from ranktrace._analyzer.report.text.terminal import (
    Lines,
    heading,
    paragraph,
    source_lines,
    suggestion,
    table,
)
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.trace.stored import stored_steps
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.models import ModelSummary, model_summaries, model_variables
from ranktrace._analyzer.training.step_metrics import (
    MeasuredUpdate,
    OptimizerMetrics,
    StepMetrics,
    measure_updates,
    quick_step_metrics,
    segment_starts,
    share_one_loss,
)
from ranktrace._analyzer.words import counted, some_of, span_of, span_of_ranks
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind

_FIRST_STEPS = 5
_LAST_STEPS = 7
_MAX_OPTIMIZER_ROWS = 8  # in one step
_MAX_LISTED_STEPS = 12  # in the line of one fact
_NEARBY_STEPS = 10  # how far to look, in each direction, for an optimizer that takes turns


def overview_lines(run: Run, rank: Rank) -> Lines:
    """Yield the overview of a run, with the models and steps of `rank`."""
    yield Text(f"{run.path}: {describe_run(run)}", "bold")
    facts = [*_run_facts(run, rank), *_training_facts(rank), *_storage_facts(rank)]
    yield from table([[Text(label, "dim"), value] for label, value in facts], indent="  ")
    yield from _exception_lines(run)
    if run.status != RunStatus.COMPLETE:
        yield Text()
        yield from _last_position_lines(run)
    if rank.step_count:
        yield Text()
        yield Text(f"Steps of rank {rank.number}", "bold")
        yield from _steps_table(rank)
    yield Text()
    yield suggestion("One step's events", trace_command("show", run, "--step", 0))


def _run_facts(run: Run, rank: Rank) -> Iterator[tuple[str, str]]:
    hosts = list(dict.fromkeys(each.process.get("host", "?") for each in run.ranks.values()))
    started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(rank.process.get("started", 0)))
    yield "command", describe_command(run)
    yield "started", f"{started} on {some_of(hosts)}"
    yield "versions", describe_versions(rank)
    if len(run.attempts) > 1:
        yield "attempt", describe_attempt(run)


def _training_facts(rank: Rank) -> Iterator[tuple[str, str]]:
    loads = state_loads(rank, "optimizer")
    if loads and loads[0].details["updates"]:
        updates = counted(loads[0].details["updates"], "update")
        yield "resumed", f"step {loads[0].step} began from a state of {updates}"
    starts = segment_starts(rank)
    if len(starts) > 1:
        listed = some_of([str(step) for step in starts], _MAX_LISTED_STEPS)
        yield "segments", f"{len(starts)}, which begin at steps {listed}"
    for model in model_summaries(rank):
        yield "model", _describe_model(model)


def _storage_facts(rank: Rank) -> Iterator[tuple[str, str]]:
    """Yield what the trace holds beyond the default fingerprints, and what was dropped from it."""
    if rank.settings.level != "step":
        yield "level", rank.settings.level
    stored = stored_steps(rank)
    for label, what, steps in (
        ("snapshots", "before", stored.snapshots),
        ("kept", f"{', '.join(rank.settings.keep)} of", stored.kept),
        ("black box", "the last batches up to", stored.black_boxes),
        ("dropped", "the snapshots before", stored.dropped_snapshots),
        ("dropped", "the kept tensors of", stored.dropped_kept),
        ("dropped", "all but the calls and roll-up hashes of", stored.dropped_detail),
    ):
        if steps:
            yield label, f"{what} {span_of(steps, 'step', _MAX_LISTED_STEPS)}"


def _describe_model(model: ModelSummary) -> str:
    title = f"{model.variable} ({model.name})" if model.variable else model.name
    text = f"{title}: {describe_model_size(model)}"
    if model.replicas:
        text += f", replicated on {span_of_ranks(model.replicas)}"
    return text


def _exception_lines(run: Run) -> Lines:
    if not run.first_exception:
        return
    rank, exception = run.first_exception
    text = describe_exception(rank, exception)
    message_lines = exception.details["message"].splitlines()
    if message_lines and message_lines[0]:
        text += f": {message_lines[0]}"
    yield from paragraph(text, style="red")
    if exception.stack:
        yield from source_lines(run, [(exception.stack[0], "")])


def _last_position_lines(run: Run) -> Lines:
    """Yield where each rank was last seen. Ranks that are at the same place share a line."""
    ranks_at: dict[tuple[str, str], list[int]] = {}
    for rank in run.ranks.values():
        position = f"step {rank.step_count}, {describe_last_position(run, rank)}"
        ranks_at.setdefault((position, last_line(run, rank)), []).append(rank.number)
    rows: list[list[str | Text]] = []
    for (position, line), ranks in ranks_at.items():
        rows.append([span_of_ranks(ranks), position, Text(line, "cyan")])
    verb = "are" if run.status == RunStatus.RUNNING else "stopped"
    yield Text(f"Where the ranks {verb}", "bold")
    yield from table(rows, indent="  ")


class _MetricsRow(NamedTuple):
    """One line of the table of steps."""

    step: str = ""
    optimizer: str = ""
    loss: str = ""
    learning_rate: str = ""
    gradient_norm: str = ""
    milliseconds: str = ""
    remarks: str = ""


def _steps_table(rank: Rank) -> Lines:
    steps = rank.steps[:-1]  # without the tail
    if len(steps) > _FIRST_STEPS + _LAST_STEPS:
        steps = steps[:_FIRST_STEPS] + steps[-_LAST_STEPS:]
    rows = []
    for index, step in enumerate(steps):
        if index == _FIRST_STEPS and step.number != index:
            rows.append(_MetricsRow(step="..."))
        rows += _step_rows(rank, step)
    optimizer_title = "optimizer" if any(row.optimizer for row in rows) else ""
    titles = heading("step", optimizer_title, "loss", "lr", "gradient norm", "ms", "")
    yield from table([titles, *rows], right=[0, 2, 3, 4, 5], indent="  ")


def _step_rows(rank: Rank, step: Step) -> list[_MetricsRow]:
    """Return a step's row, or a row for each optimizer and one for the loss that they share."""
    whole = quick_step_metrics(rank, step)
    measured = measure_updates(rank, step)
    if len(measured) == 1 and not _optimizers_take_turns(rank, step):
        rows = [_metrics_row(whole, "")]
    else:
        rows = [_metrics_row(each.metrics, _optimizer_label(rank, each)) for each in measured]
    if len(rows) > _MAX_OPTIMIZER_ROWS:
        more = _MetricsRow(optimizer=f"{len(rows) - _MAX_OPTIMIZER_ROWS:,} more")
        rows = [*rows[:_MAX_OPTIMIZER_ROWS], more]
    if share_one_loss(measured):
        rows.append(_metrics_row(whole._replace(learning_rate=None), "together"))

    remarks = []
    if step.number and rank.steps[step.number - 1].segment != step.segment:
        remarks.append(f"segment {step.segment} begins")
    if step.ending == StepEnding.SKIPPED:
        remarks.append("no update")
    rows[0] = rows[0]._replace(
        step=str(step.number),
        milliseconds="" if whole.seconds is None else f"{1000 * whole.seconds:,.1f}",
        remarks=", ".join(remarks),
    )
    return rows


def _metrics_row(metrics: StepMetrics | OptimizerMetrics, optimizer: str) -> _MetricsRow:
    return _MetricsRow(
        optimizer=optimizer,
        loss=format_number(metrics.loss),
        learning_rate=format_number(metrics.learning_rate),
        gradient_norm=format_number(metrics.gradient_norm_before_clipping),
    )


def _optimizer_label(rank: Rank, measured: MeasuredUpdate) -> str:
    """Return an optimizer's name with the one model or submodule it trains: `Adam#2 (critic)`."""
    name = measured.metrics.optimizer or ""
    weights: set[TensorKey] = set()
    for update in measured.updates:
        weights.update(update.weights("hash"))
    owners = {owner for owner, _ in weights}
    if len(owners) != 1 or name in owners:  # tensors of no model are named after their optimizer
        return name
    if len(rank.of_kind(Kind.MODEL)) == 1:
        submodules = {tensor.partition(".")[0] for _, tensor in weights}
        trained = submodules.pop() if len(submodules) == 1 else None
    else:
        trained = model_variables(rank).get(owners.pop())
    return f"{name} ({trained})" if trained else name


def _optimizers_take_turns(rank: Rank, step: Step) -> bool:
    """Return whether a nearby step of the segment has another optimizer, such as an actor's."""
    if not step.updates:
        return False
    own = step.updates[0].optimizers
    start = max(step.number - _NEARBY_STEPS, 0)
    end = min(step.number + _NEARBY_STEPS, rank.step_count)
    for number in range(start, end):
        nearby = rank.steps[number]
        others = [update for update in nearby.updates if not own & update.optimizers]
        if others and nearby.segment == step.segment and nearby is not step:
            return not others[0].call.inside(Kind.BACKWARD)
    return False
