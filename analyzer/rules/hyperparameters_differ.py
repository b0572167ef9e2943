from collections.abc import Iterator
from hashlib import blake2b
from itertools import islice

import numpy as np

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import rule
from ranktrace._analyzer.compare.hyperparameters import hyperparameter_changes
from ranktrace._analyzer.distributed.data_parallel import (
    data_parallel_groups,
    minority_ranks,
    steps_that_differ,
)
from ranktrace._analyzer.trace.cache import cross_rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import Site, site
from ranktrace._analyzer.trace.steps import Step
from ranktrace._analyzer.trace.updates import Update
from ranktrace._tracer.format.vocabulary import Kind

_SETTINGS = ("lr", "betas", "eps", "weight_decay", "momentum", "alpha")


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
        unlike = steps_that_differ(run, _settings)
        shared = ({n: s for n, s in each.items() if n in numbers} for each in unlike)
        yield from islice((fault for steps in shared for fault in _compare(run, steps)), 1)


@cross_rank_summary
def _settings(rank: Rank) -> np.ndarray:
    """A hash for each step."""
    groups = ([update.hyperparameters for update in step.updates] for step in rank.steps)
    texts = (ascii([[[*map(g.get, _SETTINGS)] for g in u] for u in each]) for each in groups)
    return np.array([blake2b(text.encode(), digest_size=8).digest() for text in texts], "S8")


def _compare(run: Run, steps: dict[int, Step]) -> Iterator[Fault]:
    made = [[update for update in step.updates if not update.skipped] for step in steps.values()]
    for together in zip(*made, strict=True) if len(set(map(len, made))) == 1 else ():
        updates = dict(zip(steps, together, strict=True))
        (first, ours), *others = updates.items()
        for other, theirs in others:
            differing = hyperparameter_changes(ours.hyperparameters, theirs.hyperparameters)
            change = next((each for each in differing if _is_setting(each.name)), None)
            if change and ours.weights("hash").keys() == theirs.weights("hash").keys():
                yield Fault(
                    step=theirs.step,
                    ranks=list(steps),
                    blame=minority_ranks({n: repr(u.hyperparameters) for n, u in updates.items()}),
                    message=f"The update uses {change.name} = {change.old} on rank {first} and "
                    f"{change.new} on rank {other}.",
                    sites=_scheduling(run, steps, updates) + site(theirs.call),
                    remedy="Set it in the same way on every rank, from values that all ranks "
                    "share.",
                )


def _scheduling(run: Run, steps: dict[int, Step], updates: dict[int, Update]) -> list[Site]:
    """A scheduler's last advance, and its construction in case a framework hides that line."""
    for number, step in steps.items():
        if advance := step.last_before(updates[number].call, Kind.SCHEDULER_STEP):
            made = (
                e for e in run.ranks[number].of_kind(Kind.SCHEDULER) if e.subject == advance.subject
            )
            return site(advance, "set them apart") + site(next(made, None), "the scheduler")
    return []


def _is_setting(name: str) -> bool:
    """Optimizers also keep labels and statistics in their groups."""
    return name.rpartition(".")[2] in _SETTINGS
