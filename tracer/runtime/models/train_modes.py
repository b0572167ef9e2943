"""The train and eval flags of a module and all that it holds."""

import weakref
from typing import Any, NamedTuple

from torch import nn

from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.models.catalog import ModelCatalog
from ranktrace._tracer.torch_private.tensors import DROPOUT_CLASS, NORMALISATION_CLASS, children

_MOST_SWITCHED = 64


class _Layer(NamedTuple):
    module: weakref.ref[nn.Module]
    parent: int
    path: str
    kind: str  # "dropout", "norm" or ""


class TrainModes:
    """Walking a model at every call would cost more than the rest, so its layers are listed."""

    def __init__(self, catalog: ModelCatalog) -> None:
        self._catalog = catalog
        self._lists: IdentityMap[nn.Module, tuple[int, list[_Layer]]] = IdentityMap()

    def of(self, root: nn.Module) -> dict[str, Any]:
        """How many layers of each kind are in train and in eval mode, and where the flag turns."""
        known = self._lists.get(root)
        if known is None or known[0] != self._catalog.structure:
            known = self._lists[root] = (self._catalog.structure, self._list(root))
        counts = {"dropout": [0, 0], "norm": [0, 0]}
        flags: list[bool] = []
        switched = []
        extra = {}
        for reference, parent, path, kind in known[1]:
            module = reference()
            flags.append(flags[parent] if module is None else module.training)
            if flags[-1] != flags[parent]:
                switched.append(path)
            if kind and module is not None and _depends_on_mode(module):
                counts[kind][not flags[-1]] += 1
                if kind == "norm" and vars(module).get("momentum", 0) is None:
                    extra["averaging"] = True  # as while its statistics are recalibrated
        return {"training": flags[0], "switched": switched[:_MOST_SWITCHED], **counts, **extra}

    def _list(self, root: nn.Module) -> list[_Layer]:
        modules, layers = [root], [_Layer(weakref.ref(root), 0, "", _kind(root))]
        seen = {id(root)}
        for parent, module in enumerate(modules):
            for name, child in children(module):
                if child is not None and id(inner := self._catalog.unwrap(child)) not in seen:
                    seen.add(id(inner))
                    path = f"{layers[parent].path}.{name}".removeprefix(".")
                    modules.append(inner)
                    layers.append(_Layer(weakref.ref(inner), parent, path, _kind(inner)))
        return layers


def _kind(module: nn.Module) -> str:
    if isinstance(module, DROPOUT_CLASS | nn.MultiheadAttention | nn.RNNBase):
        return "dropout"
    return "norm" if isinstance(module, NORMALISATION_CLASS) else ""


def _depends_on_mode(module: nn.Module) -> bool:
    attributes = vars(module)
    return any(map(attributes.get, ("p", "dropout", "track_running_stats")))
