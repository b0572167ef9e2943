"""Who ran where: hosts, process groups, models, and the place at which each rank stopped."""

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ranktrace._analyzer.distributed.hangs.last_position import last_position
from ranktrace._analyzer.distributed.replicas.sync_points import sync_points
from ranktrace._analyzer.report.content.describe import describe_command, describe_last_position
from ranktrace._analyzer.report.content.formatting import ranks_label, short_command, truncated
from ranktrace._analyzer.report.text.terminal import format_location
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.training.models import model_summaries, model_titles
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Note

_MOST_ROWS = 32

TableRow = tuple[str, ...]


class ReportTable(NamedTuple):
    columns: TableRow
    rows: list[TableRow]
    omitted: int


def script_of(run: Run) -> str:
    return short_command(run.launches[0].command, 120) if run.launches else ""


def started(run: Run) -> str:
    process = next(iter(run.ranks.values())).process
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(process.get("started", 0)))


def run_facts(run: Run) -> list[tuple[str, str]]:
    found = [("Command", truncated(describe_command(run), 4000)), ("Started", started(run))]
    if len(run.attempts) > 1:
        found.append(("Attempt", f"{run.attempt} of {', '.join(map(str, run.attempts))}"))
    versions = _by_ranks(("versions",), ((r.number, (_versions(r),)) for r in run.ranks.values()))
    for ranks, names in versions.rows:
        found.append(("Versions" if len(versions.rows) == 1 else f"Versions, {ranks}", names))
    return found


def layout_tables(run: Run) -> list[ReportTable]:
    ranks = run.ranks.values()
    hosts = ((rank.number, (rank.process.get("host", "unknown"),)) for rank in ranks)
    models = ((rank.number, row) for rank in ranks for row in _models(rank))
    replicas: list[TableRow] = [
        (ranks_label(each.ranks), each.model, "inferred" if each.inferred else "declared")
        for each in sync_points(run)
    ]
    tables = [
        _by_ranks(("Host",), hosts),
        _by_ranks(("Model", "Size"), models),
        bounded_table(("Replicas", "Of model", "Known as"), replicas),
        bounded_table(("Ranks", "Process group", "Backend"), _groups(run)),
    ]
    return [table for table in tables if table.rows]


def last_positions_table(run: Run) -> ReportTable:
    places = ((rank.number, _last_seen(run, rank)) for rank in run.ranks.values())
    return _by_ranks(("Step", "Last seen", "Line"), places)


def _versions(rank: Rank) -> str:
    versions = rank.process.get("versions", {})
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _models(rank: Rank) -> list[TableRow]:
    return [
        (
            model_titles(rank).get(model.name, model.name),
            f"{counted(model.parameters, 'parameter')} in {counted(model.tensors, 'tensor')}"
            + ", sharded" * model.is_sharded,
        )
        for model in model_summaries(rank)
    ]


def _groups(run: Run) -> list[TableRow]:
    groups = {}
    for rank in run.ranks.values():
        for name in rank.file.named_notes(Note.GROUP):
            group = rank.file.note(Note.GROUP + name)
            groups[name, min(group["ranks"], default=0)] = group
    return [(ranks_label(g["ranks"]), name, g["backend"]) for (name, _), g in groups.items()]


def _last_seen(run: Run, rank: Rank) -> TableRow:
    line = None if rank.ended_well else last_position(rank).line
    return (
        str(rank.step_count),
        describe_last_position(run, rank),
        format_location(run, line) if line else "",
    )


def _by_ranks(columns: TableRow, rows: Iterable[tuple[int, TableRow]]) -> ReportTable:
    """Ranks with equal rows share one."""
    alike: dict[TableRow, list[int]] = defaultdict(list)
    for rank, row in rows:
        alike[row].append(rank)
    return bounded_table(
        ("Ranks", *columns), [(ranks_label(ranks), *row) for row, ranks in alike.items()]
    )


def bounded_table(columns: TableRow, rows: list[TableRow]) -> ReportTable:
    shown = [tuple(truncated(cell, 400) for cell in row) for row in rows[:_MOST_ROWS]]
    return ReportTable(columns, shown, len(rows) - len(shown))
