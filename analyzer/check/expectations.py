"""Rules that hold a run to what the user has said of it in the settings."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.config import matches_any
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import Need, Rule, rule
from ranktrace._analyzer.trace.events import Event, names_of
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.steps import StepEnding
from ranktrace._analyzer.training.update_effects import update_effects
from ranktrace._analyzer.words import counted, some_of, span_of_ranks
from ranktrace._tracer.format.reading.reader import TensorKey
from ranktrace._tracer.format.vocabulary import Kind, Role


class Expectations(NamedTuple):
    frozen: Sequence[str] = ()
    replicated: Sequence[str] = ()
    micro_batches: int | None = None


NAMES = ("expected-frozen", "expected-replicated", "expected-micro-batches")


def rules_for(expected: Expectations) -> list[Rule]:
    frozen, replicated, count = expected
    definitions = [
        (frozen, Category.UPDATE, [_parameters_fitting(frozen)], partial(_frozen, frozen)),
        (
            replicated,
            Category.REPLICA,
            [needs.two_ranks, _parameters_fitting(replicated)],
            partial(_replicated, replicated),
        ),
        (count, Category.UPDATE, [needs.backward], partial(_micro_batches, count or 0)),
    ]
    return [
        rule(name, category, Severity.ERROR, needs=evidence)(check)
        for name, (is_stated, category, evidence, check) in zip(NAMES, definitions, strict=True)
        if is_stated
    ]


def _parameters_fitting(patterns: Sequence[str]) -> Need:
    def lack(run: Run) -> str | None:
        """A misspelt pattern must not pass for a check that held."""
        events = (e for rank in run.ranks.values() for step in rank.steps[:4] for e in step.events)
        names = {name for event in events for _, name in event.hashes(Role.WEIGHT)}
        idle = [each for each in patterns if not any(matches_any(name, [each]) for name in names)]
        return f"no parameter's name fits '{idle[0]}'" if idle else None

    return lack


def _weights(rank: Rank, patterns: Sequence[str]) -> Iterator[tuple[Event, dict[TensorKey, int]]]:
    """At the start of training, and then after each update or else at each step's start."""
    updates = {effect.update.outermost_step for effect in update_effects(rank)}
    for step in rank.steps:
        first = step.training_forwards[:1]
        for event in first + [each for each in step.events if each in updates]:
            hashes = event.hashes(Role.UPDATED_WEIGHT if event in updates else Role.WEIGHT)
            yield (
                event,
                {
                    (rank.shared_name(o), n): h
                    for (o, n), h in hashes.items()
                    if matches_any(n, patterns)
                },
            )


def _frozen(patterns: Sequence[str], run: Run) -> Iterator[Fault]:
    for rank in run.ranks.values():
        initial: dict[TensorKey, int] = {}
        for event, hashes in _weights(rank, patterns):
            if names := names_of(k for k, h in hashes.items() if initial.setdefault(k, h) != h):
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


def _replicated(patterns: Sequence[str], run: Run) -> Iterator[Fault]:
    for by_rank in zip(*(_weights(rank, patterns) for rank in run.ranks.values()), strict=False):
        event, ours = by_rank[0]
        differing = {
            number: [key for key in ours if theirs.get(key, ours[key]) != ours[key]]
            for number, (other, theirs) in zip(run.ranks, by_rank, strict=True)
            if (other.step, other.kind) == (event.step, event.kind)
        }
        if names := names_of(key for keys in differing.values() for key in keys):
            others = span_of_ranks(number for number, keys in differing.items() if keys)
            yield Fault(
                step=event.step,
                ranks=list(run.ranks),
                tensors=names,
                message=f"{some_of(names)} should be the same on all ranks, but rank "
                f"{min(run.ranks)} differs from {others}.",
                sites=site(event),
                remedy="Start them equal, and average their gradients over all ranks.",
            )
            return


def _micro_batches(expected: int, run: Run) -> Iterator[Fault]:
    for rank in run.ranks.values():
        for step in rank.steps[:-1]:
            count = len(step.of_kind(Kind.BACKWARD))
            nearby = step.of_kind(Kind.BATCH) + rank.steps[step.number + 1].of_kind(Kind.BATCH)[:1]
            is_last = step.number == rank.step_count - 1 or any(not e.succeeded for e in nearby)
            # The last step of an epoch may be short.
            if count > expected or (
                count < expected and not (is_last and step.ending == StepEnding.UPDATE)
            ):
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
