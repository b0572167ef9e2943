"""What a reading says apart from its values, which is the same in every step."""

from collections.abc import Sequence
from typing import Any


class ReadingHeader:
    """Make one and use it again, since a writer prepares its rows once for each."""

    __slots__ = ("owner", "prepared", "replicas", "tensors", "tiny")

    def __init__(
        self,
        tensors: Sequence[tuple[str, str]],
        owner: str = "",
        replicas: str = "",
        tiny: Sequence[int] = (),
    ) -> None:
        self.tensors = tensors  # each one's name, and its layout as JSON
        self.owner, self.replicas = owner, replicas
        self.tiny = tiny  # the positions of those that are stored by value too, in order
        self.prepared: Any = None  # the writer's own

    @classmethod
    def joined(cls, parts: Sequence["ReadingHeader"]) -> "ReadingHeader":
        """They have one owner and one set of replicas."""
        tensors: list[tuple[str, str]] = []
        tiny: list[int] = []
        for part in parts:
            tiny += [len(tensors) + position for position in part.tiny]
            tensors += part.tensors
        return cls(tensors, parts[0].owner, parts[0].replicas, tiny)
