"""The rules behind the `[expect]` table, in which the user states what must hold for a run.

They exist only when the settings ask for them, so they are not in `analyzer/rules/`.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.config import matches_any
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Need, Rule, rule
from ranktrace._analyzer.trace.events import Event, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.trace.steps import Step, StepEnding
from ranktrace._analyzer.training.update_effects import update_effects
from ranktrace._analyzer.words import counted, some_of, span_of_ranks
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role

_FROZEN = "expected-frozen"
_REPLICATED = "expected-replicated"
_MICRO_BATCHES = "expected-micro-batches"
EXPECTATION_RULES = (_FROZEN, _REPLICATED, _MICRO_BATCHES)

# Parameters are read whenever their model is called, so the first few steps show their names.
_STEPS_SEARCHED_FOR_NAMES = 4


def expectation_rules(
    frozen: Sequence[str], replicated: Sequence[str], micro_batches: int | None
) -> list[Rule]:
    """Return a rule for each expectation that is stated. The lists hold glob patterns of names."""
    rules = []
    if frozen:
        evidence = [_parameters_matching(frozen)]
        define = rule(_FROZEN, Category.UPDATE, Severity.ERROR, needs=evidence)
        rules.append(define(partial(_check_frozen, frozen)))
    if replicated:
        evidence = [needs.two_ranks, _parameters_matching(replicated)]
        define = rule(_REPLICATED, Category.REPLICA, Severity.ERROR, needs=evidence)
        rules.append(define(partial(_check_replicated, replicated)))
    if micro_batches:
        define = rule(_MICRO_BATCHES, Category.UPDATE, Severity.ERROR, needs=[needs.backward])
        rules.append(define(partial(_check_micro_batches, micro_batches)))
    return rules


def _parameters_matching(patterns: Sequence[str]) -> Need:
    """Require a parameter for each pattern, so that a typo does not pass for a check that held."""

    def need(run: Run) -> str | None:
        names = _parameter_names(run)
        for pattern in patterns:
            if not any(matches_any(name, [pattern]) for name in names):
                return f"no parameter's name fits '{pattern}'"
        return None

    return need


def _parameter_names(run: Run) -> set[str]:
    names: set[str] = set()
    for rank in run.ranks.values():
        for step in rank.steps[:_STEPS_SEARCHED_FOR_NAMES]:
            for event in step.events:
                names.update(names_of(event.hashes(Role.WEIGHT)))
    return names


class _WeightHashes(NamedTuple):
    event: Event  # that read them
    hashes: dict[TensorKey, int]  # under the model names that all ranks share


def _weight_history(rank: Rank, patterns: Sequence[str]) -> Iterator[_WeightHashes]:
    """Yield the matching weights at each step's first forward pass, and after each update."""
    updates = {effect.update.outermost_step for effect in update_effects(rank)}
    for step in rank.steps:
        if forwards := step.training_forwards:
            yield _matching_weights(rank, forwards[0], Role.WEIGHT, patterns)
        for event in step.events:
            if event in updates:
                yield _matching_weights(rank, event, Role.UPDATED_WEIGHT, patterns)


def _matching_weights(
    rank: Rank, event: Event, role: Role, patterns: Sequence[str]
) -> _WeightHashes:
    hashes = {}
    for (owner, name), value in event.hashes(role).items():
        if matches_any(name, patterns):
            hashes[rank.shared_name(owner), name] = value
    return _WeightHashes(event, hashes)


def _differing(hashes: dict[TensorKey, int], other: dict[TensorKey, int]) -> list[TensorKey]:
    """Return the weights that both have, with different values."""
    return [key for key, value in hashes.items() if other.get(key, value) != value]


def _check_frozen(patterns: Sequence[str], run: Run) -> Iterator[Fault]:
    for rank in run.ranks.values():
        initial: dict[TensorKey, int] = {}
        for event, hashes in _weight_history(rank, patterns):
            names = names_of(_differing(hashes, initial))
            if names:
                yield Fault(
                    step=event.step,
                    ranks=[rank.number],
                    tensors=names,
                    message=f"{some_of(names)} should be frozen, but changed.",
                    sites=site(event),
                    remedy="Call requires_grad_(False) on them, and leave them out of the "
                    "optimizer.",
                )
                break
            initial.update(hashes)


def _check_replicated(patterns: Sequence[str], run: Run) -> Iterator[Fault]:
    histories = [_weight_history(rank, patterns) for rank in run.ranks.values()]
    for readings in zip(*histories, strict=False):
        first = readings[0]
        differing_keys = []
        differing_ranks = []
        for number, other in zip(run.ranks, readings, strict=True):
            if other.event.step != first.event.step or other.event.kind != first.event.kind:
                continue
            if keys := _differing(first.hashes, other.hashes):
                differing_keys += keys
                differing_ranks.append(number)
        if names := names_of(differing_keys):
            yield Fault(
                step=first.event.step,
                ranks=list(run.ranks),
                tensors=names,
                message=f"{some_of(names)} should be the same on all ranks, but rank "
                f"{min(run.ranks)} differs from {span_of_ranks(differing_ranks)}.",
                sites=site(first.event),
                remedy="Start them equal, and average their gradients over all ranks.",
            )
            return


def _check_micro_batches(expected: int, run: Run) -> Iterator[Fault]:
    for rank in run.ranks.values():
        for step in rank.steps[:-1]:
            count = len(step.of_kind(Kind.BACKWARD))
            if count == expected or (count < expected and _may_be_short(rank, step)):
                continue
            yield Fault(
                step=step.number,
                ranks=[rank.number],
                message=f"A step should have {counted(expected, 'micro-batch')}, and this one "
                f"has {count}.",
                sites=site(step.last),
                remedy=f"Update, and clear the gradients, once for every {expected} backward "
                "passes.",
            )
            break


def _may_be_short(rank: Rank, step: Step) -> bool:
    """Return whether a step is the last update of an epoch or of the run."""
    if step.ending != StepEnding.UPDATE:
        return False
    if step.number == rank.step_count - 1:
        return True
    # A loader runs out in this step, or at the first fetch of the next.
    fetches = step.of_kind(Kind.BATCH) + rank.steps[step.number + 1].of_kind(Kind.BATCH)[:1]
    return any(not fetch.succeeded for fetch in fetches)
