"""Finds a target, reference or averaged model whose weights are the trained model's own memory."""

from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import Probe, per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site, site_and_caller, site_of_first
from ranktrace._analyzer.training.checkpoints import state_loads
from ranktrace._analyzer.training.copy_uses import (
    CopyUse,
    copy_calls,
    declaration_of,
    title_of,
    update_of,
)
from ranktrace._analyzer.training.model_copies import ModelCopy, model_copies
from ranktrace._analyzer.training.self_updates import SelfUpdate, update_from_itself
from ranktrace._tracer.format.vocabulary import Kind


@rule(
    "copy-aliases-source",
    Category.UPDATE,
    Severity.WARNING,
    needs=[needs.optimizer, needs.forward],
    silence_needs=[needs.watched_models, needs.update_values, needs.steps(3)],
    explains=["copy-does-not-follow"],
    also_reads=[Probe.MODULES, Probe.CHECKPOINTS, Probe.UNTRAINED],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """What the program treats as a copy of a model shares its memory with the trained weights.

    **Why it matters.** It is the trained model at every moment. A target network does not hold
    still, the divergence from a reference is zero, and an average averages nothing, while updating
    it writes into the trained weights.

    ```python
    target.load_state_dict(model.state_dict(), assign=True)
    ```

    **Fix.** Give it memory of its own, with `copy.deepcopy(model)` or `copy_`.

    **Not reported.** A view of the weights that only acts or generates, models that share a
    part, such as an encoder, and an average that is no model or is never called. A view that is
    only evaluated is `info`.
    """
    faults = []
    if any(look.details["shared"] for look in rank.of_kind(Kind.UNTRAINED)):
        faults = [fault for copy in model_copies(rank) if (fault := _judge(rank, copy))]
    if update := update_from_itself(rank):
        faults.append(_report_update(rank, update))
    if faults:
        yield min(faults, key=lambda fault: fault.severity == Severity.INFO)


def _report_update(rank: Rank, update: SelfUpdate) -> Fault:
    return Fault(
        step=update.write.step,
        ranks=[rank.number],
        message=f"The weights of {rank.shared_name(update.model)} are loaded into themselves, "
        "so what should be their copy is their own memory.",
        sites=site_and_caller(update.write) + site(update_of(rank, update.model), "trains them"),
        remedy="Make the copy with clone() or copy.deepcopy(). An assignment, .data, detach(), "
        "state_dict() and copy.copy() all share memory.",
    )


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
    severity = None
    if use is CopyUse.TARGET:
        consequence = "As a result its targets move with every update."
    elif use is CopyUse.REFERENCE:
        consequence = "As a result the model is compared with itself."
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


def _last_load(rank: Rank, copy: ModelCopy, until: int) -> Event | None:
    """Return the load that can have made the alias. A model has no label until it is called."""
    labels = ("", copy.copy.model.label)
    loads = state_loads(rank, "module")
    earlier = [load for load in loads if load.step <= until and load.subject in labels]
    return earlier[-1] if earlier else None
