"""All the state of training at a step boundary, as a snapshot holds it."""

import hashlib
import math
import time
from typing import Any

import numpy as np
import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ranktrace._tracer.format.tensor_files import TensorFilePurpose
from ranktrace._tracer.format.vocabulary import Kind
from ranktrace._tracer.runtime.determinism.rng import generator_states, own_generator_state
from ranktrace._tracer.runtime.models.weights import gradients_of
from ranktrace._tracer.runtime.process.secrecy import without_secrets
from ranktrace._tracer.runtime.recorder import Recorder
from ranktrace._tracer.runtime.snapshots.user_state import UserVariable, find_user_variables
from ranktrace._tracer.runtime.steps.optimizer_step import is_wrapper_optimizer
from ranktrace._tracer.runtime.tensors.named import NamedTensor, local_pieces
from ranktrace._tracer.runtime.tensors.tensor_bundle import TensorBundle

_MOST_VARIABLES = 4096
_YEAR = 365 * 86400
_LEAST_ROOM_FOR_VARIABLES = 16 << 20

UserNumbers = dict[tuple[str, str], int | float]


def user_variables(recorder: Recorder) -> list[UserVariable]:
    roots = ((model.label, model.root()) for model in recorder.catalog.models())
    return find_user_variables((label, root) for label, root in roots if root is not None)


def current_numbers(recorder: Recorder) -> UserNumbers:
    return _numbers(user_variables(recorder))


def number_key(owner: str, name: str) -> str:
    """The name may hold the keys of a dictionary, such as addresses that are being counted."""
    return hashlib.blake2b(repr((owner, name)).encode(), digest_size=8).hexdigest()


def as_tensor(value: Any) -> torch.Tensor | None:
    """A NumPy array becomes a tensor on the same memory."""
    if type(value) is np.ndarray:
        is_plain = value.dtype.kind in "biuf" and value.dtype.isnative and value.itemsize <= 8
        fits = is_plain and value.flags.c_contiguous and value.flags.writeable and value.size
        return torch.from_numpy(value) if fits and min(value.strides, default=0) >= 0 else None
    return value if issubclass(type(value), torch.Tensor) else None


def gather_state(
    recorder: Recorder, parcel: TensorBundle, constants: UserNumbers, limit: float = math.inf
) -> dict[str, Any]:
    """From attributes, since `state_dict` runs the user's hooks and may issue collectives.

    Numbers that equal their `constants`, such as ports and options, are left out, and so are
    variables that would take the parcel past `limit`.
    """
    catalog = recorder.catalog
    parameters = catalog.all_parameters()
    buffers = catalog.all_buffers()
    known = {id(named.tensor): named for named in (*parameters, *buffers)}
    state: dict[str, Any] = {"weights": parcel.add(parameters, "weights")}
    room = max(2 * parcel.size, _LEAST_ROOM_FOR_VARIABLES)  # enough for an average of the weights
    state |= {
        "buffers": parcel.add(buffers, "buffers"),
        "optimizers": {},
        "schedulers": {},
        "scalers": {},
    }
    for thing, label in recorder.labels.items():
        if isinstance(thing, Optimizer) and not is_wrapper_optimizer(thing):
            state["optimizers"][label] = _optimizer(parcel, label, thing, known)
        elif isinstance(thing, LRScheduler):
            state["schedulers"][label] = parcel.encode(_attributes(thing), "schedulers", label)
        elif isinstance(thing, GradScaler):
            state["scalers"][label] = parcel.encode(vars(thing), "scalers", label)
    state["rng"] = parcel.encode(generator_states(), "rng")
    marks = enumerate(recorder.marks.all().items())  # stored by number, so that paths repeat
    state["marks"] = {"dict": [[at, parcel.encode(rng, "marks", n)] for n, (at, rng) in marks]}
    # Without an optimizer, the update is yet to come.
    if recorder.carries_gradients or not recorder.counter.has_optimizer:
        state["gradients"] = parcel.add(gradients_of(parameters), "gradients")
    places = user_variables(recorder)
    numbers = _numbers(places).items()
    changed = [(key, number) for key, number in numbers if constants.get(key) != number]
    state["numbers"] = {number_key(*key): number for key, number in changed[:_MOST_VARIABLES]}
    state["generators"] = _generators(parcel, places)
    return state | _variables(parcel, places, known, min(room, limit - parcel.size))


def take_snapshot(recorder: Recorder, parcel: TensorBundle, state: dict[str, Any]) -> None:
    parcel.copy()
    event = recorder.event(Kind.SNAPSHOT, details={"step": recorder.step, "bytes": parcel.size})
    recorder.archive.submit(
        TensorFilePurpose.SNAPSHOT, recorder.step, {"event": event, **state}, parcel
    )


def optimized_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    """In a fixed order, by which those that are in no model are named."""
    grouped = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    keys = [key for key in optimizer.state if isinstance(key, torch.Tensor)]
    return list({id(each): each for each in grouped + keys}.values())


def _optimizer(
    parcel: TensorBundle, label: str, optimizer: Optimizer, known: dict[int, NamedTensor]
) -> dict[str, Any]:
    entries = []
    for number, tensor in enumerate(optimized_tensors(optimizer)):
        named = known.get(id(tensor)) or NamedTensor(f"tensor{number}", tensor)
        entry: dict[str, Any] = {"owner": named.owner, "name": named.name}
        path = ("optimizers", label, named.owner, named.name)
        if id(tensor) not in known:  # a master copy, or a flat partition
            entry["value"] = parcel.encode(tensor, *path, "value")
            known[id(tensor)] = named
        entry["state"] = parcel.encode(optimizer.state.get(tensor, {}), *path, "state")
        entries.append(entry)
    groups = [group | {"params": len(group["params"])} for group in optimizer.param_groups]
    return {"groups": parcel.encode(groups, "optimizers", label, "groups"), "parameters": entries}


def _attributes(value: Any) -> Any:
    if isinstance(value, list):
        return [_attributes(item) for item in value]
    if isinstance(value, LRScheduler):
        return {
            name: _attributes(item) for name, item in vars(value).items() if name != "optimizer"
        }
    return value


def _variables(
    parcel: TensorBundle, places: list[UserVariable], known: dict[int, NamedTensor], room: float
) -> dict[str, Any]:
    """Smallest first, since a variable may hold a whole dataset."""
    found: dict[int, NamedTensor] = {}
    for place in places:
        if id(place.value) not in known and (tensor := as_tensor(place.value)) is not None:
            name = without_secrets(place.name)  # which may hold the keys of a dictionary
            found.setdefault(id(place.value), NamedTensor(name, tensor, place.owner))
    stored: list[dict[str, Any]] = []
    omitted: list[list[str]] = []
    for piece in sorted(local_pieces(found.values()), key=_size):
        room -= _size(piece)
        if room >= 0 and len(stored) < _MOST_VARIABLES:
            stored += parcel.add([piece], "variables")
        elif len(omitted) < _MOST_VARIABLES:
            omitted.append([piece.owner, piece.name])
    return {"variables": stored, "omitted": omitted}


def _generators(parcel: TensorBundle, places: list[UserVariable]) -> list[list[Any]]:
    states = ((place, own_generator_state(place.value)) for place in places)
    return [
        [place.owner, place.name, parcel.encode(state, "generators", place.owner, place.name)]
        for place, state in states
        if state is not None and without_secrets(place.name) == place.name
    ]


def _numbers(places: list[UserVariable]) -> UserNumbers:
    """But for times of day, which would bring a replay's time limits forward."""
    now = time.time()
    return {
        (place.owner, place.name): place.value
        for place in places
        if type(place.value) in (int, float, bool) and not now - _YEAR < place.value < now + _YEAR
    }


def _size(piece: NamedTensor) -> int:
    return piece.tensor.numel() * piece.tensor.itemsize
