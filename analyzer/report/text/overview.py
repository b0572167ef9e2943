"""A run at a glance: how it was made, its models, and its first and last steps."""

import time
from collections.abc import Sequence

from rich.text import Text

from ranktrace._analyzer.distributed.hangs.last_position import last_position
from ranktrace._analyzer.report.commands import trace_command
from ranktrace._analyzer.report.content.describe import (
    describe_command,
    describe_last_position,
    describe_run,
    format_number,
)
from ranktrace._analyzer.report.text.findings import failure_lines
from ranktrace._analyzer.report.text.terminal import (
    Lines,
    format_location,
    heading,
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

_FIRST_STEPS, _LAST_STEPS, _MOST_UPDATES, _NEARBY = 5, 7, 8, 10


def overview_lines(run: Run, rank: Rank) -> Lines:
    yield Text(f"{run.path}: {describe_run(run)}", "bold")
    yield from table(
        [[Text(label, "dim"), value] for label, value in _facts(run, rank)], indent="  "
    )
    yield from failure_lines(run)
    if run.status != RunStatus.COMPLETE:
        yield Text()
        yield from _whereabouts(run)
    if rank.step_count:
        yield Text()
        yield Text(f"Steps of rank {rank.number}", "bold")
        yield from _steps(rank)
    yield Text()
    yield suggestion("One step's events", trace_command("show", run, "--step", 0))


def _facts(run: Run, rank: Rank) -> list[tuple[str, str]]:
    process = rank.process
    hosts = list(dict.fromkeys(each.process.get("host", "?") for each in run.ranks.values()))
    started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(process.get("started", 0)))
    versions = [f"{name} {version}" for name, version in process.get("versions", {}).items()]
    facts = [
        ("command", describe_command(run)),
        ("started", f"{started} on {some_of(hosts)}"),
        ("versions", ", ".join(versions)),
    ]
    if len(run.attempts) > 1:
        facts.append(("attempt", f"{run.attempt} of {', '.join(map(str, run.attempts))}"))
    facts += [
        (
            "resumed",
            f"step {load.step} began from a state of {counted(load.details['updates'], 'update')}",
        )
        for load in state_loads(rank, "optimizer")[:1]
        if load.details["updates"]
    ]
    if len(starts := segment_starts(rank)) > 1:
        listed = some_of([str(step) for step in starts], 12)
        facts.append(("segments", f"{len(starts)}, which begin at steps {listed}"))
    return facts + [("model", _model(model)) for model in model_summaries(rank)] + _depth(rank)


def _depth(rank: Rank) -> list[tuple[str, str]]:
    held, settings = stored_steps(rank), rank.settings
    lists = [
        ("snapshots", "before", held.snapshots),
        ("kept", f"{', '.join(settings.keep)} of", held.kept),
        ("black box", "the last batches up to", held.black_boxes),
        ("dropped", "the snapshots before", held.dropped_snapshots),
        ("dropped", "the kept tensors of", held.dropped_kept),
        ("dropped", "all but the calls and roll-up hashes of", held.dropped_detail),
    ]
    facts = [
        (label, f"{what} {span_of(steps, 'step', 12)}") for label, what, steps in lists if steps
    ]
    return [("level", settings.level)] * (settings.level != "step") + facts


def _model(model: ModelSummary) -> str:
    size = f"{counted(model.parameters, 'parameter')} in {counted(model.tensors, 'tensor')}"
    layout = [", sharded"] * model.is_sharded
    layout += [f", replicated on {span_of_ranks(model.replicas)}"] if model.replicas else []
    title = f"{model.variable} ({model.name})" if model.variable else model.name
    return f"{title}: {size}{''.join(layout)}"


def _whereabouts(run: Run) -> Lines:
    """Ranks that stopped at the same place share a line."""
    ranks_at: dict[tuple[str, str], list[int]] = {}
    for rank in run.ranks.values():
        ranks_at.setdefault(_last_seen(run, rank), []).append(rank.number)
    rows: list[list[str | Text]] = [
        [span_of_ranks(ranks), what, Text(at, "cyan")] for (what, at), ranks in ranks_at.items()
    ]
    yield Text(
        "Where the ranks are" if run.status == RunStatus.RUNNING else "Where the ranks stopped",
        "bold",
    )
    yield from table(rows, indent="  ")


def _last_seen(run: Run, rank: Rank) -> tuple[str, str]:
    line = None if rank.ended_well else last_position(rank).line
    what = f"step {rank.step_count}, {describe_last_position(run, rank)}"
    return what, format_location(run, line) if line else ""


def _steps(rank: Rank) -> Lines:
    steps = rank.steps[:-1]
    if len(steps) > _FIRST_STEPS + _LAST_STEPS:
        steps = steps[:_FIRST_STEPS] + steps[-_LAST_STEPS:]
    rows: list[Sequence[str | Text]] = []
    for index, step in enumerate(steps):
        if index == _FIRST_STEPS and step.number != index:
            rows.append(["...", "", "", "", "", "", ""])
        rows += _rows_of_step(rank, step)
    optimizer = "optimizer" if any(row[1] for row in rows) else ""
    rows.insert(0, heading("step", optimizer, "loss", "lr", "gradient norm", "ms", ""))
    yield from table(rows, right=[0, 2, 3, 4, 5], indent="  ")


def _rows_of_step(rank: Rank, step: Step) -> list[list[str]]:
    """Several optimizers have a row each, and one more for the whole gradient of a shared loss."""
    whole, measured = quick_step_metrics(rank, step), measure_updates(rank, step)
    lines = [_cells(each.figures, _optimizer(rank, each)) for each in measured]
    if len(measured) == 1 and not _takes_turns(rank, step):
        lines = [_cells(whole, "")]
    if len(lines) > _MOST_UPDATES:
        lines[_MOST_UPDATES:] = [[f"{len(lines) - _MOST_UPDATES:,} more", "", "", ""]]
    if share_one_loss(measured):
        lines.append(_cells(whole._replace(learning_rate=None), "together"))

    remarks = []
    if step.number and rank.steps[step.number - 1].segment != step.segment:
        remarks.append(f"segment {step.segment} begins")
    if step.ending == StepEnding.SKIPPED:
        remarks.append("no update")
    duration = "" if whole.seconds is None else f"{1000 * whole.seconds:,.1f}"
    first = [str(step.number), *lines[0], duration, ", ".join(remarks)]
    return [first, *(["", *line, "", ""] for line in lines[1:])]


def _optimizer(rank: Rank, measured: MeasuredUpdate) -> str:
    """With the one model or submodule that it trains, as in `Adam#2 (critic)`."""
    name = measured.figures.optimizer or ""
    keys: set[TensorKey] = set()
    for update in measured.updates:
        keys.update(update.weights("hash"))
    owners = {owner for owner, _ in keys}
    if len(owners) != 1 or name in owners:  # tensors of no model are named after their optimizer
        return name
    trained = model_variables(rank).get(owners.pop())
    if len(rank.of_kind(Kind.MODEL)) == 1:
        parts = {tensor.partition(".")[0] for _, tensor in keys}
        trained = parts.pop() if len(parts) == 1 else None
    return f"{name} ({trained})" if trained else name


def _cells(figures: StepMetrics | OptimizerMetrics, optimizer: str) -> list[str]:
    values = (figures.loss, figures.learning_rate, figures.gradient_norm_before_clipping)
    return [optimizer, *map(format_number, values)]


def _takes_turns(rank: Rank, step: Step) -> bool:
    """Whether a step nearby in its segment has another optimizer, as with a delayed actor."""
    if not step.updates:
        return False
    own = step.updates[0].optimizers
    start, end = max(step.number - _NEARBY, 0), min(step.number + _NEARBY, rank.step_count)
    for nearby in (rank.steps[at] for at in range(start, end)):
        others = [update for update in nearby.updates if not own & update.optimizers]
        if others and nearby.segment == step.segment and nearby is not step:
            return not others[0].call.inside(Kind.BACKWARD)
    return False
