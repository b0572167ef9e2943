"""Judges the copies that are modules, on the rank that trains their source."""

from collections.abc import Iterator

from ranktrace._analyzer.check.finding import Fault, Severity
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import Site, site, site_of_first
from ranktrace._analyzer.training.averages import sketch_distance
from ranktrace._analyzer.training.copy_uses import (
    CopyCalls,
    CopyUse,
    began_at_random,
    copy_calls,
    declaration_of,
    is_replaced,
    may_run_other_layers,
    title_of,
    update_of,
    writes_to,
)
from ranktrace._analyzer.training.initial_weights import MIN_UPDATES, updated_hashes
from ranktrace._analyzer.training.model_copies import ModelCopy, model_copies
from ranktrace._analyzer.training.partial_copies import (
    parameters_left_behind,
    statistics_left_behind,
)
from ranktrace._analyzer.training.weight_history import weight_readings
from ranktrace._analyzer.words import counted, some_of
from ranktrace._tracer.format.locations import LibraryLocation
from ranktrace._tracer.format.vocabulary import Kind

# A shorter run is a trial, such as that of `trace verify`, and may well end before a target
# network's first refresh.
MIN_STEPS_UNCHANGED = 16
# An update that works only once, as over a generator that is then spent, shows by this step.
_LAST_STEP_OF_SET_UP = 2
# An average of a model's states lies no further from their start than the furthest of them. This
# factor allows for the error of sketches, and for the states that are not looked at.
_MAX_OVERSHOOT = 3.0
_STATES_LOOKED_AT = 16

_USE_PHRASES = {
    CopyUse.TARGET: "gives targets for",
    CopyUse.ACTOR: "runs in place of",
    CopyUse.EVALUATED_INSTEAD: "is evaluated in place of",
    CopyUse.EVALUATED_BESIDE: "is evaluated beside",
    CopyUse.REFERENCE: "gets the same inputs as",
}


def stale_local_copies(rank: Rank) -> Iterator[Fault]:
    """Yield a fault for each copy that does not follow its source, or only in part."""
    for copy in model_copies(rank):
        used = copy_calls(rank, copy)
        fault = (
            _left_behind_in_part(rank, copy, used)
            or _unchanged(rank, copy, used)
            or _no_average(rank, copy, used)
        )
        if fault:
            yield fault


def _unchanged(rank: Rank, copy: ModelCopy, used: CopyCalls) -> Fault | None:
    last_change = copy.last_change
    if (last_change or 0) > copy.source.model.first_step + _LAST_STEP_OF_SET_UP:
        return None
    if not all(pair.began_equal for pair in copy.pairs if pair.source.is_trained):
        return None
    since = max(copy.source_changes.start, last_change or 0)
    ours, theirs = title_of(rank, copy.copy), title_of(rank, copy.source)

    writes = writes_to(rank, copy.copy, after=since)
    writes = [write for write in writes if write.step < copy.source_changes.stop]
    if len(writes) > 1:
        return Fault(
            step=writes[0].step,
            ranks=[rank.number],
            message=f"{ours} is written again and again with the weights that it has, while those "
            f"of {theirs} change.",
            sites=site(writes[0] if writes[0].kind == Kind.LOAD_STATE else None, "changes nothing")
            + _sites(rank, copy, used),
            remedy="Write it from the weights that are being trained now, adapters included.",
        )

    steps = copy.source_changes.stop - since
    severity = _severity_of_use(rank, copy, used, steps)
    if severity is None or _was_overwritten(rank, copy) or is_replaced(rank, copy, used.calls[-1]):
        return None
    kept = "its first weights" if last_change is None else f"its weights of step {last_change}"
    return Fault(
        step=used.calls[0].step,
        ranks=[rank.number],
        message=f"{ours} {_USE_PHRASES[used.use]} {theirs}, but keeps {kept} while that is trained "
        f"for {counted(steps, 'step')}.",
        sites=_sites(rank, copy, used),
        remedy="If it is meant to follow, update it in place from the trained weights.",
        severity=severity,
    )


def _was_overwritten(rank: Rank, copy: ModelCopy) -> bool:
    """Return whether the copy's last change was a whole refresh, which is meant to be rare."""
    if copy.last_change is None:
        return False
    weights: set[int] = set()
    for step in (copy.last_change - 1, copy.last_change):
        weights.update(updated_hashes(rank, copy.source.model.label, step).values())
    return all(pair.copy.last.hash in weights for pair in copy.pairs if pair.copy.has_changed)


def _severity_of_use(rank: Rank, copy: ModelCopy, used: CopyCalls, steps: int) -> Severity | None:
    """Return how sure it is that a copy which nothing writes should follow. None if it need not."""
    if used.use is CopyUse.UNKNOWN:
        return None
    declaration = declaration_of(rank, copy.copy)
    is_average = declaration is not None and declaration.details["class"] == "AveragedModel"
    if is_average or used.use is CopyUse.EVALUATED_INSTEAD:
        is_sure, min_steps = True, MIN_UPDATES
    elif began_at_random(rank, copy):
        is_sure = used.use in (CopyUse.TARGET, CopyUse.ACTOR) or _is_often_opened(rank, copy, steps)
        # A library's loop does refresh its target network, at whatever interval it was given.
        if any(isinstance(each, LibraryLocation) for each in used.calls[0].stack):
            is_sure = False
        min_steps = MIN_STEPS_UNCHANGED
    elif used.use in (CopyUse.TARGET, CopyUse.ACTOR):
        is_sure, min_steps = False, MIN_STEPS_UNCHANGED
    else:
        return None
    if steps < min_steps or used.calls[-1].step < copy.source_changes.start + min_steps - 1:
        return None
    # A run that was stopped may not have reached the first refresh.
    return Severity.WARNING if is_sure and rank.ended_well else Severity.INFO


def _is_often_opened(rank: Rank, copy: ModelCopy, steps: int) -> bool:
    """Return whether most steps take a copy's `state_dict()`, as an update of it by name does."""
    label, prefix = copy.copy.model.label, copy.copy.prefix
    opened = set()
    for take in rank.of_kind(Kind.TAKE_STATE):
        if take.subject == label and f"{take.details.get('module')}.".startswith(prefix):
            opened.add(take.step)
    saving = {save.step for save in rank.of_kind(Kind.SAVE_TENSORS)}
    return 2 * len(opened - saving) > steps


def _left_behind_in_part(rank: Rank, copy: ModelCopy, used: CopyCalls) -> Fault | None:
    names = parameters_left_behind(copy, used.calls)
    remedy = "Update it from every parameter that is trained."
    if not names and rank.ended_well:  # `update_bn` comes after the training
        names = statistics_left_behind(rank, copy, used.calls)
        remedy = "Copy or average the buffers too, or compute them with swa_utils.update_bn."
    if not names:
        return None
    return Fault(
        step=used.calls[0].step if used.calls else copy.source_changes.start,
        ranks=[rank.number],
        tensors=names,
        message=f"{title_of(rank, copy.copy)} follows {title_of(rank, copy.source)} only in part: "
        f"it keeps the first values of {some_of(names)}, which training changes.",
        sites=_sites(rank, copy, used),
        remedy=remedy,
        severity=Severity.INFO if may_run_other_layers(rank, copy, used.calls) else None,
    )


def _no_average(rank: Rank, copy: ModelCopy, used: CopyCalls) -> Fault | None:
    """Report a copy that moves, but to where no average of its source's weights can lie."""
    pairs = [pair for pair in copy.pairs if pair.source.is_trained]
    if used.use not in (CopyUse.TARGET, CopyUse.REFERENCE) or copy.last_change is None:
        return None
    if not pairs or not all(pair.began_equal for pair in pairs):
        return None
    if copy.last_change > copy.source_changes.stop:
        return None  # it goes on with other sources, as a server does with each round's clients
    start = [pair.source.first for pair in pairs]
    ours = sketch_distance(start, [pair.copy.last for pair in pairs])
    furthest = sketch_distance(start, [pair.source.last for pair in pairs])
    if not ours > _MAX_OVERSHOOT * furthest:
        return None
    label = copy.source.model.label
    readings = [reading for _, reading in weight_readings(rank) if reading.owner == label]
    for reading in readings[:: len(readings) // _STATES_LOOKED_AT + 1]:
        tensors = reading.tensors()
        state = [tensors.get(tensor.name, tensor) for tensor in start]
        furthest = max(furthest, sketch_distance(start, state))
    if not ours > _MAX_OVERSHOOT * furthest > 0:
        return None
    return Fault(
        step=min(pair.copy.first_change or copy.last_change for pair in pairs),
        ranks=[rank.number],
        message=f"{title_of(rank, copy.copy)} began as a copy of {title_of(rank, copy.source)}, "
        "but has moved much further than that ever did, so it is no average of its weights.",
        sites=_sites(rank, copy, used),
        consequence=f"It ends about {ours / furthest:.2g} times as far from their common start.",
        remedy="See that the two factors of the average add up to 1, and that each tensor is "
        "paired with its own counterpart.",
    )


def _sites(rank: Rank, copy: ModelCopy, used: CopyCalls) -> list[Site]:
    return [
        *site_of_first(used.calls, "uses the copy"),
        *site(declaration_of(rank, copy.copy), "makes the copy"),
        *site(update_of(rank, copy.source.model.label), "changes its source"),
    ]
