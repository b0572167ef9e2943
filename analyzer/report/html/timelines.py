"""Chooses the steps whose timelines are embedded in the page, as many as a budget of bytes allows.

For a step that is left out, the page shows a *stand-in*: an embedded step with the same calls.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, groupby

from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.report.html.escaping import script_data
from ranktrace._analyzer.report.html.lanes import LaneBuilder, StringTable, step_pattern
from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.run import Run

_BUDGET_BYTES = 4_000_000
_MAX_STEPS = 400
_MAX_DISTINCT_STEPS = _MAX_STEPS // 4  # those embedded only because their calls are new
_FINDINGS_BEFORE_ENDS = 10  # only so many findings' steps outrank the run's first and last
_MAX_STAND_IN_RUNS = 100_000
_NO_STAND_IN = -1
_MAX_LANES = 8
_MAX_GOOD_RUN_LANES = 2


def timelines(
    run: Run,
    findings: Sequence[Finding],
    key_steps: Iterable[int],
    linked_steps: Iterable[int],
    good: Run | None,
    fault: Event | None,
) -> Json:
    """Return the data of timeline.js.

    `key_steps` are embedded before all others. `linked_steps` are further steps that the page links
    to. `good` is a good run to draw below, and `fault` the op that a replay blames.
    """
    strings = StringTable()
    our_lanes = LaneBuilder(run, findings, strings, _MAX_LANES, fault=fault)
    good_lanes = None
    if good:
        good_lanes = LaneBuilder(good, (), strings, _MAX_GOOD_RUN_LANES, always_groups=True)
    tail = run.step_count
    first_alike = _first_step_with_same_calls(run)

    embedded: dict[int, Json] = {}
    size = 0
    for step in chain(key_steps, _steps_by_priority(tail, findings, first_alike, linked_steps)):
        if size + strings.size > _BUDGET_BYTES or len(embedded) == _MAX_STEPS:
            break
        if step in embedded or not 0 <= step <= tail:
            continue
        timeline = our_lanes.step(step)
        timeline["good"] = good_lanes.step(step)["lanes"] if good_lanes else []
        embedded[step] = timeline
        size += len(script_data(timeline).encode())

    has_all_steps = len(embedded) > tail
    return {
        "tail": tail,
        "steps": embedded,
        "standIns": [] if has_all_steps else _stand_ins(first_alike, embedded),
        "texts": list(strings.numbers),
    }


def _steps_by_priority(
    tail: int, findings: Sequence[Finding], first_alike: list[int], linked_steps: Iterable[int]
) -> Iterator[int]:
    """Yield steps, the most useful first. They may repeat, and may lie outside the run."""
    finding_steps = [finding.step for finding in findings]
    yield from finding_steps[:_FINDINGS_BEFORE_ENDS]
    yield from (tail, tail - 1, 0)
    yield from finding_steps
    for step in finding_steps:
        yield from (step + 1, step - 1)
    yield from list(dict.fromkeys(first_alike))[:_MAX_DISTINCT_STEPS]
    yield from linked_steps
    # Then all others on an ever finer grid, so that any first part covers the run evenly.
    for power in reversed(range(tail.bit_length())):
        yield from range(2**power, tail, 2 ** (power + 1))


def _first_step_with_same_calls(run: Run) -> list[int]:
    """Return, for each step, the first step in which all ranks made the same calls."""
    first_by_pattern: dict[int, int] = {}
    firsts = []
    for step in range(run.step_count + 1):
        pattern = hash(tuple(step_pattern(rank, step) for rank in run.ranks.values()))
        firsts.append(first_by_pattern.setdefault(pattern, step))
    return firsts


def _stand_ins(first_alike: list[int], embedded: Collection[int]) -> list[list[int]]:
    """Return each step's stand-in, run-length encoded as pairs of a stand-in and a count."""
    stand_ins = [first if first in embedded else _NO_STAND_IN for first in first_alike]
    runs = [[stand_in, len(list(repeats))] for stand_in, repeats in groupby(stand_ins)]
    return runs[:_MAX_STAND_IN_RUNS]
