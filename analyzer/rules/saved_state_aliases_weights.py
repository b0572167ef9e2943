"""Finds a `state_dict()` that is kept without a copy, and used after the weights have moved on."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.checkpoints import LiveStateUse, live_state_uses
from ranktrace._analyzer.words import counted


@rule(
    "saved-state-aliases-weights",
    Category.CHECKPOINT,
    Severity.ERROR,
    needs=[needs.optimizer],
    silence_needs=[needs.update_values],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A state that was put aside earlier is loaded or saved, but has followed the live weights.

    **Why it matters.** `state_dict()` returns references. The "best" weights are the last ones,
    and loading them changes nothing.

    ```python
    best = model.state_dict()
    ```

    **Fix.** Keep a copy: `copy.deepcopy(model.state_dict())`.

    **Not reported.** A deep copy, a load into another model, and a state that is taken, filled and
    loaded with no update between, as distributed checkpoints do. A program may save one live state
    again and again, so a save is a warning, and only if it is the only one of a state that was
    taken during training.
    """
    for live_state in live_state_uses(rank):
        if effects := live_state.updates_between(rank):
            yield _fault(rank, live_state, counted(len(effects), "update"))
            return


def _fault(rank: Rank, live_state: LiveStateUse, updates: str) -> Fault:
    if live_state.is_load:
        result = "load changes nothing"
        consequence = f"As a result the model keeps the {updates} that the load should undo."
    else:
        result = "saves the latest ones"
        consequence = f"As a result the file includes {updates} that came later."
    return Fault(
        step=live_state.use.step,
        ranks=[rank.number],
        message=f"The state that was taken in step {live_state.taken.step} shares its memory "
        f"with the live weights, so this {result}.",
        sites=site(live_state.taken, "is no copy") + site(live_state.use),
        consequence=consequence,
        remedy="Keep a copy: copy.deepcopy(model.state_dict()).",
        severity=None if live_state.is_load else Severity.WARNING,
    )
