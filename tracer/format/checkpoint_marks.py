"""The index of a checkpoint's mark, with which one of the job's own checkpoints is a snapshot.

A mark is a tensor file with a snapshot's index. Its entries for weights and other large tensors
have a `hash` in place of a `dataset`, since the checkpoint holds their values. The mark of a rank
that saved nothing has only the generators' states. docs/format.md lists the keys.
"""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any


class RequiredState(StrEnum):
    """An entry's `required`: without this tensor, training cannot go on from the checkpoint."""

    WEIGHTS = "trained weights"
    OPTIMIZER = "optimizer state"


def tensor_entries(index: Any) -> Iterator[dict[str, Any]]:
    """Yield the description of each tensor in an index, or in any part of one."""
    if isinstance(index, dict) and "layout" in index:
        yield index
    elif isinstance(index, dict | list):
        for item in index.values() if isinstance(index, dict) else index:
            if isinstance(item, dict | list):
                yield from tensor_entries(item)
