"""Finds files that hold a trained model with some values untrained, misordered or missing."""

import posixpath
from collections.abc import Iterator

import torch

from ranktrace._analyzer.words import some_of
from ranktrace._replay.subjects.saved.contents import FileContents
from ranktrace._replay.subjects.saved.observed import (
    ModelTensor,
    SavedInStep,
)
from ranktrace._replay.subjects.saved.origin import find_merge
from ranktrace._replay.subjects.saved.values import (
    has_same_elements,
    is_stored_in,
    share_found,
)
from ranktrace._replay.verify.experiment import (
    CannotRun,
    SourceLine,
    Unexamined,
    Violation,
    experiment,
)


@experiment(
    "saved-weights-wrong",
    group="round-trip",
    subject="saved",
    category="checkpoint",
    severity="error",
    explained_by=["trained-weights-not-saved", "ranks-overwrite-checkpoint"],
)
def run(saved: SavedInStep) -> Iterator[Violation | Unexamined]:
    """A file holds the trained model, but with values that are untrained, misordered or missing.

    All tensors that a rank writes in the step, with `torch.save`, safetensors or a distributed
    checkpoint, are compared with the model as the last update left it. Weights in another order,
    or with an adapter merged in, are put into a copy of the model, which must give the same output.

    **Why it matters.** The file loads, perhaps with `strict=False`, and gives another model. This
    shows only after the job has ended and the trained weights are gone.

    ```python
    torch.save(dict(model.named_parameters()), path)  # without BatchNorm's statistics
    ```

    **Fix.** Save `state_dict()` of the model that was trained, at the time of the save.

    **Not reported.** Lower precision, averaged or best-epoch weights, an adapter without its frozen
    base, whole submodules without the rest, one file for each rank, and another order that gives
    the same output or is stored under other keys.
    """
    if not saved.files:
        raise CannotRun("this step writes no tensors to a file")
    is_any_saved = False
    for parts in saved.models:
        contents = FileContents(parts, saved)
        if len(contents.unsaved) < len(contents.trained):
            is_any_saved = True
        violation = (
            _untrained(contents)
            or _misordered(contents, saved)
            or _merged_wrongly(contents, saved)
            or _statistics_missing(contents)
            or _statistics_untrained(contents)
            or _weights_missing(contents, saved)
        )
        if violation:
            is_any_saved = True
            yield violation
    if not is_any_saved:
        raise CannotRun(
            "its files hold none of the latest trained weights, like an average or an earlier epoch"
        )
    for obstacle in saved.obstacles:
        yield Unexamined(f"{obstacle[0].upper()}{obstacle[1:]}.")


def _untrained(contents: FileContents) -> Violation | None:
    """A best epoch may precede the unfreezing of some layers, but then the others differ too."""
    stale = {}
    for tensor in contents.unsaved:
        for entry in contents.namesakes.get(tensor, []):
            part = tensor.part_of(entry.tensor)
            if part is None or not tensor.was_at_first(part):
                return None
            stale[tensor.name] = entry
    if not any(entry.tensor.std() > 0 for entry in stale.values() if entry.tensor.numel() > 1):
        return None  # any model may begin with zeros and ones
    file = next(iter(stale.values())).file
    return Violation(
        message=f"{file.path} holds {some_of(list(stale))} with the values from before training, "
        f"and no file of this step has the trained ones of {contents.model.name}.",
        remedy="Take the state from the model that the optimizer updates, at the time of the save.",
        lines=[SourceLine(file.stack, "saves")],
        tensors=list(stale),
    )


def _misordered(contents: FileContents, saved: SavedInStep) -> Violation | None:
    reordered = {}
    for tensor in contents.unsaved:
        for entry in contents.namesakes.get(tensor, []):
            if tensor.placement is None:
                has_values = has_same_elements(tensor.value, entry.tensor)
            else:
                has_values = share_found(tensor.value, [entry.tensor]) == 1
            if has_values:
                reordered[tensor] = entry
    if not reordered or len(reordered) < len(contents.unsaved):
        return None
    first = next(iter(reordered.values()))
    # The job may load the file into code that expects this order. `export-differs` judges that.
    for export in saved.exports:
        if any(is_stored_in(first.tensor, weight) for weight in export.module.parameters()):
            return None
    distance = contents.distance_with({tensor: entry.tensor for tensor, entry in reordered.items()})
    if distance == 0:
        return None
    effect = f" Loaded into it, they change its output by {distance:.0%}." if distance else ""
    names = [tensor.name for tensor in reordered]
    return Violation(
        message=f"{first.file.path} holds the trained values of {some_of(names)} in another order, "
        f"under the keys and with the shapes of {contents.model.name}.{effect}",
        remedy="Check how these weights are joined, permuted or transposed before the save.",
        lines=[SourceLine(first.file.stack, "saves")],
        tensors=names,
        severity="warning",
    )


def _merged_wrongly(contents: FileContents, saved: SavedInStep) -> Violation | None:
    """With the merged weights in place of the base and without adapters, the output must stay."""
    if not contents.unsaved:
        return None
    stored = {}
    merges = {}
    for base in contents.model.tensors:
        for entry in contents.unexplained if base not in contents.held else ():
            if merge := find_merge(base, entry.tensor, contents.model.tensors):
                merges[base.name] = (entry.file, merge.factor)
                stored[base] = entry.tensor
                stored |= {half: torch.zeros_like(half.value) for half in merge.adapter}
                break
    # An adapter with further weights, such as DoRA's magnitudes, is merged in another way.
    if not merges or any(tensor not in stored for tensor in contents.unsaved):
        return None
    distance = contents.distance_with(stored)
    if not distance:
        return None
    name, (file, factor) = next(iter(merges.items()))
    return Violation(
        message=f"{file.path} holds {name} with its adapter merged in, with a factor of "
        f"{factor:.4g}. In place of base and adapter, the merged weights change the output of "
        f"{contents.model.name} by {distance:.1%}.",
        remedy="Merge the adapter once, with the factor and layout that its forward pass uses.",
        lines=[SourceLine(file.stack, "saves"), *_lines_of_exports(saved)],
        tensors=list(merges),
    )


def _lines_of_exports(saved: SavedInStep) -> list[SourceLine]:
    lines = []
    for export in saved.exports[:1]:
        lines += [SourceLine(export.load, "loads"), SourceLine(export.use, "uses the export")]
    return lines


def _statistics_missing(contents: FileContents) -> Violation | None:
    """A norm layer's weights are of no use without its running statistics."""
    saved_layers = {_owner(t): contents.held[t][0] for t in contents.trained if t in contents.held}
    missing = {}
    for tensor in contents.model.tensors:
        if not tensor.is_statistic or not tensor.is_trained or _owner(tensor) not in saved_layers:
            continue
        # Forward passes since the last update have changed the statistics, but not their keys.
        attribute = tensor.name.rpartition(".")[2]
        has_key = any(entry.key.endswith(attribute) for entry in contents.entries)
        if tensor not in contents.held and not has_key:
            missing[tensor.name] = saved_layers[_owner(tensor)].file
    if not missing:
        return None
    file = next(iter(missing.values()))
    return Violation(
        message=f"{file.path} holds the weights of norm layers of {contents.model.name}, but no "
        f"file of this step has their running statistics: {some_of(list(missing))}.",
        remedy="Save `state_dict()`, which has the buffers too.",
        lines=[SourceLine(file.stack, "saves")],
        tensors=list(missing),
    )


def _statistics_untrained(contents: FileContents) -> Violation | None:
    """Averaged weights are a choice, but they need statistics too."""
    stale = {}
    for tensor in contents.model.tensors:
        entries = contents.namesakes.get(tensor)
        if tensor.is_statistic and tensor.is_trained and entries and tensor not in contents.held:
            if not all(tensor.was_at_first(entry.tensor) for entry in entries):
                return None
            stale[tensor.name] = entries[0].file
    if not stale:
        return None
    file = next(iter(stale.values()))
    return Violation(
        message=f"{file.path} holds {some_of(list(stale))} as they were before any batch, so in "
        "eval mode the loaded model does not normalise as the trained one does.",
        remedy="Copy or average the buffers with the weights, or measure them again.",
        lines=[SourceLine(file.stack, "saves")],
        tensors=list(stale),
        severity="warning",
    )


def _weights_missing(contents: FileContents, saved: SavedInStep) -> Violation | None:
    """A file that leaves out the frozen weights must hold all that were trained."""
    held = [tensor for tensor in contents.trained if tensor in contents.held]
    # Another rank may write the rest, and a file with other values may be a conversion.
    if not held or not contents.unsaved or saved.is_distributed:
        return None
    others = [entry.tensor for entry in contents.unexplained]
    missing = []
    for tensor in contents.unsaved:
        if tensor in contents.namesakes or any(o.numel() == tensor.value.numel() for o in others):
            return None
        if not tensor.is_frozen and share_found(tensor.value, others) == 0:
            missing.append(tensor.name)
    common = posixpath.commonpath([_owner(t).replace(".", "/") for t in held]).replace("/", ".")
    frozen = [t for t in contents.model.tensors if t.is_parameter and not t.is_trained]
    is_adapter = any(t not in contents.held and t.name.startswith(common) for t in frozen)
    if not missing or not is_adapter or any(other.dim() > 1 for other in others):
        return None
    file = contents.held[held[0]][0].file
    return Violation(
        message=f"{file.path} holds trained weights of {contents.model.name} without the frozen "
        f"ones, but {some_of(missing)}, trained too, is in no file of this step.",
        remedy="Save every parameter that requires a gradient. With PEFT, name the others in "
        "`modules_to_save`.",
        lines=[SourceLine(file.stack, "saves")],
        tensors=missing,
        severity="warning",
    )


def _owner(tensor: ModelTensor) -> str:
    return tensor.name.rpartition(".")[0]
