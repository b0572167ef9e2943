"""The part of a reading that is the same in every step: whose tensors it has, and their layouts."""

from collections.abc import Sequence
from typing import Any


class ReadingHeader:
    """Describes a reading's tensors. Reuse it, since a writer packs its rows once for each."""

    __slots__ = ("owner", "prepared", "replicas", "tensors", "tiny")

    def __init__(
        self,
        tensors: Sequence[tuple[str, str]],
        owner: str = "",
        replicas: str = "",
        tiny: Sequence[int] = (),
    ) -> None:
        self.tensors = tensors  # each one's name, and its layout as JSON
        self.owner = owner
        self.replicas = replicas  # a list of ranks, as JSON
        self.tiny = tiny  # the positions of those that are stored by value too, in order
        self.prepared: Any = None  # the writer's cache

    @classmethod
    def joined(cls, parts: Sequence["ReadingHeader"]) -> "ReadingHeader":
        """Join headers that have the same owner and the same replicas."""
        tensors: list[tuple[str, str]] = []
        tiny: list[int] = []
        for part in parts:
            tiny += [len(tensors) + position for position in part.tiny]
            tensors += part.tensors
        return cls(tensors, parts[0].owner, parts[0].replicas, tiny)
