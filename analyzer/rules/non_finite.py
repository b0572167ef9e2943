import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, Site, site
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.events import Event, keys_of, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.trace.updates import Update
from ranktrace._analyzer.training.loss_scaling import unscaled_loss
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.vocabulary import Kind, Role


class _Birth(NamedTuple):
    phase: int  # in the order of a step, so that the earliest among the ranks is the cause
    what: str
    sites: list[Site]
    tensors: list[str]


@rule(
    "non-finite",
    Category.NUMERICS,
    Severity.ERROR,
    needs=[needs.backward],
    silence_needs=[needs.loss_values],
    explained_by=["gradients-still-scaled"],
)
def check(run: Run) -> Iterator[Fault]:
    """The loss, an applied gradient or a weight is NaN or infinite for the first time.

    The finding says in which phase the value was born and on which rank: the data, the forward
    pass, the loss, the backward pass, the reduction, or the update.

    **Why it matters.** One such update ruins the weights for good. Under a loss scaler, a NaN loss
    skips every step without an error.

    **Fix.** `trace replay --step N` runs that step again, and names the op, the module and the line
    at which the value is born.

    **Not reported.** An overflow of a finite loss that the scaler skips, masks of `-inf`, and NaN
    in raw targets. A loss that is NaN now and then and never reaches the weights is a warning,
    and `info` where the program itself keeps its gradients from the update.
    """
    spoilt = sorted({number for rank in run.ranks.values() for number in _spoilt_steps(rank)})
    is_rare = 2 * len(spoilt) < run.step_count
    unguarded = next(
        ([n] for n in spoilt if not (is_rare and all(_is_guarded(s) for _, s in _steps(run, n)))),
        [],
    )
    for number in (unguarded or spoilt)[:1]:
        steps = {rank.number: step for rank, step in _steps(run, number)}
        births = {n: birth for n, step in steps.items() if (birth := _birth(step))}
        first = min(births.values(), key=lambda birth: birth.phase)
        origin = [n for n, birth in births.items() if birth.phase == first.phase]
        rank = run.ranks[origin[0]]
        later = rank.updates[bisect_left(rank.updates, number, key=lambda update: update.step) :]
        ruined = next((u for u in later if _ruins(rank.steps[u.step], u)), None)
        recovers = not ruined and any(not u.skipped and u.step > number for u in later)
        skipped = 0 if ruined else sum(s.ending == StepEnding.SKIPPED for s in rank.steps[number:])
        yield Fault(
            step=number,
            ranks=list(births),
            blame=origin if len(origin) < len(steps) else [],
            tensors=first.tensors,
            message=f"{first.what}.",
            sites=first.sites,
            consequence=f"As a result the weights are not finite from step {ruined.step} on."
            if ruined
            else f"From here on {counted(skipped, 'step')} made no update."
            if skipped
            else "",
            remedy=f"Find the op, module and line that make it with trace replay --step {number}.",
            severity=(Severity.WARNING if recovers else None) if unguarded else Severity.INFO,
        )


def _steps(run: Run, number: int) -> list[tuple[Rank, Step]]:
    return [(rank, rank.steps[number]) for rank in run.ranks.values() if number <= rank.step_count]


def _is_guarded(step: Step) -> bool:
    """Whether the program, and not a scaler, dropped or repaired non-finite gradients."""
    return (
        step.ending != StepEnding.BY_HAND
        and any(backward.nonfinite(Role.GRADIENT) for backward in step.of_kind(Kind.BACKWARD))
        and not any(update.uses_grad_scaler or _ruins(step, update) for update in step.updates)
    )


@rank_summary
def _spoilt_steps(rank: Rank) -> list[int]:
    return [step.number for step in rank.steps if _is_spoilt(rank, step)]


def _is_spoilt(rank: Rank, step: Step) -> bool:
    losses = (
        unscaled_loss(step, backward)
        for backward in step.of_kind(Kind.BACKWARD)
        if not _is_trial(backward)
    )
    if any(loss is not None and not math.isfinite(loss) for loss in losses):
        return True
    if step.ending == StepEnding.BY_HAND and not step.updates:
        broken = {k for each in step.of_kind(Kind.BACKWARD) for k in each.nonfinite(Role.GRADIENT)}
        later = rank.steps[step.number + 1].events if broken else []
        return any(broken.intersection(event.nonfinite(Role.WEIGHT)) for event in later)
    return any(_ruins(step, update) for update in step.updates)


def _is_trial(backward: Event) -> bool:
    """A line search may step too far, and then steps back."""
    update = backward.inside(Kind.OPTIMIZER_STEP)
    return update is not None and next(update.descendants(Kind.BACKWARD)) is not backward


def _ruins(step: Step, update: Update) -> bool:
    """A parameter may hold -inf on purpose, and a fused optimizer skips an overflow by itself."""
    broken = update.outermost_step.nonfinite(Role.UPDATED_WEIGHT)
    if broken and keys_of(update.applied, "nonfinite"):
        return True
    before = (event.digests(Role.WEIGHT) for event in (step.events if broken else ()))
    finite = (keys_of(each, "keys") - keys_of(each, "nonfinite") for each in before)
    return any(not keys.isdisjoint(broken) for keys in finite)


def _birth(step: Step) -> _Birth | None:
    backwards = step.of_kind(Kind.BACKWARD)
    for backward in backwards:
        loss = unscaled_loss(step, backward)
        if loss is not None and not math.isfinite(loss):
            return _in_forward(step, backward, loss)
    for backward in backwards:
        role = Role.LOCAL_GRADIENT if backward.readings_of(Role.LOCAL_GRADIENT) else Role.GRADIENT
        if names := names_of(backward.nonfinite(role)):
            return _Birth(
                3,
                f"The loss is finite, but this backward makes the gradient of {some_of(names)} "
                "non-finite",
                site(backward),
                names,
            )
        if names := names_of(backward.nonfinite(Role.GRADIENT)):
            reduction = next(
                (c for c in backward.descendants(Kind.COLLECTIVE) if c.subject.endswith("reduce")),
                None,
            )
            return _Birth(
                4,
                "Every rank's own gradient is finite, but the reduction makes that of "
                f"{some_of(names)} non-finite",
                site(reduction) + site(backward),
                names,
            )
    for update in step.updates:
        if names := names_of(key for key, count in update.gradients("nonfinite").items() if count):
            last = step.last_before(
                update.inner_steps[0], Kind.CLIP, Kind.COLLECTIVE, Kind.BACKWARD
            )
            return _Birth(
                5,
                f"The gradient of {some_of(names)} becomes non-finite between backward and the "
                "update",
                site(last) + site(update.call),
                names,
            )
        if _ruins(step, update):
            names = names_of(key for key, count in update.weights("nonfinite").items() if count)
            return _Birth(
                6,
                f"The gradients are finite, but this update makes {some_of(names)} non-finite",
                site(update.call),
                names,
            )
    return None


def _in_forward(step: Step, backward: Event, loss: float) -> _Birth:
    previous = step.last_before(backward, Kind.BACKWARD)
    forwards = [
        f
        for f in step.of_kind(Kind.FORWARD)
        if (previous.seq if previous else -1) < f.seq < backward.seq
    ]
    culprit = next((forward for forward in forwards if forward.nonfinite(Role.OUTPUT)), None)
    models = [each for forward in forwards if forward.subject for each in site(forward)]
    if culprit is None or not (culprit.subject or culprit.nonfinite(Role.INPUT)):
        return _Birth(
            2,
            f"The model's output is finite, but the loss is {loss}",
            site(culprit) + models[-1:] + site(backward),
            [],
        )
    if culprit.nonfinite(Role.INPUT):
        return _Birth(
            0,
            f"The loss is {loss}, and an input of this call is already non-finite",
            site(culprit) + site(backward),
            [],
        )
    return _Birth(
        1,
        f"The loss is {loss}: this forward pass makes a non-finite output from finite inputs",
        site(culprit) + site(backward),
        [],
    )
