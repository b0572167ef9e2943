"""Knows which model each module belongs to, and what the user calls each of its tensors.

Only modules are referenced, weakly. A weak reference to a parameter would make
`torch.utils.swap_tensors` fail, so tensors are fetched from the modules each time.
"""

import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.nn import Module

from ranktrace._tracer.runtime.identity import IdentityMap, ObjectLabels
from ranktrace._tracer.runtime.models.module_cache import ModuleCache, ModulePosition
from ranktrace._tracer.runtime.process.stacks import is_users_class
from ranktrace._tracer.runtime.tensors.tensor_list import TensorList
from ranktrace._tracer.torch_private.tensors import (
    BUFFERS,
    PARAMETERS,
    WRAPPED_MODULE_ATTRIBUTES,
    children,
    children_by_name,
    own_buffers,
    own_parameters,
)

# Where other libraries' wrappers keep the user's model: most, Opacus, and Lightning Fabric.
_LIBRARY_NAMES = ("module", "_module", "_forward_module")
_WRAPPING_NAMES = (*sorted(WRAPPED_MODULE_ATTRIBUTES), *_LIBRARY_NAMES)


@dataclass(eq=False)
class TrackedModel:
    label: str
    root: weakref.ref[Module]
    born: int  # construction order, which ranks share even if they call models in another order
    nested: list["TrackedModel"] = field(default_factory=list)  # inside it, but known earlier
    read_at: dict[bool, int] = field(default_factory=dict)  # grad mode -> `Catalog.generation`
    is_unseen: bool = False  # it is trained, but its calls are hidden from us
    outline: ModuleCache | None = None


@dataclass(frozen=True)
class Replication:
    """A framework's promise that these ranks hold the same parameters of a module."""

    replicas: str
    excepted: frozenset[str] = frozenset()  # names within that module


_NO_PROMISE = Replication("")


@dataclass(eq=False)
class _Node:
    born: int
    parent: weakref.ref[Module] | None = None
    model: TrackedModel | None = None
    path: str = ""
    replication: Replication | None = None


class ModelCatalog:
    def __init__(self, labels: ObjectLabels) -> None:
        self.wrapper_classes: list[type] = []  # those that keep the user's model in `.module`
        self.unwraps_libraries = True  # but in the replay of a trace that names their wrappers
        self.generation = 0  # goes up whenever weights may have been changed by training
        self.structure = 0  # goes up whenever a module gets a child
        self._claims = 0  # goes up whenever a model or a promise comes or goes
        self._labels = labels
        self._nodes: IdentityMap[Module, _Node] = IdentityMap()
        self._models: list[TrackedModel] = []
        self._births = itertools.count()

    def note_registration(self, module: Module, child: Module | None = None) -> None:
        """`module` was given a parameter or a child."""
        self._node(module)
        if child is not None:
            self.structure += 1
            node = self._node(child)
            if node.parent is None or node.parent() is None:
                node.parent = weakref.ref(module)

    def forget_models(self) -> None:
        """What holds what, and who replicates it, stays known."""
        self._models = []
        self._claims += 1
        for _, node in self._nodes.items():
            node.model = None

    def models(self) -> list[TrackedModel]:
        living = [model for model in self._models if model.root() is not None]
        self._claims += len(living) != len(self._models)
        self._models = living
        return living

    def known_place(self, module: Module) -> tuple[TrackedModel | None, str]:
        node = self._nodes.get(module)
        if node is None or node.model is None or node.model.root() is None:
            return None, ""
        return node.model, node.path

    def place(self, module: Module) -> tuple[TrackedModel | None, str]:
        """The model of a called module and its path there. A loss module has none."""
        module = self.unwrap(module)
        if self.known_place(module)[0] is None:
            top = self.unwrap(self._top_ancestor(module))
            for candidate in (top, module):  # the ancestor may have dropped it since
                if model := self.known_place(candidate)[0]:
                    self.parameters(model)
                elif self._has_unclaimed_tensors(candidate):
                    self._adopt(candidate)
                if self.known_place(module)[0] or top is module:
                    break
        return self.known_place(module)

    def place_wrapped(
        self, module: Module, replication: Replication | None
    ) -> tuple[TrackedModel, str]:
        """Every rank wraps the same module, so it is a model whatever was called before."""
        module = self.unwrap(module)
        model, path = self.known_place(module)
        if model is None:
            for inner in module.modules():
                earlier = self.known_place(inner)[0]
                self._node(inner).model = None
                if earlier in self._models and earlier.root() is inner:
                    self._models.remove(earlier)
            model = self._adopt(module)
        self.promise(module, replication)
        return model, path

    def promise(self, module: Module, replication: Replication | None) -> None:
        self._node(self.unwrap(module)).replication = replication
        self._claims += 1

    def adopt_owners(self, parameters: set[int]) -> None:
        """Find the models of parameters, given by id, whose modules have not been called."""
        for module, _ in self._nodes.items() if parameters else ():
            if any(id(tensor) in parameters for _, tensor in own_parameters(module)):
                self.place(module)

    def parameters(self, model: TrackedModel) -> TensorList:
        return self._collect(model, PARAMETERS)

    def buffers(self, model: TrackedModel) -> TensorList:
        return self._collect(model, BUFFERS)

    def ties(self, model: TrackedModel) -> list[list[str]]:
        """The names of each parameter that has several."""
        names: dict[int, list[str]] = {}
        for module, (prefix, *_) in self._walk(model):
            for name, tensor in own_parameters(module):
                if tensor is not None:
                    names.setdefault(id(tensor), []).append(prefix + name)
        return [each for each in names.values() if len(each) > 1]

    def all_parameters(self) -> TensorList:
        return TensorList.joined([self.parameters(model) for model in self.models()])

    def all_buffers(self) -> TensorList:
        return TensorList.joined([self.buffers(model) for model in self.models()])

    def unwrap(self, module: Module) -> Module:
        table = children_by_name(module)
        for name in _WRAPPING_NAMES:
            if name in table and table[name] is not None and self._is_wrapping(module, name):
                return self.unwrap(table[name])
        return module

    def _is_wrapping(self, module: Module, name: str) -> bool:
        if name in WRAPPED_MODULE_ATTRIBUTES:
            return True
        if name == "module" and isinstance(module, tuple(self.wrapper_classes)):
            return True
        return name in _LIBRARY_NAMES and self.unwraps_libraries and self._only_wraps(module, name)

    def _only_wraps(self, module: Module, name: str) -> bool:
        """Whether it is a library's module that holds nothing but the one under `name`."""
        own = [*own_parameters(module), *own_buffers(module)]
        if is_users_class(type(module)) or any(tensor is not None for _, tensor in own):
            return False
        inner = self.unwrap(children_by_name(module)[name])
        others = (child for key, child in children(module) if key != name and child is not None)
        return all(self.unwrap(child) is inner for child in others)

    def _node(self, module: Module) -> _Node:
        if (node := self._nodes.get(module)) is None:
            node = self._nodes[module] = _Node(next(self._births))
        return node

    def _top_ancestor(self, module: Module) -> Module:
        seen = {id(module)}
        while (link := self._node(module).parent) and (parent := link()) is not None:
            if id(parent) in seen:
                break
            seen.add(id(parent))
            module = parent
        return module

    def _has_unclaimed_tensors(self, root: Module) -> bool:
        return any(
            tensor is not None
            for module in root.modules()
            if self.known_place(module)[0] is None
            for _, tensor in own_parameters(module)
        )

    def _adopt(self, root: Module) -> TrackedModel:
        model = TrackedModel(
            self._labels.fresh(type(root).__name__), weakref.ref(root), self._node(root).born
        )
        self._models.append(model)
        self._claims += 1
        self.parameters(model)
        return model

    def _collect(self, model: TrackedModel, table: str) -> TensorList:
        outline = model.outline
        modules = outline.modules(self._claims, self.structure) if outline else None
        if outline is None or modules is None:
            walked = list(self._walk(model))
            modules = [module for module, _ in walked]
            outline = model.outline = ModuleCache(model.label, walked, self._claims, self.structure)
        return outline.tensors(modules, table)

    def _walk(self, model: TrackedModel) -> Iterator[tuple[Module, ModulePosition]]:
        """Claim and yield each module."""
        root, seen = model.root(), set()
        model.nested = []
        pending: list[tuple[Module, str, Replication | None, int]] = []
        if root is not None:
            pending.append((root, "", None, 0))
        while pending:
            module, prefix, replication, start = pending.pop()
            if id(module) in seen:
                continue
            seen.add(id(module))
            node = self._node(module)
            if node.model is not model and (other := self.known_place(module)[0]):
                if other not in model.nested:
                    model.nested.append(other)
                continue
            node.model, node.path = model, prefix[:-1]
            if node.replication:
                replication, start = node.replication, len(prefix)
            promise = replication or _NO_PROMISE
            yield module, ModulePosition(prefix, promise.replicas, promise.excepted, start)
            for name, child in reversed(list(children(module))):
                if child is not None:
                    inner = prefix if self._is_wrapping(module, name) else f"{prefix}{name}."
                    pending.append((child, inner, replication, start))
