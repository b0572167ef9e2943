"""Finds a target, reference or averaged model whose weights are the trained model's own memory."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, site_of_first
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.copy_uses import CopyUse, copy_calls, declaration_of, title_of
from ranktrace._analyzer.training.model_copies import ModelCopy, model_copies
from ranktrace._tracer.format.vocabulary import Kind, Role

# An average is updated in every step, or nearly, so a few steps show it.
_STEPS_SEARCHED = 4


@rule(
    "copy-aliases-source",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer, needs.forward],
    silence_needs=[needs.watched_models, needs.update_values, needs.steps(3)],
    explains=["copy-does-not-follow"],
    also_reads=[Probe.MODULES, Probe.UNTRAINED],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """A model that is treated as a copy shares its weights' memory with the one that is trained.

    **Why it matters.** It is the trained model at every moment. A target network does not hold
    still, the divergence from a reference is zero, and an average averages nothing, while updating
    it writes into the trained weights.

    ```python
    target.load_state_dict(model.state_dict(), assign=True)
    ```

    **Fix.** Give it memory of its own, with `copy.deepcopy(model)` or `copy_`.

    **Not reported.** A view of the weights that only acts or generates, and models that share a
    part, such as an encoder. One that is only evaluated is `info`.
    """
    if not any(look.details["shared"] for look in rank.of_kind(Kind.UNTRAINED)):
        return
    faults = [fault for copy in model_copies(rank) if (fault := _judge(rank, copy))]
    if faults:
        yield min(faults, key=lambda fault: fault.severity == Severity.INFO)


def _judge(rank: Rank, copy: ModelCopy) -> Fault | None:
    looks = [look for look in rank.of_kind(Kind.UNTRAINED) if look.subject == copy.copy.model.label]
    names = copy.copy.tensors.keys()
    aliases: list[str] = []
    since = 0
    for look in reversed(looks):
        for name, source, _ in look.details["shared"]:
            if name in names and source == copy.source.model.label:
                aliases.append(name)
                since = look.step
    if len(aliases) < sum(pair.source.is_trained for pair in copy.pairs) or not aliases:
        return None

    use, calls = copy_calls(rank, copy)
    is_written = any(set(look.details["written"]).issuperset(aliases) for look in looks)
    severity = None
    if use is CopyUse.TARGET:
        consequence = "As a result its targets move with every update."
    elif use is CopyUse.REFERENCE:
        consequence = "As a result the model is compared with itself."
    elif is_written or _changes_between_updates(rank, copy, since):
        consequence = "As a result, what is written to it goes into the trained weights."
    elif use in (CopyUse.EVALUATED_BESIDE, CopyUse.EVALUATED_INSTEAD):
        consequence = "If it is meant to be an average or a snapshot, it is neither."
        severity = Severity.INFO
    else:
        return None
    return Fault(
        step=min(since, copy.copy.model.first_step),
        ranks=[rank.number],
        tensors=aliases,
        message=f"{title_of(rank, copy.copy)} has the very memory of the weights of "
        f"{title_of(rank, copy.source)}, and no copy of them.",
        sites=[
            *site(_last_load(rank, copy, since), "loads them"),
            *site(declaration_of(rank, copy.copy), "makes it"),
            *site_of_first(calls, "uses it"),
        ],
        consequence=consequence,
        remedy="Give it tensors of its own, with copy.deepcopy(model) or copy_.",
        severity=severity,
    )


def _changes_between_updates(rank: Rank, copy: ModelCopy, since: int) -> bool:
    """Return whether every trained weight is rewritten after an update, which clipping is not."""
    for step in rank.steps[since : since + _STEPS_SEARCHED]:
        if not step.updates:
            continue
        updated = step.updates[-1].outermost_step.hashes(Role.UPDATED_WEIGHT)
        for forward in rank.steps[step.number + 1].training_forwards:
            found = forward.hashes(Role.WEIGHT)
            keys = [key for key in found if key in updated and key[0] == copy.source.model.label]
            if keys and all(found[key] != updated[key] for key in keys):
                return True
    return False


def _last_load(rank: Rank, copy: ModelCopy, until: int) -> Event | None:
    """Return the load that can have made the alias. A model has no label until it is called."""
    labels = ("", copy.copy.model.label)
    loads = state_loads(rank, "module")
    earlier = [load for load in loads if load.step <= until and load.subject in labels]
    return earlier[-1] if earlier else None
