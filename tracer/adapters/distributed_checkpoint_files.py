"""Records the tensors that each rank gives to `torch.distributed.checkpoint` for saving."""

import functools
from types import ModuleType
from typing import Any

from ranktrace._tracer.runtime.checkpoints.saved_tensors import announce_save, record_saved_tensors
from ranktrace._tracer.runtime.patching import Observation, intercept
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.torch_private.distributed import SAVE_DISTRIBUTED_STATE

MODULE = "torch.distributed.checkpoint.state_dict_saver"


def install(recorder: Recorder, module: ModuleType) -> None:
    """Observe the function below `save`, which gets the state of each `Stateful` object."""
    intercept(recorder, module, SAVE_DISTRIBUTED_STATE, functools.partial(_save, recorder))
    intercept(recorder, module, "async_save", functools.partial(_begin_save, recorder))


def _begin_save(
    recorder: Recorder,
    /,
    *_args: Any,
    checkpoint_id: Any = None,
    storage_writer: Any = None,
    **_kwargs: Any,
) -> Observation:
    """The files are written later, by another thread or process."""
    announce_save(recorder, "async_save", checkpoint_id or getattr(storage_writer, "path", None))
    yield from ()


def _save(
    recorder: Recorder,
    /,
    state_dict: Any = None,
    storage_writer: Any = None,
    *_args: Any,
    use_collectives: bool = True,
    **_kwargs: Any,
) -> Observation:
    yield
    # Without collectives each rank writes files of its own, so the folder is not its target.
    folder = getattr(storage_writer, "path", None) if use_collectives else None
    record_saved_tensors(recorder, "distributed checkpoint", folder, state_dict)
