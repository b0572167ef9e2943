from collections import Counter
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.checkpoints import next_effect
from ranktrace._analyzer.training.update_effects import update_effects
from ranktrace._analyzer.words import counted
from ranktrace._tracer.format.vocabulary import Kind, Role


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
    for taken, use in _uses_of_live_states(rank):
        first = next_effect(rank, taken)
        if first is None or first.update.call.seq > use.seq:
            continue
        moved = [
            effect
            for effect in update_effects(rank)
            if taken.seq < effect.update.call.seq < use.seq
            and any(
                o == (use.subject or taken.subject)
                for o, _ in effect.with_nonzero_gradient - effect.unmoved
            )
        ]
        if moved:
            is_load, updates = use.kind == Kind.LOAD_STATE, counted(len(moved), "update")
            yield Fault(
                step=use.step,
                ranks=[rank.number],
                message=f"The state that was taken in step {taken.step} shares its memory "
                "with the live weights, so this "
                f"{'load changes nothing' if is_load else 'saves the latest ones'}.",
                sites=site(taken, "is no copy") + site(use),
                consequence=f"As a result the model keeps the {updates} that the load should undo."
                if is_load
                else f"As a result the file includes {updates} that came later.",
                remedy="Keep a copy: copy.deepcopy(model.state_dict()).",
                severity=None if is_load else Severity.WARNING,
            )
            break


def _uses_of_live_states(rank: Rank) -> Iterator[tuple[Event, Event]]:
    """Loads and saves of a model's own tensors, each with the call that took them."""
    saves = Counter(each.link for each in rank.of_kind(Kind.SAVE_FILE))
    latest: dict[str, Event] = {}  # a state that was rebuilt, as by a comprehension, has no link
    for event in rank.events:
        if event.kind == Kind.TAKE_STATE:
            if event not in saves or event.subject not in latest:
                latest[event.subject] = event
        elif event.kind == Kind.LOAD_STATE and event.details.get("aliased"):
            # A model has no name until it is first called.
            taken = event.link or latest.get(event.subject) or latest.get("")
            if taken and 0 < len(event.column(Role.LOADED, "hash")) <= event.details["aliased"]:
                yield taken, event
        elif event.kind == Kind.SAVE_FILE and event.details.get("aliased"):
            taken = event.link
            if taken and taken.step and saves[taken] == 1:
                yield taken, event
