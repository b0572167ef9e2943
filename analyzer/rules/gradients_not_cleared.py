from collections.abc import Iterator

from tracer.format.reader import Key
from tracer.format.vocabulary import Kind, Role

from .. import needs
from ..effects import effects, names_of
from ..events import Event
from ..finding import Category, Fault, Severity, site
from ..rank import Rank
from ..rule import rule
from ..run import Run
from ..words import some_of


@rule(
    "gradients-not-cleared",
    Category.UPDATE,
    Severity.ERROR,
    needs=[needs.optimizer, needs.backward],
)
def check(run: Run) -> Iterator[Fault]:
    """A backward pass adds to a gradient that an update has already applied.

    **Why it matters.** Every update then applies the sum of all gradients so far. The loss often
    falls at first, and training then becomes unstable.

    ```python
    loss.backward()
    optimizer.step()  # and no zero_grad()
    ```

    **Fix.** Call `optimizer.zero_grad()` once for each update.

    **Not reported.** Gradients that are cleared in any other way, since values decide and not
    calls, and a GAN's spill that is cleared before it is used.
    """
    for rank in run.ranks.values():
        if fault := _first_stale_update(rank):
            yield fault


def _first_stale_update(rank: Rank) -> Fault | None:
    applied: dict[Key, int] = {}  # hashes, of gradients that no backward has seen since
    stale: dict[Key, Event] = {}  # with the backward that added to an applied one
    by_call = {effect.update.call: effect for effect in effects(rank)}
    was_zeroed = False
    for event in sorted(
        rank.of_kind(Kind.BACKWARD) + rank.of_kind(Kind.ZERO_GRAD) + list(by_call),
        key=lambda e: e.last_seq,
    ):
        if event.kind == Kind.ZERO_GRAD:
            was_zeroed = True
        elif effect := by_call.get(event):
            if keys := [key for key in stale if key in effect.pushed]:
                names = names_of(keys)
                return Fault(
                    step=event.step,
                    ranks=[rank.number],
                    tensors=names,
                    message=f"This backward adds to the gradients of {some_of(names)} that the "
                    "last update has already applied.",
                    sites=site(stale[keys[0]]) + site(event, "applies them again"),
                    remedy="Call zero_grad() on their optimizer after each update.",
                )
            applied |= {
                k: h for k, h in effect.update.gradients("hash").items() if k in effect.pushed
            }
            was_zeroed = False
        else:
            carried, hashes = (
                event.nonzero(Role.CARRIED_GRADIENT),
                event.column(Role.CARRIED_GRADIENT, "hash"),
            )
            after = event.column(Role.GRADIENT, "hash") if carried else {}
            # Some optimizers change a gradient as they apply it.
            kept = [
                k for k in applied if k in carried and (hashes[k] == applied[k] or not was_zeroed)
            ]
            stale = {key: first for key, first in stale.items() if key in carried}
            stale |= {key: event for key in kept if after.get(key, hashes[key]) != hashes[key]}
            applied = {key: hashes[key] for key in kept if key not in stale}
    return None
