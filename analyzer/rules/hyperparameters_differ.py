from collections import Counter
from collections.abc import Iterator, Sequence

from tracer.format.vocabulary import Kind

from .. import needs
from ..finding import Category, Fault, Severity, site
from ..hyperparameters import changes
from ..partners import data_parallel_groups
from ..rank import Rank
from ..rule import rule
from ..run import Run, Status
from ..steps import Step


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
        if len({rank.step_count for rank in ranks}) > 1 and run.status == Status.COMPLETE:
            continue  # Join
        for steps in zip(*(rank.steps for rank in ranks), strict=False):
            if fault := _compare(ranks, steps):
                yield fault
                break


def _compare(ranks: list[Rank], steps: Sequence[Step]) -> Fault | None:
    updates = [[update for update in step.updates if not update.skipped] for step in steps]
    for together in zip(*updates, strict=False) if len(set(map(len, updates))) == 1 else ():
        first = together[0]
        for rank, step, update in zip(ranks, steps, together, strict=True):
            differing = [
                each
                for each in changes(first.hyperparameters, update.hyperparameters)
                if _is_setting(each.name)
            ]
            if differing and first.weights("hash").keys() == update.weights("hash").keys():
                name, ours, theirs, _ = differing[0]
                advances = [
                    s.last_before(u.call, Kind.SCHEDULER_STEP)
                    for s, u in ((steps[0], first), (step, update))
                ]
                values = Counter(repr(each.hyperparameters) for each in together)
                common, count = values.most_common(1)[0]
                odd = [
                    r.number
                    for r, u in zip(ranks, together, strict=True)
                    if repr(u.hyperparameters) != common
                ]
                return Fault(
                    step=step.number,
                    ranks=[each.number for each in ranks],
                    blame=odd if 2 * count > len(ranks) else [],
                    message=f"The update uses {name} = {ours} on rank {ranks[0].number} and "
                    f"{theirs} on rank {rank.number}.",
                    sites=site(advances[0] or advances[1], "set them apart") + site(update.call),
                    remedy="Set it in the same way on every rank, from values that all ranks "
                    "share.",
                )
    return None


def _is_setting(name: str) -> bool:
    """Optimizers also keep labels and statistics in their groups."""
    return name.rpartition(".")[2] in ("lr", "betas", "eps", "weight_decay", "momentum", "alpha")
