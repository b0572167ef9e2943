"""Chooses the step whose replay shows what the job saves or exports."""

from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._tracer.format.vocabulary import Kind

_WRITES = (Kind.SAVE_FILE, Kind.SAVE_TENSORS)


def step_of_save(run: Run) -> int | None:
    """Return the last step that saves or exports a trained model, which may be the run's tail.

    None if the run has no sign of either. Step 0 does not count, since nothing is trained by then.
    """
    tail = run.step_count
    if tail == 0:
        return None
    has_tail = run.status == RunStatus.COMPLETE
    # A model that is first called after the last update may be a conversion of the trained one.
    if has_tail and tail in _steps_with(run, *_WRITES, Kind.TAKE_STATE, Kind.MODEL):
        return tail
    # Some writers leave no event but their call of `state_dict()`.
    for kinds in (_WRITES, (Kind.TAKE_STATE,)):
        steps = [step for step in _steps_with(run, *kinds) if 0 < step < tail]
        if steps:
            return max(steps)
    # An adapter that is merged in place shows only as a further call of the same model.
    if has_tail and tail in _steps_with(run, Kind.FORWARD):
        return tail
    return None


def _steps_with(run: Run, *kinds: Kind) -> set[int]:
    steps: set[int] = set()
    for rank in run.ranks.values():
        for kind in kinds:
            steps.update(event.step for event in rank.of_kind(kind))
    return steps
