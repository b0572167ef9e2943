"""A run at a glance: how it was made, its models, and its first and last steps."""

import time
from collections.abc import Sequence

from rich.text import Text

from ...figures import quick_figures
from ...models import Model, models_of
from ...rank import Rank
from ...restores import loads
from ...run import Run, Status
from ...steps import Ending
from ...stored import stored
from ...whereabouts import whereabouts
from ...words import counted, some_of, span_of, span_of_ranks
from ..commands import command
from ..describe import describe_command, describe_run, describe_whereabouts, number
from .findings import failure_lines
from .terminal import Lines, heading, place, suggestion, table

_FIRST_STEPS, _LAST_STEPS = 5, 7


def overview_lines(run: Run, rank: Rank) -> Lines:
    yield Text(f"{run.path}: {describe_run(run)}", "bold")
    yield from table(
        [[Text(label, "dim"), value] for label, value in _facts(run, rank)], indent="  "
    )
    yield from failure_lines(run)
    if run.status != Status.COMPLETE:
        yield Text()
        yield from _whereabouts(run)
    if rank.step_count:
        yield Text()
        yield Text(f"Steps of rank {rank.number}", "bold")
        yield from _steps(rank)
    yield Text()
    yield suggestion("One step's events", command("show", run, "--step", 0))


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
        for load in loads(rank, "optimizer")[:1]
        if load.details["updates"]
    ]
    return facts + [("model", _model(model)) for model in models_of(rank)] + _depth(rank)


def _depth(rank: Rank) -> list[tuple[str, str]]:
    held, settings = stored(rank), rank.settings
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


def _model(model: Model) -> str:
    size = f"{counted(model.parameters, 'parameter')} in {counted(model.tensors, 'tensor')}"
    layout = [", sharded"] * model.is_sharded
    layout += [f", replicated on {span_of_ranks(model.replicas)}"] if model.replicas else []
    return f"{model.name}: {size}{''.join(layout)}"


def _whereabouts(run: Run) -> Lines:
    """Ranks that stopped at the same place share a line."""
    ranks_at: dict[tuple[str, str], list[int]] = {}
    for rank in run.ranks.values():
        ranks_at.setdefault(_last_seen(run, rank), []).append(rank.number)
    rows: list[list[str | Text]] = [
        [span_of_ranks(ranks), what, Text(at, "cyan")] for (what, at), ranks in ranks_at.items()
    ]
    yield Text(
        "Where the ranks are" if run.status == Status.RUNNING else "Where the ranks stopped", "bold"
    )
    yield from table(rows, indent="  ")


def _last_seen(run: Run, rank: Rank) -> tuple[str, str]:
    line = None if rank.ended_well else whereabouts(rank).line
    what = f"step {rank.step_count}, {describe_whereabouts(run, rank)}"
    return what, place(run, line) if line else ""


def _steps(rank: Rank) -> Lines:
    steps = rank.steps[:-1]
    if len(steps) > _FIRST_STEPS + _LAST_STEPS:
        steps = steps[:_FIRST_STEPS] + steps[-_LAST_STEPS:]
    rows: list[Sequence[str | Text]] = [heading("step", "loss", "lr", "gradient norm", "ms", "")]
    for index, step in enumerate(steps):
        if index == _FIRST_STEPS and step.number != index:
            rows.append(["...", "", "", "", "", ""])
        measured = quick_figures(rank, step)
        figures = map(number, (measured.loss, measured.learning_rate, measured.gradient_norm))
        duration = "" if measured.seconds is None else f"{1000 * measured.seconds:,.1f}"
        remark = "no update" if step.ending == Ending.SKIPPED else ""
        rows.append([str(step.number), *figures, duration, remark])
    yield from table(rows, right=range(5), indent="  ")
