"""Adds to snapshots what Megatron-Core keeps outside models and torch's optimizers.

That is its tracker of CUDA generators, its loss scalers, and the position of its schedulers.
"""

import functools
import sys
from types import ModuleType
from typing import Any

import torch

from ranktrace._tracer.launch.startup.import_hooks import when_imported
from ranktrace._tracer.runtime.framework_state import FrameworkState, framework_states
from ranktrace._tracer.runtime.patching import remember_origins
from ranktrace._tracer.runtime.recorder import Recorder

MODULE = "megatron.core.tensor_parallel.random"
_SCALER = ("megatron.core.optimizer.grad_scaler", "MegatronGradScaler")
_SCHEDULER = ("megatron.core.optimizer_param_scheduler", "OptimizerParamScheduler")


def install(recorder: Recorder, random: ModuleType) -> None:
    """Register each kind of state, and note the scalers and schedulers as they are made."""
    framework_states["megatron generators"] = FrameworkState(
        functools.partial(_read_generators, random), functools.partial(_write_generators, random)
    )
    framework_states["megatron scalers"] = FrameworkState(
        functools.partial(_read_scalers, recorder), functools.partial(_write_scalers, recorder)
    )
    framework_states["megatron schedulers"] = FrameworkState(
        functools.partial(_read_positions, recorder), functools.partial(_write_positions, recorder)
    )
    for module_name, class_name in (_SCALER, _SCHEDULER):
        when_imported(module_name, functools.partial(_watch_class, recorder, class_name))


def adopt(recorder: Recorder, instance: object) -> None:
    """Take note of a scaler or scheduler from before recording began."""
    is_wanted = _is_instance(instance, *_SCALER) or _is_instance(instance, *_SCHEDULER)
    if is_wanted and recorder.origins.get(instance) is None:
        recorder.origins[instance] = ()


def _watch_class(recorder: Recorder, class_name: str, module: ModuleType) -> None:
    remember_origins(recorder, getattr(module, class_name))


def _is_instance(instance: object, module_name: str, class_name: str) -> bool:
    return issubclass(type(instance), getattr(sys.modules.get(module_name), class_name, ()))


def _instances(recorder: Recorder, kind: tuple[str, str]) -> list[Any]:
    """Return the live instances of a class, in the order of their construction."""
    return [each for each, _ in recorder.origins.items() if _is_instance(each, *kind)]


def _tracked_generators(random: Any) -> dict[str, Any]:
    """Asking for the tracker by `get_cuda_rng_tracker` would make one."""
    tracker = random._CUDA_RNG_STATE_TRACKER
    return {} if tracker is None else dict(tracker.get_states())


def _read_generators(random: ModuleType) -> dict[str, torch.Tensor]:
    """The tracker holds states, or generators if they are to work in CUDA graphs."""
    states = {}
    for name, held in _tracked_generators(random).items():
        states[name] = held.get_state() if isinstance(held, torch.Generator) else held
    return states


def _write_generators(random: ModuleType, states: dict[str, torch.Tensor]) -> None:
    """States that the tracker holds as tensors have been overwritten already."""
    for name, held in _tracked_generators(random).items():
        if isinstance(held, torch.Generator):
            held.set_state(states[name])


def _read_scalers(recorder: Recorder) -> list[dict[str, Any]]:
    return [scaler.state_dict() for scaler in _instances(recorder, _SCALER)]


def _write_scalers(recorder: Recorder, states: list[dict[str, Any]]) -> None:
    for scaler, state in zip(_instances(recorder, _SCALER), states, strict=False):
        scaler.load_state_dict(state)


def _read_positions(recorder: Recorder) -> list[int]:
    """A replay's dry steps never overflow, so they may step a scheduler more often."""
    return [scheduler.num_steps for scheduler in _instances(recorder, _SCHEDULER)]


def _write_positions(recorder: Recorder, positions: list[int]) -> None:
    for scheduler, position in zip(_instances(recorder, _SCHEDULER), positions, strict=False):
        scheduler.num_steps = position
