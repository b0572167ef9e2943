import math
from collections.abc import Iterator

from ranktrace._analyzer.check import needs
from ranktrace._analyzer.check.finding import Category, Fault, Severity, site
from ranktrace._analyzer.check.rule import per_rank, rule
from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.trace.rank import Rank
from ranktrace._analyzer.training.data_loading import loader_passes, sampler_declaration
from ranktrace._tracer.format.vocabulary import Role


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
    for loader_pass in (each for each in loader_passes(rank) if each.is_training):
        batches = [batch.event for batch in loader_pass.batches[:2]]
        if all(map(_has_collapsed, batches)):
            yield Fault(
                step=batches[0].step,
                ranks=[rank.number],
                message=f"The sampler picked {batches[0].outcome['samples']} samples, but "
                "every tensor of the batch has one row.",
                sites=site(sampler_declaration(rank, batches[0].subject)) + site(batches[0]),
                remedy=f"Make {loader_pass.start.details['collate']} return one row for each "
                "sample.",
            )
            break


def _has_collapsed(batch: Event) -> bool:
    shapes = [tensor.layout["shape"] for tensor in batch.tensors(Role.BATCH).values()]
    samples, before = batch.outcome.get("samples", 1), batch.outcome.get("elements")
    if samples < 2 or not any(shapes) or any(shape and shape[0] != 1 for shape in shapes):
        return False
    fields = {name.partition(".")[0] for _, name in batch.tensors(Role.BATCH)}
    is_list_of_samples = fields == set(map(str, range(samples))) and not before
    if is_list_of_samples or batch.outcome.get("unread"):
        return False
    has_images = any(len(shape) > 3 and samples not in shape for shape in shapes)
    if not before:
        return has_images
    sizes = [math.prod(shape) for shape in shapes]
    # Packing may drop padding and columns, but its row is longer than any one sample.
    fits_one_sample = max(sizes) <= batch.outcome.get("largest", math.inf)
    return bool(sum(sizes) < 0.75 * before and (fits_one_sample or has_images))
