"""Who ran where: hosts, process groups, models, and the place at which each rank stopped."""

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ranktrace._analyzer.models import models_of, titles
from ranktrace._analyzer.rank import Rank
from ranktrace._analyzer.replicas.moments import moments
from ranktrace._analyzer.report.describe import describe_command, describe_whereabouts
from ranktrace._analyzer.report.labels import clipped, from_the_script_on, ranks_label
from ranktrace._analyzer.report.text.terminal import place
from ranktrace._analyzer.run import Run
from ranktrace._analyzer.whereabouts import whereabouts
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Note

_MOST_ROWS = 32

Row = tuple[str, ...]


class Table(NamedTuple):
    columns: Row
    rows: list[Row]
    omitted: int


def script_of(run: Run) -> str:
    return from_the_script_on(run.launches[0].command, 120) if run.launches else ""


def started(run: Run) -> str:
    process = next(iter(run.ranks.values())).process
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(process.get("started", 0)))


def facts(run: Run) -> list[tuple[str, str]]:
    found = [("Command", clipped(describe_command(run), 4000)), ("Started", started(run))]
    if len(run.attempts) > 1:
        found.append(("Attempt", f"{run.attempt} of {', '.join(map(str, run.attempts))}"))
    versions = _by_ranks(("versions",), ((r.number, (_versions(r),)) for r in run.ranks.values()))
    for ranks, names in versions.rows:
        found.append(("Versions" if len(versions.rows) == 1 else f"Versions, {ranks}", names))
    return found


def layout(run: Run) -> list[Table]:
    ranks = run.ranks.values()
    hosts = ((rank.number, (rank.process.get("host", "unknown"),)) for rank in ranks)
    models = ((rank.number, row) for rank in ranks for row in _models(rank))
    replicas: list[Row] = [
        (ranks_label(each.ranks), each.model, "inferred" if each.inferred else "declared")
        for each in moments(run)
    ]
    tables = [
        _by_ranks(("Host",), hosts),
        _by_ranks(("Model", "Size"), models),
        bounded_table(("Replicas", "Of model", "Known as"), replicas),
        bounded_table(("Ranks", "Process group", "Backend"), _groups(run)),
    ]
    return [table for table in tables if table.rows]


def whereabouts_table(run: Run) -> Table:
    places = ((rank.number, _last_seen(run, rank)) for rank in run.ranks.values())
    return _by_ranks(("Step", "Last seen", "Line"), places)


def _versions(rank: Rank) -> str:
    versions = rank.process.get("versions", {})
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _models(rank: Rank) -> list[Row]:
    return [
        (
            titles(rank).get(model.name, model.name),
            f"{counted(model.parameters, 'parameter')} in {counted(model.tensors, 'tensor')}"
            + ", sharded" * model.is_sharded,
        )
        for model in models_of(rank)
    ]


def _groups(run: Run) -> list[Row]:
    groups = {}
    for rank in run.ranks.values():
        for name in rank.file.named_notes(Note.GROUP):
            group = rank.file.note(Note.GROUP + name)
            groups[name, min(group["ranks"], default=0)] = group
    return [(ranks_label(g["ranks"]), name, g["backend"]) for (name, _), g in groups.items()]


def _last_seen(run: Run, rank: Rank) -> Row:
    line = None if rank.ended_well else whereabouts(rank).line
    return str(rank.step_count), describe_whereabouts(run, rank), place(run, line) if line else ""


def _by_ranks(columns: Row, rows: Iterable[tuple[int, Row]]) -> Table:
    """Ranks with equal rows share one."""
    alike: dict[Row, list[int]] = defaultdict(list)
    for rank, row in rows:
        alike[row].append(rank)
    return bounded_table(
        ("Ranks", *columns), [(ranks_label(ranks), *row) for row, ranks in alike.items()]
    )


def bounded_table(columns: Row, rows: list[Row]) -> Table:
    shown = [tuple(clipped(cell, 400) for cell in row) for row in rows[:_MOST_ROWS]]
    return Table(columns, shown, len(rows) - len(shown))
