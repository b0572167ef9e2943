"""Summarises the train and eval flags of a module and its submodules, for each forward event."""

import weakref
from typing import NamedTuple

import torch
from torch.nn import Module

from ranktrace._tracer.format.event_details import LayerModes
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.models.catalog import ModelCatalog
from ranktrace._tracer.torch_private.modules import DROPOUT_CLASS, NORMALISATION_CLASS, children

_MAX_SWITCHED_PATHS = 64  # keeps the event small
# A dropout or normalisation layer acts alike in both modes unless one of these is set.
_MODE_DEPENDENT_ATTRIBUTES = ("p", "dropout", "track_running_stats")


class _Layer(NamedTuple):
    module: weakref.ref[Module]
    parent: int  # its index among the layers; the root is its own parent
    path: str
    kind: str  # "dropout", "norm" or ""


class _CachedLayers(NamedTuple):
    structure_version: int
    layers: list[_Layer]  # parents before their children


class TrainModes:
    """Caches each module's layers: walking them would cost more than the rest of the probe."""

    def __init__(self, catalog: ModelCatalog) -> None:
        self._catalog = catalog
        self._cache: IdentityMap[Module, _CachedLayers] = IdentityMap()

    def of(self, root: Module) -> LayerModes:
        """Return the part of a forward event's details that describes the flags.

        That is the root's flag, the paths at which the flag differs from the parent's, and how many
        dropout and normalisation layers are in train and in eval mode.
        """
        version = self._catalog.structure_version
        cached = self._cache.get(root)
        if cached is None or cached.structure_version != version:
            cached = self._cache[root] = _CachedLayers(version, self._list_layers(root))
        counts = {"dropout": [0, 0], "norm": [0, 0]}  # in train mode, in eval mode
        flags: list[bool] = []
        switched = []
        is_averaging = False
        for reference, parent, path, kind in cached.layers:
            module = reference()
            is_training = flags[parent] if module is None else module.training
            flags.append(is_training)
            if is_training != flags[parent]:
                switched.append(path)
            if kind and module is not None and _depends_on_mode(module):
                counts[kind][0 if is_training else 1] += 1
                if kind == "norm" and vars(module).get("momentum", 0) is None:
                    is_averaging = True  # as while its statistics are recalibrated
        modes: LayerModes = {
            "training": flags[0],
            "switched": switched[:_MAX_SWITCHED_PATHS],
            "dropout": counts["dropout"],
            "norm": counts["norm"],
        }
        if is_averaging:
            modes["averaging"] = True
        return modes

    def _list_layers(self, root: Module) -> list[_Layer]:
        modules = [root]
        layers = [_Layer(weakref.ref(root), 0, "", _layer_kind(root))]
        seen = {id(root)}
        for parent, module in enumerate(modules):  # breadth first: the list grows meanwhile
            for name, child in children(module):
                if child is None:
                    continue
                inner = self._catalog.unwrap(child)
                if id(inner) not in seen:
                    seen.add(id(inner))
                    path = f"{layers[parent].path}.{name}".removeprefix(".")
                    modules.append(inner)
                    layers.append(_Layer(weakref.ref(inner), parent, path, _layer_kind(inner)))
        return layers


def _layer_kind(module: Module) -> str:
    if isinstance(module, DROPOUT_CLASS | torch.nn.MultiheadAttention | torch.nn.RNNBase):
        return "dropout"
    if isinstance(module, NORMALISATION_CLASS):
        return "norm"
    return ""


def _depends_on_mode(module: Module) -> bool:
    return any(map(vars(module).get, _MODE_DEPENDENT_ATTRIBUTES))
