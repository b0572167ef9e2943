"""A cache whose memory is bounded although its entries differ widely in size."""

from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")

_MOST_TENSORS = 50_000
_WEIGHT_OF_AN_ENTRY = 4


class TensorBoundedCache(dict[Hashable, Value]):
    """It starts afresh once its entries describe too many tensors."""

    _weight = 0

    def keep(self, key: Hashable, value: Value, tensors: int) -> Value:
        if self._weight > _MOST_TENSORS:
            self.clear()
            self._weight = 0
        self._weight += tensors + _WEIGHT_OF_AN_ENTRY
        self[key] = value
        return value
