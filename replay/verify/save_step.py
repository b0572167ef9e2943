"""Chooses the step whose replay shows what the job saves or exports."""

from ranktrace._analyzer.trace.run import Run, RunStatus
from ranktrace._tracer.format.vocabulary import Kind

_WRITES = (Kind.SAVE_FILE, Kind.SAVE_TENSORS)


def steps_of_saves(run: Run) -> list[int]:
    """Return the steps that may save or export a trained model, the most promising first.

    One may be the run's tail. Step 0 does not count, since nothing is trained by then.
    """
    tail = run.step_count
    if tail == 0:
        return []
    # A script may save and then crash, as when it cannot upload what it saved.
    has_tail = run.status == RunStatus.COMPLETE or run.first_exception is not None
    if has_tail and tail in _steps_with(run, *_WRITES):
        return [tail]
    steps = []
    # A model that is first called after the last update may be a conversion of the trained one.
    if has_tail and tail in _steps_with(run, Kind.TAKE_STATE, Kind.MODEL):
        steps.append(tail)
    # Some writers leave no event but their call of `state_dict()`.
    for kinds in (_WRITES, (Kind.TAKE_STATE,)):
        if earlier := [step for step in _steps_with(run, *kinds) if 0 < step < tail]:
            return [*steps, max(earlier)]
    # An adapter that is merged in place shows only as a further call of the same model.
    if run.status == RunStatus.COMPLETE and tail in _steps_with(run, Kind.FORWARD):
        return [tail]
    return steps


def _steps_with(run: Run, *kinds: Kind) -> set[int]:
    steps: set[int] = set()
    for rank in run.ranks.values():
        for kind in kinds:
            steps.update(event.step for event in rank.of_kind(kind))
    return steps
