"""Tells a resume that moves on to a second dataset from one that builds its dataset again.

Samples alone cannot, since under a reordered vocabulary they all differ too. But a dataset that is
built again comes from the same line as before, and after the checkpoint.
"""

import numpy as np

from ranktrace._analyzer.trace.events import Event
from ranktrace._analyzer.training.resumes import Resume, Training
from ranktrace._analyzer.training.sample_overlap import all_hashes, read_samples
from ranktrace._analyzer.training.sample_uses import samples_of
from ranktrace._tracer.format.sample_statistics import LABEL_BITS
from ranktrace._tracer.format.vocabulary import Kind


def goes_on_with_a_second_dataset(resume: Resume) -> bool:
    """Return whether other samples take over, from a dataset that is not the old one rebuilt."""
    before, after = resume.before, resume.after
    if before.rank is not after.rank or not before.passes or not after.passes:
        return False
    datasets: dict[int | None, Event] = {}
    for event in after.rank.of_kind(Kind.DATASET):
        datasets[event.details["number"]] = event
    old = datasets.get(before.passes[-1].dataset_number)
    new = datasets.get(after.passes[0].dataset_number)
    if old is None or new is None or old is new:
        return False
    is_rebuilt = new.seq > resume.taken.seq and new.stack[:1] == old.stack[:1]
    return not is_rebuilt and not np.isin(_stored_inputs(after), _stored_inputs(before)).any()


def _stored_inputs(training: Training) -> np.ndarray:
    """Return the hashes of a training's stored samples, without the bits of their labels."""
    batches: list[Event] = []
    for loader_pass in training.passes:
        batches += [batch.event for batch in loader_pass.batches]
    hashes: np.ndarray = all_hashes(read_samples(samples_of(batches))) >> np.uint64(LABEL_BITS)
    return hashes
