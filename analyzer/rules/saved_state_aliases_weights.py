from collections.abc import Iterator

from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..effects import effects
from ..finding import Category, Fault, Severity, site
from ..restores import loads
from ..rule import rule
from ..run import Run
from ..words import counted


@rule(
    "saved-state-aliases-weights",
    Category.CHECKPOINT,
    Severity.ERROR,
    needs=[needs.load, needs.optimizer],
)
def check(run: Run) -> Iterator[Fault]:
    """A state that was put aside earlier is loaded, but it has followed the live weights since.

    **Why it matters.** `state_dict()` returns references. The "best" weights are the last ones,
    and loading them changes nothing.

    ```python
    best = model.state_dict()
    ```

    **Fix.** Keep a copy: `copy.deepcopy(model.state_dict())`.

    **Not reported.** A deep copy, a load into another model, and a state that is taken, filled and
    loaded with no update between, as distributed checkpoints do.
    """
    for rank in run.ranks.values():
        for load in loads(rank, "module"):
            takes = [
                each
                for each in rank.of_kind(Kind.TAKE_STATE)
                if each.seq < load.seq and each.subject == load.subject
            ]
            taken = load.link or next(reversed(takes), None)
            loaded = len(load.column(Role.LOADED, "hash"))
            if taken is None or not loaded or load.details["aliased"] < loaded:
                continue
            since = [e for e in effects(rank) if taken.seq < e.update.call.seq < load.seq]
            if moved := [
                e for e in since if any(owner == load.subject for owner, _ in e.pushed - e.unmoved)
            ]:
                yield Fault(
                    step=load.step,
                    ranks=[rank.number],
                    message=f"The state that was taken in step {taken.step} shares its memory "
                    "with the live weights, so this load changes nothing.",
                    sites=site(taken, "is no copy") + site(load),
                    consequence=f"As a result the model keeps the {counted(len(moved), 'update')} "
                    "that the load should undo.",
                    remedy="Keep a copy: copy.deepcopy(model.state_dict()).",
                )
                break
