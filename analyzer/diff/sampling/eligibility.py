"""Decides whether a few pairs of ranks can stand for two large runs.

They can if the runs are compared call by call and bit for bit. A comparison by name, as across
layouts, with a tolerance or after a resume, needs the shards and the batches of all ranks.
"""

from ranktrace._analyzer.diff.layouts.step_view import scope_of
from ranktrace._analyzer.diff.resume.resume_point import find_resume_point
from ranktrace._analyzer.diff.runs.choose_tolerance import ToleranceOptions
from ranktrace._analyzer.diff.sampling.partial_runs import is_large, partial_run
from ranktrace._analyzer.diff.sampling.two_runs import PairSample, sample_pairs
from ranktrace._analyzer.diff.setup.differences import (
    setup_differences,
    why_platforms_round_differently,
)
from ranktrace._analyzer.diff.setup.layout import why_layouts_differ
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.wrapper_names import are_named_differently
from ranktrace._analyzer.workers.executor import Executor


def pairs_to_read(
    ours: Run, theirs: Run, options: ToleranceOptions, executor: Executor
) -> PairSample | None:
    """Return the pairs of ranks to compare, or None if all ranks must be read."""
    if options.rtol or options.noise:
        return None
    common = sorted(ours.ranks.keys() & theirs.ranks.keys())
    if len(common) < 2 or not (is_large(ours) or is_large(theirs)):
        return None
    # The lowest rank settles most cases, before any worker is started.
    lowest = (partial_run(ours, common[:1]), partial_run(theirs, common[:1]))
    if not _are_compared_by_call(lowest, options):
        return None

    pairs = sample_pairs(ours, theirs, executor)
    # Runs that begin differently may be a run and its resumption. It takes whole weights to tell.
    if not pairs.begin_alike and any(map(_lacks_shards, pairs.read)):
        return None
    return pairs if _are_compared_by_call(pairs.read, options) else None


def _lacks_shards(run: Run) -> bool:
    return bool(scope_of(run, None).view(0).weights_before.incomplete)


def _are_compared_by_call(runs: tuple[Run, Run], options: ToleranceOptions) -> bool:
    a, b = (scope_of(run, None) for run in runs)
    if are_named_differently(a.ranks[0], b.ranks[0]) or why_layouts_differ(a, b):
        return False
    if find_resume_point(a, b) or find_resume_point(b, a):
        return False
    if options.exact or options.rtol == 0:
        return True
    return not why_platforms_round_differently(setup_differences(runs, (a, b)))
