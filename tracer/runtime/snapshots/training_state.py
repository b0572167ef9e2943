"""Gathers all the state of training at a step boundary, as a snapshot holds it.

State is read from attributes, since `state_dict` runs the user's hooks and may issue collectives.
A replay's agent restores it, and finds each object by the same functions.
"""

import hashlib
import math
from typing import Any

import numpy as np
import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ranktrace._tracer.format.event_details import SnapshotDetails
from ranktrace._tracer.format.tensor_files import TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.determinism.rng import generator_states, own_generator_state
from ranktrace._tracer.runtime.framework_state import read_framework_states
from ranktrace._tracer.runtime.models.weights import gradients_of
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.rl_state import RlStateEncoder, find_rl_objects
from ranktrace._tracer.runtime.snapshots.rng_marks import RngMarks
from ranktrace._tracer.runtime.snapshots.user_state import (
    UserVariable,
    find_user_variables,
    is_timestamp,
)
from ranktrace._tracer.runtime.steps.optimizer_step import is_wrapper_optimizer
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle

_MAX_VARIABLES = 4096  # of each kind: numbers, stored tensors, and omitted tensors
_MIN_BYTES_FOR_VARIABLES = 16 << 20

UserNumbers = dict[tuple[str, str], int | float]  # by the owner and name of their variable


def gather_state(
    recorder: Recorder, bundle: TensorBundle, constants: UserNumbers, limit: float = math.inf
) -> dict[str, Any]:
    """Add the tensors of a snapshot to `bundle`, and return the index that describes the rest.

    Numbers that still equal their `constants`, such as ports and options, are left out, and so are
    the user's tensors beyond `limit` bytes.
    """
    parameters = recorder.catalog.all_parameters()
    buffers = recorder.catalog.all_buffers()
    stored = {id(named.tensor): named for named in (*parameters, *buffers)}
    state: dict[str, Any] = {"weights": bundle.add(parameters, "weights")}
    # Twice the weights leave room for a running average of them.
    variable_bytes = max(2 * bundle.size, _MIN_BYTES_FOR_VARIABLES)
    state["buffers"] = bundle.add(buffers, "buffers")

    state |= {"optimizers": {}, "schedulers": {}, "scalers": {}}
    for holder, label in recorder.labels.items():
        if isinstance(holder, Optimizer) and not is_wrapper_optimizer(holder):
            state["optimizers"][label] = _optimizer_state(bundle, label, holder, stored)
        elif isinstance(holder, LRScheduler):
            attributes = _scheduler_attributes(holder)
            state["schedulers"][label] = bundle.encode(attributes, "schedulers", label)
        elif isinstance(holder, GradScaler):
            state["scalers"][label] = bundle.encode(vars(holder), "scalers", label)

    state["rng"] = bundle.encode(generator_states(), "rng")
    state["frameworks"] = {}
    for name, value in read_framework_states().items():
        state["frameworks"][name] = bundle.encode(value, "frameworks", name)
    state["marks"] = _rng_marks(bundle, recorder.marks)
    # Without an optimizer, the update is yet to come.
    if recorder.carries_gradients or not recorder.counter.has_optimizer:
        state["gradients"] = bundle.add(gradients_of(parameters), "gradients")

    variables = user_variables(recorder)
    state["numbers"] = _changed_numbers(variables, constants)
    state["generators"] = _user_generators(bundle, variables)
    rl_state = RlStateEncoder(bundle, constants, limit)
    state["rl"] = rl_state.encode_all(find_rl_objects(variables))
    room = min(variable_bytes, rl_state.room)
    state |= _user_tensors(bundle, variables, stored.keys() | rl_state.stored_ids, room)
    state["omitted"] += rl_state.omitted
    return state


def take_snapshot(recorder: Recorder, bundle: TensorBundle, state: dict[str, Any]) -> None:
    """Copy all that `gather_state` has gathered, record the event, and queue it as one file."""
    bundle.copy()
    details = SnapshotDetails(step=recorder.step, bytes=bundle.size)
    event = recorder.event(Kind.SNAPSHOT, details=details)
    index = {"event": event, **state}
    recorder.tensor_files.submit(TensorFilePurpose.SNAPSHOT, recorder.step, index, bundle)


def user_variables(recorder: Recorder) -> list[UserVariable]:
    """Return the program's variables, and the attributes of its models."""
    models = []
    for model in recorder.catalog.models():
        root = model.root()
        if root is not None:
            models.append((model.label, root))
    return find_user_variables(models)


def current_numbers(recorder: Recorder) -> UserNumbers:
    """Return the program's numbers as they are now, to serve as `constants` later."""
    variables = user_variables(recorder)
    rl_state = RlStateEncoder(TensorBundle(), {}, room=0)
    rl_state.encode_all(find_rl_objects(variables))
    return rl_state.numbers | _numbers(variables)


def number_key(owner: str, name: str) -> str:
    """Return the key under which a snapshot stores a number.

    It is a hash, because the name may hold a dictionary's keys, such as addresses being counted.
    """
    return hashlib.blake2b(repr((owner, name)).encode(), digest_size=8).hexdigest()


def as_tensor(value: Any) -> torch.Tensor | None:
    """Return a tensor as it is, a NumPy array as a tensor on the same memory, and else None."""
    if issubclass(type(value), torch.Tensor):
        tensor: torch.Tensor = value
        return tensor
    if type(value) is not np.ndarray or not value.size:
        return None
    has_torch_dtype = value.dtype.kind in "biuf" and value.dtype.isnative and value.itemsize <= 8
    is_contiguous = value.flags.c_contiguous and min(value.strides, default=0) >= 0
    if has_torch_dtype and is_contiguous and value.flags.writeable:
        return torch.from_numpy(value)
    return None


def optimized_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    """Return an optimizer's tensors in a fixed order, by which those in no model are named."""
    by_id = {}
    for group in optimizer.param_groups:
        for tensor in group["params"]:
            by_id[id(tensor)] = tensor
    for key in optimizer.state:
        if isinstance(key, torch.Tensor):
            by_id[id(key)] = key
    return list(by_id.values())


def _optimizer_state(
    bundle: TensorBundle, label: str, optimizer: Optimizer, stored: dict[int, NamedTensor]
) -> dict[str, Any]:
    """Encode an optimizer. Its tensors that are in no model are stored too, and join `stored`."""
    entries = []
    for number, tensor in enumerate(optimized_tensors(optimizer)):
        named = stored.get(id(tensor)) or NamedTensor(f"tensor{number}", tensor)
        entry: dict[str, Any] = {"owner": named.owner, "name": named.name}
        path = ("optimizers", label, named.owner, named.name)
        if id(tensor) not in stored:  # a master copy, or a flat partition
            entry["value"] = bundle.encode(tensor, *path, "value")
            stored[id(tensor)] = named
        entry["state"] = bundle.encode(optimizer.state.get(tensor, {}), *path, "state")
        entries.append(entry)
    groups = [group | {"params": len(group["params"])} for group in optimizer.param_groups]
    return {"groups": bundle.encode(groups, "optimizers", label, "groups"), "parameters": entries}


def _scheduler_attributes(value: Any) -> Any:
    """Turn a scheduler, and the schedulers that it chains, into dictionaries."""
    if isinstance(value, list):
        return [_scheduler_attributes(item) for item in value]
    if not isinstance(value, LRScheduler):
        return value
    attributes = vars(value).items()
    return {name: _scheduler_attributes(item) for name, item in attributes if name != "optimizer"}


def _rng_marks(bundle: TensorBundle, marks: RngMarks) -> dict[str, Any]:
    """Encode the marks as a dictionary. Their datasets go by number, so that paths repeat."""
    pairs = []
    for number, (key, states) in enumerate(marks.all().items()):
        pairs.append([key, bundle.encode(states, "marks", number)])
    return {"dict": pairs}


def _numbers(variables: list[UserVariable]) -> UserNumbers:
    found = {}
    for variable in variables:
        if type(variable.value) in (int, float, bool) and not is_timestamp(variable.value):
            found[variable.owner, variable.name] = variable.value
    return found


def _changed_numbers(variables: list[UserVariable], constants: UserNumbers) -> dict[str, float]:
    current = _numbers(variables)
    changed = [key for key in current if constants.get(key) != current[key]]
    return {number_key(*key): current[key] for key in changed[:_MAX_VARIABLES]}


def _user_generators(bundle: TensorBundle, variables: list[UserVariable]) -> list[list[Any]]:
    entries = []
    for variable in variables:
        state = own_generator_state(variable.value)
        if state is not None and without_secrets(variable.name) == variable.name:
            encoded = bundle.encode(state, "generators", variable.owner, variable.name)
            entries.append([variable.owner, variable.name, encoded])
    return entries


def _user_tensors(
    bundle: TensorBundle, variables: list[UserVariable], stored: set[int], room: float
) -> dict[str, Any]:
    """Store the user's other tensors, smallest first, since a variable may hold a whole dataset."""
    found: dict[int, NamedTensor] = {}
    for variable in variables:
        if id(variable.value) in stored:
            continue
        tensor = as_tensor(variable.value)
        if tensor is not None:
            name = without_secrets(variable.name)  # which may hold the keys of a dictionary
            found.setdefault(id(variable.value), NamedTensor(name, tensor, variable.owner))

    descriptions: list[dict[str, Any]] = []
    omitted: list[list[str]] = []
    for piece in sorted(local_pieces(found.values()), key=_size):
        room -= _size(piece)
        if room >= 0 and len(descriptions) < _MAX_VARIABLES:
            descriptions += bundle.add([piece], "variables")
        elif len(omitted) < _MAX_VARIABLES:
            omitted.append([piece.owner, piece.name])
    return {"variables": descriptions, "omitted": omitted}


def _size(piece: NamedTensor) -> int:
    return piece.tensor.numel() * piece.tensor.itemsize
