"""DeepSpeed: the engine's update, and the slices into which ZeRO-3 cuts each parameter.

The torch optimizer inside sees only flat partitions, and the new weights reach the model after
its `step` returns. So the engine's own step is the update.
"""

import functools
from types import ModuleType
from typing import Any

import torch

from ..fingerprint.placement import FlatSlice
from ..format.vocabulary import Kind
from ..runtime.catalog import Replication
from ..runtime.patching import Observation, intercept
from ..runtime.recorder import Recorder
from ..runtime.samples import Piece, piece_finders, replica_set
from ..runtime.updates import observe_update
from ..runtime.weights import declare
from ..torch_private import group_ranks

MODULE = "deepspeed.runtime.engine"


def install(recorder: Recorder, module: ModuleType) -> None:
    engine = module.DeepSpeedEngine
    recorder.catalog.wrapper_classes.append(engine)
    piece_finders.append(_find_piece)
    intercept(recorder, engine, "__init__", functools.partial(_wrap, recorder))
    intercept(recorder, engine, "backward", functools.partial(_backward, recorder))
    intercept(recorder, engine, "_take_model_step", functools.partial(_update, recorder))


def _wrap(recorder: Recorder, engine: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    yield
    replication = None
    if engine.zero_optimization_stage() < 3:
        named = engine.module.named_parameters()
        experts = frozenset(
            name for name, tensor in named if not getattr(tensor, "allreduce", True)
        )
        replication = Replication(replica_set(group_ranks(engine.data_parallel_group)), experts)
    declare(recorder, recorder.catalog.place_wrapped(engine.module, replication)[0])


def _backward(recorder: Recorder, /, *_args: Any, **_kwargs: Any) -> Observation:
    with recorder.span(Kind.FRAMEWORK_BACKWARD, "engine.backward", {"keeps_gradients": True}):
        yield


def _update(recorder: Recorder, engine: Any, /, *_args: Any, **_kwargs: Any) -> Observation:
    catalog = recorder.catalog
    model = catalog.place(engine)[0]
    yield from observe_update(
        recorder,
        recorder.labels.of(engine),
        engine.optimizer,
        is_wrapper=True,
        parameters=lambda: catalog.parameters(model) if model else [],
        outcome=lambda: {"skipped": not engine.was_step_applied()},
    )


def _find_piece(parameter: Any) -> Piece | None:
    partition: torch.Tensor | None = vars(parameter).get("ds_tensor")
    if partition is None:
        return None
    size, whole = partition.numel(), parameter.ds_numel
    start = min(torch.distributed.get_rank(parameter.ds_process_group) * size, whole)
    # The last partition ends in padding, which may be uninitialised.
    local = partition if start + size <= whole else partition.detach()[: whole - start]
    return Piece(local, FlatSlice(tuple(parameter.ds_shape), start))
