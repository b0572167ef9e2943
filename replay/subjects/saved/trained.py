"""Knows which models the job has trained, what they were called with, and copies them."""

import torch
from torch.nn import Module

from ranktrace._replay.subjects.isolation import is_dense
from ranktrace._replay.subjects.saved.calls import ModuleCall
from ranktrace._replay.subjects.saved.module_copies import copy_module
from ranktrace._replay.subjects.saved.observed import ModelTensor, SavedInStep, TrainedPart
from ranktrace._replay.subjects.saved.values import Moments, moments_of, sample_of
from ranktrace._replay.verify.experiment import CannotRun
from ranktrace._tracer.runtime.identity import IdentityMap
from ranktrace._tracer.runtime.models.catalog import TrackedModel
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.torch_private.modules import NORMALISATION_CLASS
from ranktrace._tracer.torch_private.tensors import operators_unobserved

_SAMPLED_ELEMENTS = 64  # of each weight, to measure how far the next update moves it


class TrainedModels:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._catalog = recorder.catalog
        self._initial: dict[str, dict[str, Moments]] = {}  # by the model's label and the name
        self._calls: IdentityMap[Module, list[ModuleCall]] = IdentityMap()
        self._is_distributed = False
        # The modules from before the step, and whether each belongs to a model that is trained.
        self._earlier: IdentityMap[Module, bool] = IdentityMap()
        self._samples: dict[int, torch.Tensor] = {}  # of those models' parameters, by their ids

    # Before the step

    def has_new_models(self) -> bool:
        """Return whether the recorder has found a model whose first weights are not noted."""
        return any(model.label not in self._initial for model in self._catalog.models())

    def note_first_weights(self) -> None:
        """Note the weights of new models. They are found before their first use has any effect."""
        distributed = torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            self._is_distributed |= distributed.get_world_size() > 1
        for model in self._catalog.models():
            if model.label not in self._initial:
                initial = self._initial[model.label] = {}
                for piece, _ in self._pieces(model):
                    initial[piece.name] = moments_of(piece.tensor)

    def keep_call(self, wrapper: Module, call: ModuleCall) -> None:
        """Keep a call in place of the module's last one in the same mode."""
        module = self._catalog.unwrap(wrapper)
        if self._catalog.known_place(module)[0] is None:
            return
        calls = self._calls_of(module)
        calls[:] = [*(each for each in calls if each.is_training != call.is_training), call]

    def _calls_of(self, module: Module) -> list[ModuleCall]:
        """Return the one list of a module's calls, which later calls change in place."""
        calls = self._calls.get(module)
        if calls is None:
            calls = self._calls[module] = []
        return calls

    def sample_weights(self, module: Module) -> dict[str, torch.Tensor]:
        """Return the first elements of each parameter of a module's model."""
        model, _ = self._catalog.known_place(module)
        samples = {}
        if model is not None:
            with operators_unobserved():
                for piece, is_parameter in self._pieces(model):
                    if is_parameter:
                        samples[piece.name] = first_elements(piece.tensor)
        return samples

    # In the step

    def copy_models(self) -> SavedInStep:
        """Copy each model whose parameters have changed since it was first used."""
        saved = SavedInStep(models=[], is_distributed=self._is_distributed, live=[])
        self._samples = {}
        for model in self._catalog.models():
            root = model.root()
            assert root is not None
            clones: dict[int, torch.Tensor] = {}
            tensors = self._copy_tensors(model, root, clones)
            for module in root.modules():
                self._earlier[module] = bool(tensors) or bool(self._earlier.get(module))
            if tensors:
                saved.models.append(self._parts(model, root, tensors, clones))
                saved.live += [*root.parameters(), *root.buffers()]
                for parameter in filter(is_dense, root.parameters()):
                    self._samples[id(parameter)] = _summary(parameter)
        return saved

    def knows(self, module: Module) -> bool:
        """Return whether a module was in use before the step."""
        return self._earlier.get(module) is not None

    def is_new_or_converted(self, module: Module) -> bool:
        """Return whether a module has weights that are not those of a model from before the step.

        A teacher, a target network or an average that was in use before is part of the training.
        """
        if self._earlier.get(module) is False or _is_sharded(module):
            return False
        for parameter in module.parameters():
            summary = self._samples.get(id(parameter))
            if summary is None or not summary.equal(_summary(parameter)):
                return True
        return False

    def _pieces(self, model: TrackedModel) -> list[tuple[NamedTensor, bool]]:
        """Return a model's local floating-point tensors, and whether each is a parameter."""
        pieces = []
        for is_parameter in (True, False):
            named = (self._catalog.parameters if is_parameter else self._catalog.buffers)(model)
            for piece in local_pieces(named):
                tensor = piece.tensor
                if is_dense(tensor) and tensor.is_floating_point() and tensor.numel():
                    pieces.append((piece, is_parameter))
        return pieces

    def _copy_tensors(
        self, model: TrackedModel, root: Module, clones: dict[int, torch.Tensor]
    ) -> list[ModelTensor]:
        """Return a model's tensors, or none if no parameter of it is trained."""
        initial = self._initial.get(model.label, {})
        pieces = self._pieces(model)
        changed = set()
        for piece, _ in pieces:
            if piece.name in initial and not initial[piece.name].equals(moments_of(piece.tensor)):
                changed.add(piece.name)
        if not any(piece.name in changed for piece, is_parameter in pieces if is_parameter):
            return []
        statistics: set[int] = set()
        for layer in root.modules():
            if isinstance(layer, NORMALISATION_CLASS):
                statistics.update(map(id, layer.buffers()))
        tensors = []
        for piece, is_parameter in pieces:
            clones[id(piece.tensor)] = piece.tensor.detach().clone()
            tensor = ModelTensor(
                name=piece.name,
                value=clones[id(piece.tensor)],
                placement=piece.placement,
                initial=initial.get(piece.name),
                is_parameter=is_parameter,
                is_statistic=id(piece.tensor) in statistics,
                is_trained=piece.name in changed,
            )
            tensors.append(tensor)
        return tensors

    def _parts(
        self,
        model: TrackedModel,
        root: Module,
        tensors: list[ModelTensor],
        clones: dict[int, torch.Tensor],
    ) -> list[TrainedPart]:
        def clone(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in clones:
                clones[id(tensor)] = tensor.detach().clone()
            return clones[id(tensor)]

        is_sharded = _is_sharded(root) or any(tensor.placement for tensor in tensors)
        parts = []
        for module in root.modules():
            if module is not root and self._calls.get(module) is None:
                continue
            path = self._catalog.known_place(module)[1] if module is not root else ""
            try:
                copy = None if is_sharded else copy_module(module, clone)
            except CannotRun:
                copy = None
            part = TrainedPart(
                name=f"{model.label}.{path}" if path else model.label,
                kind=type(module),
                path=path,
                tensors=[each for each in tensors if not path or each.name.startswith(f"{path}.")],
                module=copy,
                calls=self._calls_of(module),
            )
            parts.append(part)
        return parts


def first_elements(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of a tensor's first elements, on its device."""
    return tensor.detach().flatten()[:_SAMPLED_ELEMENTS].clone()


def _summary(parameter: torch.Tensor) -> torch.Tensor:
    """A parameter's version does not count writes to `.data`, so its values are compared."""
    return sample_of(parameter).to(torch.complex128 if parameter.is_complex() else torch.float64)


def _is_sharded(module: Module) -> bool:
    """FSDP's hooks act on the job's own state, also when they are called for a copy."""
    for layer in module.modules():
        for kind in type(layer).__mro__:
            if kind.__module__.startswith("torch.distributed.fsdp"):
                return True
    return not all(map(is_dense, module.parameters()))
