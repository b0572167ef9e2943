"""Describes a run: its size and command, its hosts, models and groups, and how its ranks ended."""

import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from ranktrace._analyzer.distributed.hangs.last_position import last_position
from ranktrace._analyzer.distributed.replicas.sync_points import sync_points
from ranktrace._analyzer.report.content.formatting import (
    MAX_RANGES,
    ReportTable,
    TableRow,
    bounded_table,
    ranks_label,
    short_command,
    truncated,
)
from ranktrace._analyzer.report.content.source import format_location
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.stored import steps_without_detail
from ranktrace._analyzer.training.models import ModelSummary, model_summaries, model_titles
from ranktrace._analyzer.words import counted, span_of
from ranktrace._tracer.format.vocabulary import Kind, Note

_MAX_SCRIPT_LENGTH = 120
_MAX_COMMAND_LENGTH = 4000


def describe_run(run: Run) -> str:
    """Return the run's size and status, such as `2 ranks, 24 steps, complete`."""
    status = "replay" if run.replay_note else run.status
    return f"{counted(len(run.ranks), 'rank')}, {counted(run.step_count, 'step')}, {status}"


def describe_command(run: Run) -> str:
    """Return the whole command that was recorded."""
    if not run.launches:
        return "unknown"
    return shlex.join(run.launches[0].command)


def describe_script(run: Run) -> str:
    """Return the recorded script with its arguments, and without its launcher."""
    if not run.launches:
        return ""
    return short_command(run.launches[0].command, _MAX_SCRIPT_LENGTH)


def describe_start(run: Run) -> str:
    """Return when the run's first rank started, in UTC."""
    process = next(iter(run.ranks.values())).process
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(process.get("started", 0)))


def describe_attempt(run: Run) -> str:
    """Return which attempt this is, such as `1 of 0, 1, 2`."""
    return f"{run.attempt} of {', '.join(map(str, run.attempts))}"


def describe_versions(rank: Rank) -> str:
    """Return the versions of the libraries with which a rank ran."""
    return ", ".join(f"{name} {version}" for name, version in rank.versions.items())


def describe_model_size(model: ModelSummary) -> str:
    """Return a model's size, such as `193 parameters in 4 tensors, sharded`."""
    size = f"{counted(model.parameters, 'parameter')} in {counted(model.tensors, 'tensor')}"
    return f"{size}, sharded" if model.is_sharded else size


def describe_exception(rank: Rank, exception: Event) -> str:
    """Return which rank raised which exception in which step, without its message."""
    return f"Rank {rank.number} raised {exception.subject} in step {exception.step}"


def describe_steps_without_detail(ranks: Iterable[Rank]) -> str:
    """Return the steps whose single tensors were dropped for --max-size, or nothing if none."""
    steps: set[int] = set()
    for rank in ranks:
        steps.update(steps_without_detail(rank))
    return span_of(steps, "step", MAX_RANGES) if steps else ""


def has_trained(run: Run) -> bool:
    """Return whether the run has at least one step or one backward pass."""
    return bool(run.step_count) or any(rank.of_kind(Kind.BACKWARD) for rank in run.ranks.values())


def run_facts(run: Run) -> list[tuple[str, str]]:
    """Return the run's command, start, attempt and library versions, each with its label."""
    facts = [
        ("Command", truncated(describe_command(run), _MAX_COMMAND_LENGTH)),
        ("Started", describe_start(run)),
    ]
    if len(run.attempts) > 1:
        facts.append(("Attempt", describe_attempt(run)))
    versions = _table_by_ranks(run, ("versions",), lambda rank: [(describe_versions(rank),)])
    for ranks, libraries in versions.rows:
        label = "Versions" if len(versions.rows) == 1 else f"Versions, {ranks}"
        facts.append((label, libraries))
    return facts


def layout_tables(run: Run) -> list[ReportTable]:
    """Return the tables of hosts, models, replicas and process groups that have any rows."""
    tables = [
        _table_by_ranks(run, ("Host",), lambda rank: [(rank.process.get("host", "unknown"),)]),
        _table_by_ranks(run, ("Model", "Size"), _model_rows),
        bounded_table(("Replicas", "Of model", "Known as"), _replica_rows(run)),
        bounded_table(("Ranks", "Process group", "Backend"), _process_group_rows(run)),
    ]
    return [table for table in tables if table.rows]


def last_positions_table(run: Run) -> ReportTable:
    """Return a table of where the ranks stopped, or where they are if the run is still going."""

    def rows_of(rank: Rank) -> list[TableRow]:
        return [(str(rank.step_count), describe_last_position(run, rank), last_line(run, rank))]

    return _table_by_ranks(run, ("Step", "Last seen", "Line"), rows_of)


def describe_last_position(run: Run, rank: Rank) -> str:
    """Return what a rank did last, such as `inside all_reduce, stalled`."""
    if rank.ended_well:
        return "ended normally"
    event, is_inside, stall = last_position(rank)
    if event is None:
        return "before its first event"
    if event.kind == Kind.EXCEPTION:
        verb = "raised" if run.first_exception == (rank, event) else "later raised"
        return f"{verb} {event.subject}"
    position = f"inside {event.name}" if is_inside else f"after {event.name}"
    return f"{position}, stalled" if stall else position


def last_line(run: Run, rank: Rank) -> str:
    """Return the `file:line` at which a rank was last seen, or nothing if it ended normally."""
    if rank.ended_well:
        return ""
    line = last_position(rank).line
    return format_location(run, line) if line else ""


def _table_by_ranks(
    run: Run, columns: TableRow, rows_of: Callable[[Rank], list[TableRow]]
) -> ReportTable:
    """Return a table of each distinct row, with the ranks that have it in a first column."""
    ranks_by_row: dict[TableRow, list[int]] = defaultdict(list)
    for rank in run.ranks.values():
        for row in rows_of(rank):
            ranks_by_row[row].append(rank.number)
    rows = [(ranks_label(ranks), *row) for row, ranks in ranks_by_row.items()]
    return bounded_table(("Ranks", *columns), rows)


def _model_rows(rank: Rank) -> list[TableRow]:
    rows: list[TableRow] = []
    for model in model_summaries(rank):
        rows.append((model_titles(rank).get(model.name, model.name), describe_model_size(model)))
    return rows


def _replica_rows(run: Run) -> list[TableRow]:
    rows: list[TableRow] = []
    for replicas in sync_points(run):
        known_as = "inferred" if replicas.inferred else "declared"
        rows.append((ranks_label(replicas.ranks), replicas.model, known_as))
    return rows


def _process_group_rows(run: Run) -> list[TableRow]:
    groups = {}  # by name and lowest rank, since disjoint groups may have the same name
    for rank in run.ranks.values():
        for name in rank.file.named_notes(Note.GROUP):
            group = rank.file.note(Note.GROUP + name)
            groups[name, min(group["ranks"], default=0)] = group
    rows: list[TableRow] = []
    for (name, _), group in groups.items():
        rows.append((ranks_label(group["ranks"]), name, group["backend"]))
    return rows
