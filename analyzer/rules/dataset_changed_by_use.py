"""Finds stored samples that are changed in place each time that they are used."""

from collections.abc import Iterator
from statistics import median

import numpy as np

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.cache import rank_summary
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.run import Run
from ranktrace._analyzer.trace.sites import site, site_and_caller, site_of_first
from ranktrace._analyzer.training.data_loading import (
    LoaderPass,
    loader_passes,
    sampler_declaration,
    training_passes,
)
from ranktrace._analyzer.training.input_statistics import magnitude
from ranktrace._analyzer.training.sample_uses import SamplesEvent, samples_of
from ranktrace._tracer.format.vocabulary import Kind, Role

_REMEDY = "Copy a sample before changing it, or use operations that are not in place."
# The cosine of two sketches of unrelated data has a standard deviation of 0.18.
_MIN_COSINE = 0.6
_MIN_CHANGED_SLICES = 3
# Between the batches' typical magnitudes in two epochs. Sampling changes that by a few percent.
_MIN_DRIFT = 1.5
_EPOCHS_COMPARED = 4
_BATCHES_COMPARED = 8


@rank_summary
def _awaits_second_read(rank: Rank) -> bool:
    loaders = [loader_pass.start.details["dataset"] for loader_pass in loader_passes(rank)]
    return bool(rank.of_kind(Kind.DATASET_WRITE)) and len(loaders) == len(set(loaders))


def _second_read(run: Run) -> str | None:
    if any(map(_awaits_second_read, run.ranks.values())):
        return "reading changed a dataset, as it does a cache, and no sample was read again"
    return None


@rule(
    "dataset-changed-by-use",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.samples],
    silence_needs=[_second_read],
    explains=[
        "evaluation-augmented",
        "evaluation-on-training-data",
        "evaluation-prepared-differently",
    ],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """Reading a sample, or training on it, changes the stored data again in every epoch.

    **Why it matters.** Indexing an array gives a view. An in-place operation on it in
    `__getitem__`, a transform, a collate function or the loop is applied once more in each epoch,
    so normalisations, noise and masks pile up.

    ```python
    image = self.images[index]
    image -= mean
    ```

    **Fix.** Copy the sample first, or write `image = image - mean`.

    **Not reported.** A cache that is filled at the first read, counters, data that the program
    replaces or relabels between batches or epochs, buffers that are refilled, and workers that end
    with each epoch. In persistent workers, only a change of the batches' magnitude is seen.
    """
    fault = _write_to_dataset(rank) or _write_to_slices(rank) or _drift_in_workers(rank)
    if fault:
        yield fault


def _write_to_dataset(rank: Rank) -> Fault | None:
    writes = [write for write in rank.of_kind(Kind.DATASET_WRITE) if write.details["again"]]
    if not writes:
        return None
    first = writes[0]
    details = first.details
    stored = f"the {details['class']} of samples"
    if details["attribute"]:
        stored = f"{details['class']}.{details['attribute']}"
    message = f"Loading a batch changes {stored} in place"
    if details["by_loop"]:
        message = f"The loop changes {stored} in place, through a view in the batch"
    lines = [write for write in writes if write.details["line_found"]]
    return Fault(
        step=first.step,
        ranks=[rank.number],
        message=f"{message}, and does so again when the same samples are read again.",
        sites=site_of_first(lines, "written here")
        + site(first)
        + site(sampler_declaration(rank, first.subject), "its loader"),
        remedy=_REMEDY,
    )


def _write_to_slices(rank: Rank) -> Fault | None:
    """Find a loop without a loader whose slices of a tensor are changed versions of themselves."""
    earlier: dict[tuple[int, int], SamplesEvent] = {}  # by tensor and offset
    writes: dict[int, int] = {}  # by tensor, at its latest slice
    changed = []
    for event in rank.of_kind(Kind.SAMPLES):
        if not event.readings_of(Role.SAMPLE_DEVIATIONS):
            continue
        tensor, offset, times_written = event.details["view"]
        # A tensor that is shuffled or refilled for each epoch is not written between its batches.
        is_written = times_written > writes.get(tensor, times_written)
        writes[tensor] = times_written
        before = earlier.get((tensor, offset))
        earlier[tensor, offset] = event
        if is_written and offset and before and _is_changed_version(before, event):
            changed.append(event)
            if len(changed) == _MIN_CHANGED_SLICES:
                return Fault(
                    step=changed[0].step,
                    ranks=[rank.number],
                    message="The batch is a slice of the stored data, and is changed in place each "
                    "time that it is used.",
                    sites=site_and_caller(changed[0].parent),
                    remedy=_REMEDY,
                )
        elif before and not is_written:
            changed.clear()
    return None


def _is_changed_version(earlier: SamplesEvent, later: SamplesEvent) -> bool:
    if earlier.rollups(Role.SAMPLE_HASH) == later.rollups(Role.SAMPLE_HASH):
        return False
    sketches = []
    for event in (earlier, later):
        for tensor in event.tensors(Role.SAMPLE_DEVIATIONS).values():
            sketches.append(tensor.fingerprint["sketch"].astype(np.float64))
    if len(sketches) < 2:
        return False
    norms = np.linalg.norm(sketches[0]) * np.linalg.norm(sketches[1])
    return bool(sketches[0] @ sketches[1] > _MIN_COSINE * norms)


def _drift_in_workers(rank: Rank) -> Fault | None:
    """Find persistent workers whose batches drift, although the stored samples here do not."""
    by_loader: dict[str, list[LoaderPass]] = {}
    for loader_pass in training_passes(rank):
        if loader_pass.start.details.get("persistent"):
            by_loader.setdefault(loader_pass.loader, []).append(loader_pass)
    for first, *later in by_loader.values():
        stored = samples_of([first.batches[0].event])
        if not stored or not stored[0].readings_of(Role.SAMPLE_STATISTICS):
            continue
        expected = _magnitudes(first)
        for loader_pass in later[: _EPOCHS_COMPARED - 1]:
            found = _magnitudes(loader_pass)
            if _has_drifted(expected, found):
                return Fault(
                    step=loader_pass.start.step,
                    ranks=[rank.number],
                    message=f"The batches' magnitude has gone from {median(expected):.3g} in the "
                    f"first epoch to {median(found):.3g}. The loader's workers are persistent, and "
                    "seem to change their copies of the dataset in place.",
                    sites=site(loader_pass.start)
                    + site(sampler_declaration(rank, loader_pass.loader), "its loader"),
                    remedy=_REMEDY,
                )
    return None


def _magnitudes(loader_pass: LoaderPass) -> list[float]:
    batches = loader_pass.batches[:_BATCHES_COMPARED]
    return [magnitude(batch.event, Role.BATCH) for batch in batches]


def _has_drifted(one: list[float], other: list[float]) -> bool:
    if len(one) < 2 or len(other) < 2:
        return False
    smaller, larger = sorted((one, other), key=median)
    return max(smaller) < min(larger) and median(larger) >= _MIN_DRIFT * median(smaller)
