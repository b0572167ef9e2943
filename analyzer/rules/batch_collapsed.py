"""Compares the shapes of a training batch with the samples that went into its collate function."""

import math
from collections.abc import Iterable, Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.trace.sites import site
from ranktrace._analyzer.training.data_loading import (
    LoadedBatch,
    sampler_declaration,
    training_passes,
)
from ranktrace._tracer.format.reading.digests import TensorKey
from ranktrace._tracer.format.vocabulary import Role

# Both of a pass's first batches must have collapsed, since a single one may be an odd case.
_BATCHES_CHECKED = 2
# One of two equal samples is half of the elements. Packing keeps nearly all. This lies between.
_MAX_KEPT_SHARE = 0.75
# A batch of images has at least the dimensions batch, channel, height and width.
_IMAGE_DIMENSIONS = 4


@rule(
    "batch-collapsed",
    Category.DATA,
    Severity.WARNING,
    needs=[needs.loader],
    silence_needs=[needs.batch_sizes, needs.batch_values, needs.whole_batches],
)
@per_rank
def check(rank: Rank) -> Iterator[Fault]:
    """The sampler picks several samples, and the batch has one row.

    **Why it matters.** The rest of each batch is thrown away, and the true batch size is 1.

    ```python
    processor(text=texts, images=images)  # takes a flat list for the images of one sample
    ```

    **Fix.** Make the collate function return one row for each sample.

    **Not reported.** A short last batch, and packing, where one row is longer than any
    sample. If workers collate, sizes are unknown, and only rows of images are reported.
    """
    for loader_pass in training_passes(rank):
        if all(map(_has_collapsed, loader_pass.batches[:_BATCHES_CHECKED])):
            first = loader_pass.batches[0]
            yield Fault(
                step=first.event.step,
                ranks=[rank.number],
                message=f"The sampler picked {first.samples} samples, but every tensor of the "
                "batch has one row.",
                sites=site(sampler_declaration(rank, loader_pass.loader)) + site(first.event),
                remedy=f"Make {loader_pass.start.details['collate']} return one row for each "
                "sample.",
            )
            return


def _has_collapsed(batch: LoadedBatch) -> bool:
    samples = batch.samples or 1
    outcome = batch.event.outcome
    if samples < 2 or outcome.get("unread"):
        return False
    tensors = batch.event.tensors(Role.BATCH)
    shapes = [tensor.layout["shape"] for tensor in tensors.values()]
    if {shape[0] for shape in shapes if shape} != {1}:
        return False

    has_images = any(len(shape) >= _IMAGE_DIMENSIONS and samples not in shape for shape in shapes)
    elements_before = outcome.get("elements")
    if not elements_before:  # workers collated the batch
        return has_images and not _is_list_of_samples(tensors, samples)
    sizes = [math.prod(shape) for shape in shapes]
    # Packing may drop padding and columns, but its row is longer than any one sample.
    fits_one_sample = max(sizes) <= outcome.get("largest", math.inf)
    return sum(sizes) < _MAX_KEPT_SHARE * elements_before and (fits_one_sample or has_images)


def _is_list_of_samples(tensors: Iterable[TensorKey], samples: int) -> bool:
    """Return whether a batch's top-level fields are numbered like its samples."""
    fields = {name.partition(".")[0] for _, name in tensors}
    return fields == {str(index) for index in range(samples)}
