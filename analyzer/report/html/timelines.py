"""Chooses the steps that get a timeline, as many as a budget of bytes allows."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby

from ranktrace._analyzer.check.finding import Finding
from ranktrace._analyzer.report.html.escaping import script_data
from ranktrace._analyzer.report.html.lanes import LaneBuilder, StringTable, calls_of
from ranktrace._analyzer.report.json import Json
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.run import Run

_BUDGET_BYTES = 4_000_000
_MOST_STEPS = 400
_MOST_STRETCHES = 100_000
_MOST_LANES, _MOST_GOOD_LANES = 8, 2


def timelines(
    run: Run,
    findings: Sequence[Finding],
    leading: Iterable[int],
    wanted: Iterable[int],
    good: Run | None,
    fault: Event | None,
) -> Json:
    """The `leading` steps come first, and `wanted` are others that the page leads to."""
    texts = StringTable()
    ours = LaneBuilder(run, findings, texts, _MOST_LANES, fault=fault)
    theirs = good and LaneBuilder(good, (), texts, _MOST_GOOD_LANES, always_groups=True)
    tail = run.step_count
    of_findings = [finding.step for finding in findings]
    ends = [step for step in (tail, tail - 1, 0) if step >= 0]
    nearby = [step + offset for step in of_findings for offset in (1, -1)]
    alike = _first_with_the_same_calls(run)
    unlike = list(dict.fromkeys(alike))[: _MOST_STEPS // 4]
    order = chain(
        leading, of_findings[:10], ends, of_findings, nearby, unlike, wanted, _spread(tail)
    )
    steps: dict[int, Json] = {}
    size = 0
    for step in order:
        if size + texts.size > _BUDGET_BYTES or len(steps) == _MOST_STEPS:
            break
        if step not in steps and 0 <= step <= tail:
            steps[step] = ours.step(step) | {"good": theirs.step(step)["lanes"] if theirs else []}
            size += len(script_data(steps[step]).encode())
    stand_ins = (first if first in steps else -1 for first in alike)
    stretches = [[first, len(list(stretch))] for first, stretch in groupby(stand_ins)]
    return {
        "tail": tail,
        "steps": steps,
        "standIns": stretches[:_MOST_STRETCHES] if len(steps) <= tail else [],
        "texts": list(texts.numbers),
    }


def _first_with_the_same_calls(run: Run) -> list[int]:
    """For each step. Most steps of a long run repeat a few, which can then stand in for them."""
    firsts: dict[int, int] = {}
    return [
        firsts.setdefault(hash(tuple(calls_of(rank, step) for rank in run.ranks.values())), step)
        for step in range(run.step_count + 1)
    ]


def _spread(count: int) -> Iterator[int]:
    """Ever finer, so that any first part covers the run evenly."""
    for power in reversed(range(count.bit_length())):
        yield from range(2**power, count, 2 ** (power + 1))
