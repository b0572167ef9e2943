"""Finds files that hold a trained model with weights misordered or statistics missing."""

from collections.abc import Iterator

from ranktrace._analyzer.words import some_of
from ranktrace._replay.subjects.saved.contents import FileContents
from ranktrace._replay.subjects.saved.observed import (
    SavedInStep,
)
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
    """A file holds the trained model, but with weights misordered or statistics missing.

    All tensors that a rank writes in the step, with `torch.save`, safetensors or a distributed
    checkpoint, are compared with the model as the last update left it. Weights in another order
    are put into a copy of the model, which must give the same output.

    **Why it matters.** The file loads, perhaps with `strict=False`, and gives another model. This
    shows only after the job has ended and the trained weights are gone.

    ```python
    torch.save(dict(model.named_parameters()), path)  # without BatchNorm's statistics
    ```

    **Fix.** Save `state_dict()` of the trained model, which has its buffers too.

    **Not reported.** Lower precision, averaged or best-epoch weights, an adapter without its frozen
    base, whole submodules without the rest, one file for each rank, and another order that gives
    the same output or is stored under other keys. Parameters that are left out or stale are found
    by `trained-weights-not-saved`.
    """
    if not saved.files:
        raise CannotRun("this step writes no tensors to a file")
    is_any_saved = False
    for parts in saved.models:
        contents = FileContents(parts, saved)
        if len(contents.unsaved) < len(contents.trained):
            is_any_saved = True
        violation = (
            _misordered(contents, saved)
            or _statistics_missing(contents)
            or _statistics_untrained(contents)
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


def _statistics_missing(contents: FileContents) -> Violation | None:
    """A norm layer's weights are of no use without its running statistics."""
    saved_layers = {t.owner: contents.held[t][0] for t in contents.trained if t in contents.held}
    missing = {}
    for tensor in contents.model.tensors:
        if not tensor.is_statistic or not tensor.is_trained or tensor.owner not in saved_layers:
            continue
        # Forward passes since the last update have changed the statistics, but not their keys.
        attribute = tensor.name.rpartition(".")[2]
        has_key = any(entry.key.endswith(attribute) for entry in contents.entries)
        if tensor not in contents.held and not has_key:
            missing[tensor.name] = saved_layers[tensor.owner].file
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
