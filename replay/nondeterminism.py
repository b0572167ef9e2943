"""Tells a replay that has only drifted, as a nondeterministic job's does, from one that is wrong.

Kernels that add in no fixed order round differently in each run, and training makes that grow. No
other start can make such a replay exact, so it is not worth starting the job again.
"""

import math
from typing import NamedTuple

from ranktrace._analyzer.compare.tolerance import REPLAY_NOISE_MARGIN
from ranktrace._replay.attempt.runner import ReplayAttempt
from ranktrace._replay.exactness import distance_between
from ranktrace._replay.planning.plan import ReplayPlan
from ranktrace._tracer.format.vocabulary import Kind, Note


class DriftVerdict(NamedTuple):
    """What chance has to do with an attempt that is not exact."""

    is_by_chance: bool  # nondeterminism or randomness accounts for all by which it differs
    noise: float | None  # the distance between two whole replays, if two were made and differ


def allows_nondeterminism(plan: ReplayPlan) -> bool:
    """Whether the job ran on an accelerator without deterministic algorithms, as is the default."""
    for rank in plan.run.ranks.values():
        if not rank.file.named_notes(Note.DEVICE):
            continue
        for settings in rank.of_kind(Kind.SETTINGS):
            if settings.step <= plan.step and not settings.details.get("deterministic"):
                return True
    return False


def has_only_drifted(attempt: ReplayAttempt) -> bool:
    """Whether an attempt differs as any replay of its job must: by rounding that has grown."""
    verification = attempt.verification
    if not verification.begins_with_rounding or math.isinf(verification.drift()):
        return False
    return allows_nondeterminism(attempt.plan)


def step_to_repeat(attempt: ReplayAttempt) -> int:
    """Return how far an attempt that is not exact must be repeated to be judged.

    Its first difference shows whether two replays agree. But if it has drifted further than its
    dtype explains, only two whole replays show how much drift is normal.
    """
    verification = attempt.verification
    assert verification.first is not None
    if verification.begins_with_rounding and verification.drift() >= verification.tolerance():
        return attempt.plan.step
    return verification.first.step


def judge_drift(attempt: ReplayAttempt, repeat: ReplayAttempt | None) -> DriftVerdict:
    """Judge an attempt that is not exact. Pass its repeat only if the two have differed."""
    verification = attempt.verification
    is_allowed = allows_nondeterminism(attempt.plan)
    is_rounding = verification.begins_with_rounding
    if is_allowed and verification.begins_unmeasured:  # no other start could be judged either
        return DriftVerdict(not attempt.plan.options.full, None)
    if repeat is None:
        # A kernel may vary only now and then, or be chosen by timing.
        is_small = is_rounding and verification.drift() < verification.tolerance()
        return DriftVerdict(is_allowed and is_small and not attempt.plan.options.full, None)

    noise = distance_between(repeat.plan, repeat.start, attempt.trace, repeat.trace)
    drift = verification.drift(until_step=repeat.plan.step)
    # Two replays on a GPU differ whatever else is wrong, so there they must differ by enough.
    is_as_far_apart = drift <= REPLAY_NOISE_MARGIN * noise
    if is_rounding:
        is_by_chance = is_as_far_apart or drift < verification.tolerance()
    else:
        is_by_chance = is_as_far_apart or not is_allowed
    is_whole = repeat.plan.step == attempt.plan.step and math.isfinite(noise)
    return DriftVerdict(is_by_chance, noise if is_whole else None)
