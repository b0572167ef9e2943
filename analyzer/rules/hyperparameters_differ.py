"""Finds the first update in which data-parallel ranks use different hyperparameters."""

from collections.abc import Iterator
from hashlib import blake2b

import numpy as np

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.compare.hyperparameters import (
    BETWEEN_RANKS,
    TRAINING_KEYS,
    hyperparameter_changes,
)
from ranktrace._analyzer.distributed.data_parallel import (
    data_parallel_groups,
    minority_ranks,
    steps_that_differ,
)
from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site, site_of_first
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.vocabulary import Kind


@rule(
    "hyperparameters-differ",
    Category.REPLICA,
    Severity.ERROR,
    needs=[needs.two_ranks, needs.optimizer],
    explained_by=["update-skipped-on-some-ranks", "ddp-wrapper-bypassed", "update-after-no-sync"],
)
def check(run: Run) -> Iterator[Fault]:
    """Ranks that train one model update it with different hyperparameters.

    **Why it matters.** The same averaged gradient then moves each replica, or each shard, by a
    different amount.

    ```python
    scheduler.step(loss.item())  # this rank's loss
    ```

    **Fix.** Step the scheduler on every rank, and give it only values that all ranks share.

    **Not reported.** Different optimizers, pipeline stages, and ranks that have run out of data
    under Join.
    """
    for ranks in data_parallel_groups(run):
        numbers = {rank.number for rank in ranks}
        for all_steps in steps_that_differ(run, _hyperparameter_hashes):
            steps = {number: step for number, step in all_steps.items() if number in numbers}
            if fault := _compare_steps(run, steps):
                yield fault
                break


@cross_rank_summary
def _hyperparameter_hashes(rank: Rank) -> np.ndarray:
    """Return a hash for each step, so that only steps that differ between ranks must be read."""
    hashes = []
    for step in rank.steps:
        text = ascii([_settings_of(update) for update in step.updates])
        hashes.append(blake2b(text.encode(), digest_size=8).digest())
    return np.array(hashes, "S8")


def _settings_of(update: Update) -> list[list[object]]:
    return [list(map(group.get, TRAINING_KEYS)) for group in update.hyperparameters]


def _compare_steps(run: Run, steps: dict[int, Step]) -> Fault | None:
    """Compare the n-th update of each rank's step, if all have equally many."""
    updates_of_each_rank = []
    for step in steps.values():
        updates_of_each_rank.append([update for update in step.updates if not update.skipped])
    if len({len(updates) for updates in updates_of_each_rank}) != 1:
        return None
    for updates in zip(*updates_of_each_rank, strict=True):
        if fault := _compare_updates(run, steps, dict(zip(steps, updates, strict=True))):
            return fault
    return None


def _compare_updates(run: Run, steps: dict[int, Step], updates: dict[int, Update]) -> Fault | None:
    (first_rank, first), *others = updates.items()
    for rank, update in others:
        changes = hyperparameter_changes(
            first.hyperparameters, update.hyperparameters, BETWEEN_RANKS
        )
        # Updates of other parameters are those of another optimizer or pipeline stage.
        if not changes or first.weights("hash").keys() != update.weights("hash").keys():
            continue
        change = changes[0]
        settings_by_rank = {number: repr(each.hyperparameters) for number, each in updates.items()}
        return Fault(
            step=update.step,
            ranks=list(updates),
            blame=minority_ranks(settings_by_rank),
            message=f"The update uses {change.name} = {change.old} on rank {first_rank} and "
            f"{change.new} on rank {rank}.",
            sites=_scheduler_sites(run, steps, updates) + site(update.call),
            remedy="Set it in the same way on every rank, from values that all ranks share.",
        )
    return None


def _scheduler_sites(run: Run, steps: dict[int, Step], updates: dict[int, Update]) -> list[Site]:
    """Return a scheduler's last step, and its construction in case a framework hides that line."""
    for number, update in updates.items():
        advance = steps[number].last_before(update.call, Kind.SCHEDULER_STEP)
        if advance:
            schedulers = run.ranks[number].of_kind(Kind.SCHEDULER)
            constructions = [event for event in schedulers if event.subject == advance.subject]
            return site(advance, "set them apart") + site_of_first(constructions, "the scheduler")
    return []
