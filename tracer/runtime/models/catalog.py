"""Knows which model each module belongs to, and what the user calls each of its tensors.

A model is the outermost module that has parameters, seen through wrappers such as DDP and
`torch.compile`. Models are discovered as they are first called, wrapped or optimized.

Only modules are referenced, weakly. A weak reference to a parameter would make
`torch.utils.swap_tensors` fail, so tensors are fetched from the modules each time.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from torch.nn import Module

from ranktrace._tracer.runtime.identity import IdentityMap, ObjectLabels
from ranktrace._tracer.runtime.models.module_cache import (
    ModuleCache,
    ModulePosition,
    ParameterLayout,
)
from ranktrace._tracer.runtime.process.stacks import is_users_class
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.modules import (
    BUFFERS,
    PARAMETERS,
    WRAPPED_MODULE_ATTRIBUTES,
    children,
    children_by_name,
    own_buffers,
    own_parameters,
)

# Where other libraries' wrappers keep the user's model: most, Opacus, and Lightning Fabric.
_LIBRARY_ATTRIBUTES = ("module", "_module", "_forward_module")
_WRAPPER_ATTRIBUTES = (*sorted(WRAPPED_MODULE_ATTRIBUTES), *_LIBRARY_ATTRIBUTES)


@dataclass(eq=False)
class TrackedModel:
    """One of the user's models."""

    label: str
    root: weakref.ref[Module]
    born: int  # construction order, which ranks share even if they call models in another order
    nested: list["TrackedModel"] = field(default_factory=list)  # inside it, but discovered earlier
    # By grad mode: the `ModelCatalog.generation` in which its weights were last read.
    read_at: dict[bool, int] = field(default_factory=dict)
    has_hidden_calls: bool = False  # it is trained, but no forward pass of it is observed
    cache: ModuleCache | None = None
    # Set by an adapter: whether a collective has yet to bring a part of the weights.
    awaits_gather: Callable[[], bool] | None = None
    has_unread_weights: bool = False  # for that reason; the adapter reads them once they are there


@dataclass(frozen=True)
class Replication:
    """A framework's promise that some ranks hold the same parameters of a module."""

    replicas: str  # see `replica_set`
    excepted: frozenset[str] = frozenset()  # names within that module
    # By id: parameters with replicas of their own, or that are shards in a plain tensor.
    layouts: Mapping[int, ParameterLayout] = field(default_factory=dict)


_NOT_REPLICATED = Replication("")


@dataclass(eq=False)
class _ModuleEntry:
    born: int
    parent: weakref.ref[Module] | None = None
    model: TrackedModel | None = None
    path: str = ""  # within that model
    replication: Replication | None = None


class ModelCatalog:
    """All modules that the program has constructed, grouped into models."""

    def __init__(self, labels: ObjectLabels) -> None:
        self.wrapper_classes: list[type] = []  # those that keep the user's model in `.module`
        self.unwraps_libraries = True  # False in the replay of a trace that names their wrappers
        self.generation = 0  # goes up whenever training may have changed weights
        self.structure_version = 0  # goes up whenever a module gets a child
        self._models_version = 0  # goes up whenever a model or a replication comes or goes
        self._labels = labels
        self._entries: IdentityMap[Module, _ModuleEntry] = IdentityMap()
        self._models: list[TrackedModel] = []
        self._construction_order = itertools.count()

    def note_registration(self, module: Module, child: Module | None = None) -> None:
        """Note that `module` was given a parameter or a child."""
        self._entry(module)
        if child is not None:
            self.structure_version += 1
            entry = self._entry(child)
            if entry.parent is None or entry.parent() is None:
                entry.parent = weakref.ref(module)

    def set_replication(self, module: Module, replication: Replication | None) -> None:
        """Note which ranks hold the same parameters of a module and of its submodules."""
        self._entry(self.unwrap(module)).replication = replication
        self._models_version += 1

    def forget_models(self) -> None:
        """Start afresh for a new trace. Each module's parent and replication stay known."""
        self._models = []
        self._models_version += 1
        for _, entry in self._entries.items():
            entry.model = None

    # Finding models

    def models(self) -> list[TrackedModel]:
        """Return the models that are still alive, in the order of their discovery."""
        living = [model for model in self._models if model.root() is not None]
        if len(living) != len(self._models):
            self._models_version += 1
        self._models = living
        return living

    def known_place(self, module: Module) -> tuple[TrackedModel | None, str]:
        """Return a module's model and its path in that model, without discovering any model."""
        entry = self._entries.get(module)
        if entry is None or entry.model is None or entry.model.root() is None:
            return None, ""
        return entry.model, entry.path

    def place(self, module: Module) -> tuple[TrackedModel | None, str]:
        """Return a module's model and path, and discover the model if it is new.

        A module that is in no model and has no parameters, such as a loss, has no model.
        """
        module = self.unwrap(module)
        if self.known_place(module)[0] is None:
            top = self.unwrap(self._top_ancestor(module))
            self._discover(top)
            # The ancestor may have dropped the module since it was registered.
            if top is not module and self.known_place(module)[0] is None:
                self._discover(module)
        return self.known_place(module)

    def place_wrapped(
        self, module: Module, replication: Replication | None
    ) -> tuple[TrackedModel, str]:
        """Return the model and path of a module that a framework such as DDP has wrapped.

        Every rank wraps the same module, so it replaces any models that were found inside it.
        """
        module = self.unwrap(module)
        model, path = self.known_place(module)
        if model is None:
            for inner in module.modules():
                earlier, _ = self.known_place(inner)
                self._entry(inner).model = None
                if earlier in self._models and earlier.root() is inner:
                    self._models.remove(earlier)
            model = self._add_model(module)
        self.set_replication(module, replication)
        return model, path

    def discover_owners(self, parameter_ids: set[int]) -> None:
        """Discover the models of these parameters, even if their modules have not been called."""
        if not parameter_ids:
            return
        for module, _ in self._entries.items():
            if any(id(tensor) in parameter_ids for _, tensor in own_parameters(module)):
                self.place(module)

    def _discover(self, root: Module) -> None:
        model, _ = self.known_place(root)
        if model:
            self.parameters(model)  # which assigns any new submodules to the model
        elif self._has_parameters_outside_models(root):
            self._add_model(root)

    def _add_model(self, root: Module) -> TrackedModel:
        label = self._labels.fresh(type(root).__name__)
        model = TrackedModel(label, weakref.ref(root), self._entry(root).born)
        self._models.append(model)
        self._models_version += 1
        self.parameters(model)  # which assigns the submodules to the model
        return model

    def _entry(self, module: Module) -> _ModuleEntry:
        entry = self._entries.get(module)
        if entry is None:
            entry = self._entries[module] = _ModuleEntry(next(self._construction_order))
        return entry

    def _top_ancestor(self, module: Module) -> Module:
        seen = {id(module)}
        while True:
            reference = self._entry(module).parent
            parent = reference() if reference else None
            if parent is None or id(parent) in seen:
                return module
            seen.add(id(parent))
            module = parent

    def _has_parameters_outside_models(self, root: Module) -> bool:
        for module in root.modules():
            model, _ = self.known_place(module)
            if model is None and any(tensor is not None for _, tensor in own_parameters(module)):
                return True
        return False

    # Listing a model's tensors

    def parameters(self, model: TrackedModel) -> TensorList:
        """Return a model's parameters under the user's names, without those of nested models."""
        return self._tensors(model, PARAMETERS)

    def buffers(self, model: TrackedModel) -> TensorList:
        """Return a model's buffers under the user's names, without those of nested models."""
        return self._tensors(model, BUFFERS)

    def all_parameters(self) -> TensorList:
        """Return the parameters of all models."""
        return TensorList.joined([self.parameters(model) for model in self.models()])

    def all_buffers(self) -> TensorList:
        """Return the buffers of all models."""
        return TensorList.joined([self.buffers(model) for model in self.models()])

    def ties(self, model: TrackedModel) -> list[list[str]]:
        """Return the names of each parameter that has several."""
        names_by_id: dict[int, list[str]] = {}
        for module, position in self._walk(model):
            for name, tensor in own_parameters(module):
                if tensor is not None:
                    names_by_id.setdefault(id(tensor), []).append(position.prefix + name)
        return [names for names in names_by_id.values() if len(names) > 1]

    def _tensors(self, model: TrackedModel, table: str) -> TensorList:
        cache = model.cache
        modules = cache.modules(self._models_version, self.structure_version) if cache else None
        if cache is None or modules is None:
            walked = list(self._walk(model))
            modules = [module for module, _ in walked]
            cache = ModuleCache(model.label, walked, self._models_version, self.structure_version)
            model.cache = cache
        return cache.tensors(modules, table)

    def _walk(self, model: TrackedModel) -> Iterator[tuple[Module, ModulePosition]]:
        """Yield a model's modules in torch's order, and assign each to the model."""
        model.nested = []
        root = model.root()
        if root is None:
            return
        seen = set()
        # A module, its prefix, the replication that covers it, and the prefix length of that one.
        pending = [(root, "", _NOT_REPLICATED, 0)]
        while pending:
            module, prefix, replication, replicated_from = pending.pop()
            if id(module) in seen:
                continue
            seen.add(id(module))
            entry = self._entry(module)
            if entry.model is not model:
                other, _ = self.known_place(module)
                if other:
                    if other not in model.nested:
                        model.nested.append(other)
                    continue
            entry.model = model
            entry.path = prefix[:-1]
            if entry.replication:
                replication = entry.replication
                replicated_from = len(prefix)
            replicas, excepted = replication.replicas, replication.excepted
            layouts = replication.layouts
            yield module, ModulePosition(prefix, replicas, excepted, replicated_from, layouts)
            for name, child in reversed(list(children(module))):
                if child is not None:
                    child_prefix = prefix if self._wraps(module, name) else f"{prefix}{name}."
                    pending.append((child, child_prefix, replication, replicated_from))

    # Seeing through wrappers

    def unwrap(self, module: Module) -> Module:
        """Return the user's module inside any wrappers, or the module itself."""
        table = children_by_name(module)
        for name in _WRAPPER_ATTRIBUTES:
            if name in table and table[name] is not None and self._wraps(module, name):
                return self.unwrap(table[name])
        return module

    def _wraps(self, module: Module, name: str) -> bool:
        """Return whether `module` is only a wrapper around its child `name`."""
        if name in WRAPPED_MODULE_ATTRIBUTES:
            return True
        if name == "module" and isinstance(module, tuple(self.wrapper_classes)):
            return True
        if name not in _LIBRARY_ATTRIBUTES or not self.unwraps_libraries:
            return False
        return self._is_library_wrapper(module, name)

    def _is_library_wrapper(self, module: Module, name: str) -> bool:
        """Return whether `module` is a library's, and holds nothing but its child `name`."""
        own_tensors = [*own_parameters(module), *own_buffers(module)]
        if is_users_class(type(module)) or any(tensor is not None for _, tensor in own_tensors):
            return False
        inner = self.unwrap(children_by_name(module)[name])
        others = (child for key, child in children(module) if key != name and child is not None)
        return all(self.unwrap(child) is inner for child in others)
