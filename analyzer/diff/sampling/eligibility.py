"""When a few ranks of two large runs can stand for all: if they are compared call by call."""

from ranktrace._analyzer.diff.layouts.step_view import scope_of
from ranktrace._analyzer.diff.resume.resume_point import find_resume_point
from ranktrace._analyzer.diff.runs.choose_tolerance import ToleranceOptions
from ranktrace._analyzer.diff.sampling.partial_runs import is_large, partial_run
from ranktrace._analyzer.diff.sampling.two_runs import Pairs, sample_pairs
from ranktrace._analyzer.diff.setup.differences import (
    setup_differences,
    why_layouts_differ,
    why_platforms_round_differently,
)
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.wrapper_names import are_named_differently
from ranktrace._analyzer.workers.executor import Executor


def pairs_to_read(
    ours: Run, theirs: Run, strictness: ToleranceOptions, executor: Executor
) -> Pairs | None:
    """None where tensors are compared by name, which takes the shards and batches of all ranks."""
    common = sorted(ours.ranks.keys() & theirs.ranks.keys())
    if (
        strictness.rtol
        or strictness.noise
        or len(common) < 2
        or not (is_large(ours) or is_large(theirs))
    ):
        return None
    lowest = common[:1]
    if not _are_alike((partial_run(ours, lowest), partial_run(theirs, lowest)), strictness):
        return None
    pairs = sample_pairs(ours, theirs, executor)
    # Whether one run resumes the other is told from whole weights.
    is_sharded = any(scope_of(run, None).view(0).weights_before.incomplete for run in pairs.read)
    can_tell = pairs.begin_alike or not is_sharded
    return pairs if can_tell and _are_alike(pairs.read, strictness) else None


def _are_alike(runs: tuple[Run, Run], strictness: ToleranceOptions) -> bool:
    a, b = (scope_of(run, None) for run in runs)
    if are_named_differently(a.ranks[0], b.ranks[0]):
        return False
    if why_layouts_differ(a, b) or find_resume_point(a, b) or find_resume_point(b, a):
        return False
    is_exact = strictness.exact or strictness.rtol == 0
    return is_exact or not why_platforms_round_differently(setup_differences(runs, (a, b)))
